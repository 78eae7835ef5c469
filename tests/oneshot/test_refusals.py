"""Bad input changes nothing, and an interruption leaves whole blocks."""

import copy

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.interrupts import at_call, interrupted
from tests.oneshot.models import assert_same_weights

X = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 8)) for _ in range(2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": None}, "got no amount"),
        ({"pattern": (2, 4)}, "got sparsity= and pattern="),
        ({"sparsity": 70}, "sparsity: got 70"),
        ({"sparsity": None, "pattern": (2, 4)}, "0.1.weight: has 6 inputs"),
        ({"sparsity": None, "pattern": (3, 2)}, "m of pattern"),
        ({"sparsity": None, "pattern": "2:4"}, "expected .n, m."),
        ({"sparsity": None, "keep": {}}, "at least one weight"),
        ({"sparsity": None, "keep": {"1.0.weight": True}, "params": "1.*.weight"}, "no mask for"),
        ({"method": "obs"}, "method: got 'obs'"),
        ({"damping": -1}, "damping: got -1"),
        ({"device": "gpu"}, "device: got 'gpu'"),
        ({"device": "meta"}, "device: got 'meta'"),
        ({"report": {}}, "report: got"),
        ({"params": "1.1.*"}, "1.1.bias: is no real weight"),
        ({"batches": []}, "batches: is empty"),
        ({"batches": {"x": X}}, "single batch in a list"),
        ({"batches": X * torch.inf}, "0.0.weight: its inputs on the batches are infinite"),
        ({"batch_loss": network()}, "not a copy"),
    ],
)
def test_bad_arguments(options, message):
    model = network()
    with pytest.raises(mg.MaskError, match=message):
        mg.prune_oneshot(model, **{"batch_loss": model, "batches": X, "sparsity": 0.5} | options)
    assert_same_weights(model, network(), 0)
    assert not mg.masks(model) and not model[0][0]._forward_pre_hooks


def quantize(layer):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())


def offload(layer):
    pytest.importorskip("accelerate").cpu_offload(layer, torch.device("cpu"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (quantize, "is quantized"),
        (offload, "is on the meta device"),
        (lambda layer: mg.pack(mg.prune(layer, mg.at[1:])), "is packed"),
        (lambda layer: mg.add_gates(layer, mg.gates.TopK), "gated"),
        (lambda layer: mg.freeze(layer, mg.at[1:]), "would prune some of its 42 frozen"),
        (lambda layer: layer.weight.data[0].fill_(torch.nan), "infinite or NaN elements"),
    ],
)
def test_an_unfit_last_weight_is_found_before_the_first_changes(spoil, message):
    model = network()
    spoil(model[1][1])
    with pytest.raises(mg.MaskError, match=f"1.1.weight: .*{message}"):
        mg.prune_oneshot(model, model, X, 0.5)
    assert_same_weights(model[0], network()[0], 0)


def test_wholly_frozen_weights_are_not_passed_over_in_silence():
    model = network().requires_grad_(False)
    with pytest.raises(mg.MaskError, match="requires_grad_"):
        mg.prune_oneshot(model, model, X, 0.5)
    model[0].requires_grad_()
    with pytest.warns(mg.MaskWarning, match="1.0.weight, 1.1.weight: left as it is"):
        mg.prune_oneshot(model, model, X, 0.5)
    assert [int(p.count_nonzero()) for p in model.parameters() if p.ndim == 2] == [24, 24, 48, 48]


def test_an_interruption_leaves_whole_blocks_and_a_second_call_goes_on():
    expected, seen = network(), set()
    mg.prune_oneshot(expected, expected, X, 0.5, "sparsegpt")
    for number in range(0, 10_000, 41):
        model, told = network(), []

        def prune(model=model, told=told):
            try:
                mg.prune_oneshot(model, model, X, 0.5, "sparsegpt")
            except KeyboardInterrupt as error:
                told.append(str(error))
                raise

        if not interrupted(at_call, number, prune):
            break
        seen.add(count := len(mg.masks(model)))
        assert ("has pruned 0" in told[0]) == (count > 0) or count == 4
        assert_same_weights(model[count // 2 :], network()[count // 2 :], 0)
        prune()
        assert_same_weights(copy.deepcopy(model), expected, 0)
    assert {0, 2} <= seen <= {0, 2, 4}
