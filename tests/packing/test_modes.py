"""Packed convolutions, recurrent layers and attention in each of torch's ways to run a model."""

import pytest
import torch
from torch import nn

from tests.packing.test_recurrent import stepping
from tests.packing.twins import results, twins
from tests.tables import Wrapped


class Attending(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.inner = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x):
        x = self.inner(x, x, x, need_weights=False)[0]
        return self.inner(x, x.cos(), x.sin())[0]


MODELS = {
    "convolution": (lambda: nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"), (2, 3, 6, 6)),
    "lstm": (lambda: Wrapped(nn.LSTM(5, 6)), (2, 3, 5)),
    "cell": (lambda: Wrapped(nn.GRUCell(5, 6)), (3, 5)),
    "attention": (Attending, (2, 3, 8)),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("masking", ["pruned", "mixed"])
@pytest.mark.parametrize("how", ["compile", "export", "autocast", "func", "again"])
def test_other_ways_to_run(kind, masking, how):
    if (kind, masking, how) == ("lstm", "mixed", "autocast"):
        pytest.skip("Torch's fused layer needs a processor with bf16.")
    make, shape = MODELS[kind]
    packed, dense, trainable = twins(make(), masking, 0.6)
    x, run, tolerance = torch.randn(shape, requires_grad=True), packed, 1e-4
    with stepping(), torch._dynamo.config.patch(allow_rnn=True):
        if how == "compile":
            torch.compiler.reset()
            run = torch.compile(packed, fullgraph=True, backend="aot_eager")
        elif how == "export":
            packed = run = torch.export.export(packed, (x,)).module()
        elif how == "func":
            run = lambda x: torch.func.vjp(packed, x)[0]  # noqa: E731
        elif how == "autocast":
            run, tolerance = torch.autocast("cpu")(packed), 0.15
        elif how == "again":
            dense, tolerance = packed, 0
        got = results(packed, lambda _, x: run(x), (x,), trainable)
        expected = results(dense.float(), nn.Module.__call__, (x,), trainable)
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_compiling_around_a_recurrent_layer_that_dynamo_leaves_out():
    packed, dense, _ = twins(Wrapped(nn.LSTM(5, 6)))
    x = torch.randn(2, 3, 5)
    torch.compiler.reset()
    with stepping(), torch.no_grad():
        torch.testing.assert_close(torch.compile(packed, backend="eager")(x), dense.float()(x))
