"""Each family of the zoo gives the packed model's outputs. `MASKGRAD_ZOO=1` runs them all."""

import os

import pytest
import torch

import maskgrad as mg
from maskgrad.inference import fuse
from tests.units.zoo import ZOO, outputs

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:(?!maskgrad)", "ignore::FutureWarning", "ignore:.*nested tensors"
)

NAMES = list(ZOO) if os.environ.get("MASKGRAD_ZOO") else ["t5", "swin", "mixtral", "unet"]


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_the_example_and_another_shape(name):
    family = ZOO[name]
    pytest.importorskip(family.library)
    model, example = family.build(), family.draw(0)
    weights = mg.scores.magnitude(model)
    mg.pack(mg.prune(model, keep={key: torch.rand(w.shape) < 0.4 for key, w in weights.items()}))
    fast = fuse(model, example)
    for inputs in (example, family.draw(1)):
        for found, expected in zip(outputs(fast, inputs), outputs(model, inputs), strict=True):
            scale = expected.abs().max().item()
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale)
