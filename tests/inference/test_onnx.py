"""Packed and sparse layers export to ONNX as dense ones."""

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.inference.helpers import prepare
from tests.kernels.oracle import assert_close

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = mg.pack(mg.prune(nn.Embedding(9, 8), keep={"weight": torch.rand(9, 8) < 0.5}))
        stack = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1, groups=2), nn.ReLU(), nn.Linear(5, 8))
        self.pruned = prepare(stack)[0]
        self.encoder = prepare(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))[0]
        self.frozen = mg.pack(mg.freeze(nn.Linear(8, 70), {"weight": mg.at[:30]}))
        self.sparse = mg.SparseLinear(70, 4, mg.at[[0, 1, 3], [5, 69, 2]])

    def forward(self, ids):
        return self.sparse(self.frozen(self.encoder(self.pruned(self.table(ids).mT))))


def test_onnx_runtime_gives_the_same_outputs_for_another_batch(tmp_path):
    model, path = EveryLayer().eval(), tmp_path / "model.onnx"
    example, ids = torch.randint(9, (2, 5)), torch.randint(9, (3, 5))
    with torch.no_grad():
        expected = model(ids)
    torch.onnx.export(model, (example,), path, dynamic_shapes=({0: "batch"},), verbose=False)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"ids": ids.numpy()})
    assert_close([torch.from_numpy(actual), model(ids).detach()], [expected, expected])
