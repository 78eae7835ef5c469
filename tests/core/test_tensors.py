"""Bare tensors: dtypes, memory formats, gradients of every kind, and copies."""

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.oracle import COPIERS, assert_holds, same_bits

DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.permute(3, 1, 0, 2),
    "strided": lambda t: t[:, :, ::2, 1:],
    "scalar": lambda t: t[0, 0, 0, 0],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dtype_and_memory_format(dtype, layout):
    weight = LAYOUTS[layout](torch.randn(2, 3, 4, 5, dtype=dtype)).requires_grad_()
    before, strides = weight.detach().clone(), weight.stride()
    draw = torch.rand(weight.shape)
    frozen, pruned = (draw < 0.3) & (weight.ndim > 0), (draw > 0.7) | (weight.ndim == 0)
    mg.prune(mg.freeze(weight, where=frozen), where=pruned.float())
    held = frozen | pruned
    weight.conj().backward(torch.ones_like(weight).masked_fill(held, torch.nan))
    assert (weight.grad[held] == 0).all()
    assert (weight.grad[~held] == 1).all()
    torch.optim.SGD([weight], lr=0.5, weight_decay=0.5).step()
    assert same_bits(weight[held], before.masked_fill(pruned, 0)[held])
    torch.testing.assert_close(weight[~held], before[~held] * 0.75 - 0.5, atol=0.05, rtol=0)
    assert (weight.dtype, weight.stride()) == (dtype, strides)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex32], ids=str)
def test_dtypes_that_torch_barely_supports(dtype):
    weight = torch.ones(3).to(dtype).requires_grad_()
    mg.freeze(mg.prune(weight, where=mg.at[0]), where=mg.at[1], value=2.0)
    weight.backward(torch.ones(3).to(dtype))
    assert weight.detach().to(torch.complex64).tolist() == [0, 2, 1]
    assert weight.grad.to(torch.complex64).tolist() == [0, 0, 1]


def test_special_values_are_held_bit_for_bit():
    weight = torch.tensor([-0.0, torch.inf, torch.nan, 1e-45, 1.0], requires_grad=True)
    assert_holds(mg.freeze(weight, where=mg.at[:4]), torch.arange(5) < 4, weight.sum)


def test_an_empty_tensor():
    weight = mg.prune(mg.freeze(torch.ones(0, 3, requires_grad=True)), where=True)
    assert mg.trainable(weight).shape == (0, 3)


def test_the_incoming_gradient_is_not_edited():
    weight, other = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    mg.freeze(weight, where=mg.at[0])
    (weight + other).backward(torch.ones(3))
    assert (weight.grad.tolist(), other.grad.tolist()) == ([0, 1, 1], [1, 1, 1])


def test_second_order_and_batched_gradients():
    weight = mg.freeze(torch.tensor([1.0, 2.0], requires_grad=True), where=mg.at[0])
    (first,) = torch.autograd.grad(weight.prod() ** 2, weight, create_graph=True)
    assert first.tolist() == [0, 4]
    assert torch.autograd.grad(first.sum(), weight)[0].tolist() == [0, 2]
    (rows,) = torch.autograd.grad(weight * 3, weight, torch.eye(2), is_grads_batched=True)
    assert rows.tolist() == [[0, 0], [0, 3]]


def test_sparse_gradients_stay_sparse():
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([0, 3])).sum().backward()
    mg.freeze(table, where=mg.at[:, 0])
    table(torch.tensor([1, 1])).backward(torch.tensor([[torch.nan, 1.0]] * 2))
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().tolist() == [[0, 1], [0, 2], [0, 0], [0, 1]]


def test_masking_zeroes_an_existing_gradient_in_place():
    weight = torch.ones(3, requires_grad=True)
    gradient = weight.grad = torch.full((3,), torch.inf)
    mg.prune(mg.freeze(weight, where=mg.at[0]), where=mg.at[1])
    assert weight.grad is gradient
    assert gradient.tolist() == [0, 0, torch.inf]


def test_a_write_to_pruned_elements_is_gone_by_the_next_step():
    weight = mg.prune(torch.ones(2, requires_grad=True), where=mg.at[0])
    weight.data.fill_(5)
    with pytest.warns(mg.MaskWarning, match="discarded"):
        torch.optim.SGD([weight]).step()
    assert weight.tolist() == [0, 5]


def test_pruning_between_forward_and_backward_is_caught():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    mg.prune(weight, where=mg.at[0])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_copies_have_their_own_masks(copier, make):
    weight = mg.freeze(make(torch.ones(3)), where=mg.at[0])
    twin, alias = COPIERS[copier](COPIERS[copier]([weight, weight]))
    assert twin is alias
    assert type(twin) is type(weight)
    assert_holds(twin, torch.tensor([True, False, False]), twin.sum)
    mg.unfreeze(twin)
    assert mg.trainable(weight).tolist() == [False, True, True]


@pytest.mark.parametrize("follow", ["deepcopy", "pickle", "assign"])
def test_a_parameter_masked_without_its_module(follow):
    layer = nn.Linear(2, 2)
    mg.freeze(layer.weight, where=torch.eye(2))
    if follow == "assign":
        layer.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)
    else:
        layer = COPIERS[follow](layer)
    assert_holds(layer.weight, torch.eye(2).bool(), lambda: layer(torch.ones(2)).sum())


def test_masks_set_in_inference_mode():
    weight = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        mg.prune(weight, where=weight.cumsum(0) > 1)
    assert_holds(weight, torch.tensor([False, True]), weight.sum)


def test_the_users_hooks_see_masked_gradients():
    weight, seen = torch.ones(2, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.tolist()))
    mg.freeze(weight, where=mg.at[0]).sum().backward()
    weight.register_hook(lambda gradient: seen.append(gradient.tolist()))
    weight.sum().backward()
    assert seen == [[0, 1], [0, 1], [0, 2]]


def test_a_hook_added_later_cannot_fill_in_held_gradients():
    weight = mg.freeze(torch.ones(2, requires_grad=True), where=mg.at[0])
    weight.register_hook(lambda gradient: gradient + 1)
    weight.sum().backward()
    assert weight.grad.tolist() == [0, 2]


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "transposed", "strided"])
def test_a_tensor_large_enough_to_be_masked_in_pieces(layout):
    weight = LAYOUTS[layout](torch.randn(7, 50, 66, 67)).requires_grad_()
    frozen, pruned = torch.zeros(weight.shape, dtype=torch.bool), torch.rand(weight.shape) < 0.1
    frozen[-1, -1, -1] = True
    mg.prune(mg.freeze(weight, frozen), pruned)
    assert_holds(weight, frozen | pruned, weight.sum)
    weight.data[tuple(pruned.nonzero()[-1])] = 1
    with pytest.warns(mg.MaskWarning):
        torch.optim.SGD([weight]).step()
