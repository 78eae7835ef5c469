"""Frozen running statistics, against two plain layers: one in `eval()`, one training."""

import copy

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.oracle import COPIERS, same_bits, train

FROZEN = torch.tensor([True, False, True, False])


class NormAndRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


NORMS = {
    "1d": (lambda: nn.BatchNorm1d(4), (6, 4)),
    "2d": (lambda: nn.BatchNorm2d(4, momentum=None), (3, 4, 4, 2)),
    "3d": (lambda: nn.BatchNorm3d(4), (2, 4, 2, 2, 2)),
    "sync": (lambda: nn.SyncBatchNorm(4), (3, 4, 5)),
    "subclass": (lambda: NormAndRelu(4), (3, 4, 2, 2)),
    "instance": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (3, 4, 5)),
    "one sample": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (4, 4, 3)),
}


def used_norm(kind="2d"):
    make, shape = NORMS[kind]
    norm = make()
    train(norm, 2 * torch.randn(shape) + 1)
    return norm, torch.randn(shape)


def by_channel(kind, x):
    return x.movedim(0 if kind == "one sample" else 1, 0)


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("frozen", [FROZEN, torch.ones(4).bool()], ids=["some", "all"])
def test_frozen_channels_are_as_in_eval_and_the_others_train(kind, frozen):
    norm, x = used_norm(kind)
    held, free = copy.deepcopy(norm).eval(), copy.deepcopy(norm)
    mg.freeze(norm, {"*": frozen}, statistics=True)
    found = []
    for each in (norm, held, free):
        y = each(x.requires_grad_())
        (gradient,) = torch.autograd.grad(y.sin().sum(), x)
        found.append(
            [by_channel(kind, y), by_channel(kind, gradient), each.running_mean, each.running_var]
        )
    for own, in_eval, in_training in zip(*found, strict=True):
        assert same_bits(own[frozen], in_eval[frozen])
        torch.testing.assert_close(own[~frozen], in_training[~frozen])
    assert norm.training is True
    assert norm.eval()(x).equal(mg.bake(copy.deepcopy(norm))(x)) and norm.training is False


def moved_channels(norm, x):
    before = norm.running_mean.clone()
    norm(x)
    return (norm.running_mean != before).tolist()


def through_a_file(norm, tmp_path):
    mg.save(norm, tmp_path / "norm")
    fresh = NORMS["2d"][0]()
    mg.load(fresh, tmp_path / "norm")
    return fresh


@pytest.mark.parametrize("change", [*COPIERS, "pack", "compile", "file"])
def test_they_follow_the_model(change, tmp_path):
    norm, x = used_norm()
    norm.momentum = 0.1
    mg.train_only(norm, {"*": ~FROZEN}, statistics=True)
    changes = {
        **COPIERS,
        "pack": mg.pack,
        "compile": lambda norm: torch.compile(norm, fullgraph=True, backend="aot_eager"),
        "file": lambda norm: through_a_file(norm, tmp_path),
    }
    norm = changes[change](norm)
    assert moved_channels(norm, x) == (~FROZEN).tolist()
    norm(x).square().sum().backward()


def test_they_are_released_with_the_scale_and_need_asking_for():
    norm, x = used_norm()
    mg.freeze(mg.freeze(norm, FROZEN, statistics=True), mg.at[1])
    assert moved_channels(norm, x) == [False, True, False, True]
    assert moved_channels(mg.unfreeze(norm, mg.at[0]), x + 1) == [True, True, False, True]
    assert all(moved_channels(mg.bake(norm), x + 2))


def test_a_call_that_raises_does_not_leave_the_layer_in_eval():
    norm, x = used_norm()
    mg.freeze(norm, FROZEN, statistics=True)
    with pytest.raises(ValueError, match="4D"):
        norm(x[0])
    assert moved_channels(norm, x) == (~FROZEN).tolist()


def test_a_packnet_keeps_its_first_task_bit_identical():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    )
    first, second = torch.randn(5, 2, 5, 5), torch.randn(5, 2, 5, 5) + 3
    mg.prune(model, {"3.weight": mg.at[:2, 2:]})
    train(model, first)
    expected = model.eval()(first)[:, :2]
    mg.freeze(model.train(), {"*": mg.at[:2]}, statistics=True)
    assert "running-statistics" not in [
        f.code for f in mg.audit(model, lambda: model(second).sum()).findings
    ]
    train(model, second)
    assert same_bits(model.eval()(first)[:, :2], expected)


def test_a_tensor_has_no_statistics():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(mg.MaskError, match="expected a module"):
        mg.freeze(model[0].weight, statistics=True)


@pytest.mark.parametrize("channels", [FROZEN, torch.ones(4, dtype=torch.bool)])
def test_they_stay_frozen_in_a_converted_sync_batch_norm(channels):
    model = mg.freeze(nn.Sequential(nn.BatchNorm1d(4)), {"*": channels}, statistics=True)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model(torch.randn(8, 4) + 3)
    assert isinstance(model[0], nn.SyncBatchNorm)
    assert model[0].running_mean.eq(0).equal(channels)
