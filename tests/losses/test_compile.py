"""One graph under `torch.compile`, and no value read on the host."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.losses.cases import CASES, leaves, spoil, unit

KEEP = torch.tensor([[1, 0, 1], [0, 1, 1]])
GROUPS = torch.tensor([[0, 9, 1], [-1, 1, 0]])
# Left out: one reads values on the host of its own accord, two hold a CPU tensor.
ON_ANY_DEVICE = [n for n in CASES if n not in ("own-validating", "own-shared-weight", "ce-soft")]
ONE_PER_LAYOUT = [
    "mse",
    "huber",
    "Gaussian",
    "CE",
    "ce-soft",
    "LinearCE",
    "Cosine",
    "Distance",
    "own-two-targets",
    "own-rows",
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_compiles(function, operands, **options):
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", **options)(*operands)
    eager = function(*operands)
    assert_close(compiled, eager)
    inputs = [operand for operand in operands if operand.requires_grad]
    assert_close(torch.autograd.grad(compiled, inputs), torch.autograd.grad(eager, inputs))


@pytest.mark.parametrize("name", ONE_PER_LAYOUT)
def test_masked_loss_is_one_graph(name):
    if name not in CASES or (name == "Distance" and torch.__version__ < "2.13"):
        pytest.skip("needs a newer torch")
    case, weight = CASES[name], unit(KEEP.shape)

    def loss(*operands):
        return mg.masked_loss(
            case.criterion, *operands, keep=KEEP, weight=weight, class_dim=case.class_dim, total=7
        )

    assert_compiles(loss, case.leaves([spoil(o, KEEP == 1) for o in case.operands(KEEP.shape)]))


# The compiler provokes this warning itself whenever it traces an `autograd.Function`.
@pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning")
def test_group_loss_and_stop_grad_are_one_graph_of_any_size():
    def loss(logits, labels, groups, keep):
        logits = mg.stop_grad(logits, where=logits > 1)
        return mg.group_loss(
            F.cross_entropy, logits, labels, groups=groups, num_groups=2, keep=keep, class_dim=-1
        )[1]

    logits, labels = CASES["ce"].operands(KEEP.shape)
    operands = leaves([spoil(logits, GROUPS == 1), spoil(labels, KEEP == 1), GROUPS, KEEP])
    assert_compiles(loss, operands, dynamic=True)


def test_a_compiled_loss_still_refuses_indices_as_a_mask():
    loss = torch.compile(mg.masked_loss, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="other than 0 and 1"):
        loss(F.l1_loss, torch.ones(2), torch.ones(2), keep=torch.tensor([0, 2]))


@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_nothing_is_copied_to_the_host(name):
    """Meta tensors have no values, so any attempt to read one raises."""
    if name not in CASES:
        pytest.skip("needs a newer torch")
    case = CASES[name]
    criterion = case.criterion
    if isinstance(criterion, nn.Module):
        criterion = copy.deepcopy(criterion).to("meta")
    operands = case.leaves([operand.to("meta") for operand in case.operands(KEEP.shape)])
    keep, groups = KEEP.to("meta"), GROUPS.to("meta")
    options = {"keep": keep, "weight": keep, "class_dim": case.class_dim}
    loss = mg.masked_loss(criterion, *operands, reduction="mean", total=keep.sum(), **options)
    loss = loss + mg.group_loss(criterion, *operands, groups=groups, num_groups=2, **options)[0]
    assert loss.is_meta
    if "margin" not in name.lower():  # Some of these have no backward pass on this device.
        assert torch.autograd.grad(loss, operands[0])[0].is_meta
