"""`masked` and `mask_grad`, against weights multiplied by hand and finite differences."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from tests.oracle import loss_of, random_masks
from tests.tables import Tied, Wrapped, build, every_module

both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])


def soft_masks(model):
    return {name: torch.rand_like(p).requires_grad_() for name, p in model.named_parameters()}


def by_hand(model, masks):
    weights = {name: p * masks.get(name, 1) for name, p in model.named_parameters()}
    return lambda x: functional_call(model, weights, x)


def test_the_gradient_of_a_mask():
    model, x = nn.Linear(2, 3), torch.tensor([0.5, 0.3])
    weight, mask = model.weight, torch.tensor([1.0, 2.0], requires_grad=True)
    with mg.masked(model, mask):
        model(x).sum().backward()
    torch.testing.assert_close(mask.grad, weight.sum(0) * x)
    torch.testing.assert_close(weight.grad, (mask * x).expand(3, 2))
    assert model.weight is weight


@every_module
@pytest.mark.parametrize("direct", [False, True])
def test_matches_weights_multiplied_by_hand(kind, direct):
    model, x = build(kind)
    mg.prune(mg.freeze(model, random_masks(model, 0.2)), random_masks(model, 0.2))
    masks, before = soft_masks(model), [type(module) for module in model.modules()]
    inputs = [*masks.values(), *model.parameters()]
    expected = torch.autograd.grad(loss_of(by_hand(model, masks), x), inputs)
    with mg.masked(model, masks):
        loss = loss_of(model.forward if direct else model, x)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)
    assert [type(module) for module in model.modules()] == before
    torch.testing.assert_close(copy.deepcopy(model)(x), by_hand(model, {})(x))


@every_module
def test_gradients_agree_with_finite_differences(kind):
    model, x = build(kind)
    if kind == "embedding_padded":
        x = x.masked_fill(x == 2, 0)
    masks = soft_masks(model)

    def loss(*tensors):
        with mg.masked(model, dict(zip(masks, tensors, strict=True))):
            return loss_of(model, x)

    assert torch.autograd.gradcheck(loss, tuple(masks.values()), fast_mode=True)


def test_nested_blocks_multiply_and_keep_the_dtype():
    layer = nn.Linear(2, 2).bfloat16()
    weight = layer.weight
    with mg.masked(layer, torch.tensor([2.0, 0.0])), mg.masked(layer, {"*": [4]}):
        assert torch.equal(layer.weight, weight * torch.tensor([8, 0]))
        assert layer(torch.ones(2).bfloat16()).dtype == torch.bfloat16


def test_an_exception_leaves_the_model_as_it_was():
    model = Wrapped(nn.LSTM(2, 2))
    before = set(vars(model.inner))
    with pytest.raises(RuntimeError, match="input"), mg.masked(model, soft_masks(model)):
        model(torch.ones(3, 5))
    assert type(model.inner) is nn.LSTM
    assert set(vars(model.inner)) == before
    assert b"maskgrad" not in pickle.dumps(model)


def test_a_copy_made_in_the_block_is_not_masked():
    model, x = Wrapped(nn.GRU(2, 2)), torch.ones(3, 2)
    with mg.masked(model, {"*": torch.zeros((), requires_grad=True) * 1}):
        twin = copy.deepcopy(model)
    assert torch.equal(twin(x), model(x))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"head.bias": torch.ones(7), "head.weight": torch.ones(7)}, "embed.weight: got a mask"),
        ({"head.weight": mg.at[0]}, "expected a tensor"),
        ({"head.weight": torch.ones(4) * 1j}, "expected a tensor"),
        ({"head.weight": torch.ones(4), "embed.weight": torch.zeros(4)}, "disagree"),
        ({"tail.weight": torch.ones(4)}, "Near names"),
    ],
)
def test_bad_masks(masks, message):
    model = Tied()
    with pytest.raises(mg.MaskError, match=message), mg.masked(model, masks):
        pass
    assert type(model.head) is nn.Linear


def checkpointed_loss(layer, reentrant):
    x = torch.ones(2, requires_grad=True)
    return checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=reentrant).sum()


@both_checkpoints
@pytest.mark.parametrize("block_inside", [False, True])
def test_checkpointing(reentrant, block_inside):
    layer, mask = nn.Linear(2, 2), torch.rand(2, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(
        by_hand(layer, {"weight": mask})(torch.ones(2)).tanh().sum(), mask
    )

    def masked_layer(x):
        with mg.masked(layer, mask):
            return layer(x)

    if block_inside:
        checkpointed_loss(masked_layer, reentrant).backward()
    else:
        with mg.masked(layer, mask):
            checkpointed_loss(layer, reentrant).backward()
    torch.testing.assert_close(mask.grad, expected)


@both_checkpoints
@pytest.mark.parametrize(
    ("first", "second"), [("masked", "plain"), ("plain", "masked"), ("masked", "masked")]
)
def test_a_recomputation_outside_its_block_raises(reentrant, first, second):
    layer = nn.Linear(2, 2).requires_grad_(False)
    blocks = {"masked": lambda: mg.masked(layer, torch.rand(2)), "plain": torch.enable_grad}
    with blocks[first]():
        loss = checkpointed_loss(layer, reentrant)
    with blocks[second](), pytest.raises(mg.MaskError, match="in one block"):
        loss.backward()


def test_a_compiled_model_sees_the_block():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(12):
        masks = soft_masks(model)
        with mg.masked(compiled, masks):
            got = compiled(x)
        torch.testing.assert_close(got, by_hand(model, masks)(x))
        torch.testing.assert_close(compiled(x), model(x))


def test_an_embedding_with_sparse_gradients():
    table, mask = nn.Embedding(3, 2, sparse=True), torch.tensor([2.0, 3.0], requires_grad=True)
    with mg.masked(table, mask):
        table(torch.tensor([1])).sum().backward()
    torch.testing.assert_close(mask.grad, table.weight[1])
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().tolist() == [[0, 0], [2, 3], [0, 0]]


@pytest.mark.parametrize("shape", [(3, 4), (3, 1), (4,)])
def test_a_sparse_layer_takes_a_dense_mask(shape):
    layer, x = mg.SparseLinear(4, 3, torch.rand(3, 4) < 0.5), torch.randn(2, 4)
    mask = torch.rand(shape, requires_grad=True)
    expected = torch.autograd.grad(loss_of(by_hand(layer.to_dense(), {"weight": mask}), x), mask)
    with mg.masked(layer, mask):
        torch.testing.assert_close(torch.autograd.grad(loss_of(layer, x), mask), expected)


@every_module
def test_mask_grad_is_weight_times_gradient_and_touches_nothing(kind):
    model, x = build(kind)
    twin = copy.deepcopy(model)
    buffers = copy.deepcopy(dict(model.named_buffers()))
    mg.freeze(model)
    with torch.no_grad():
        got = mg.mask_grad(model, lambda: loss_of(model, x), params="*")
    loss_of(twin, x).backward()
    torch.testing.assert_close(got, {name: p * p.grad for name, p in twin.named_parameters()})
    torch.testing.assert_close(dict(model.named_buffers()), buffers, rtol=0, atol=0)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())


def test_mask_grad_to_second_order():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)).double()

    def scores(x, _):
        found = mg.mask_grad(model, lambda: loss_of(model, x), create_graph=True)
        assert list(found) == ["0.weight", "3.weight"]
        return tuple(found.values())

    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(scores, (x, model[0].weight))


def test_mask_grad_on_sparse_packed_and_unused_weights():
    dense = mg.prune(nn.Linear(3, 3), torch.eye(3))
    layers = [
        dense,
        mg.SparseLinear.from_dense(dense),
        mg.pack(copy.deepcopy(dense)),
        nn.Linear(1, 1),
    ]
    model, x = nn.ModuleList(layers), torch.randn(3)
    got = mg.mask_grad(model, lambda: sum(layer(x).sum() for layer in layers[:3]))
    expected = dense.weight * x
    torch.testing.assert_close(
        list(got.values()), [expected, expected[torch.eye(3) == 0], expected, torch.zeros(1, 1)]
    )


@pytest.mark.parametrize("closure", [lambda: 1.0, lambda: torch.ones(()), torch.ones(())])
def test_mask_grad_needs_a_loss(closure):
    with pytest.raises(mg.MaskError, match="closure"):
        mg.mask_grad(nn.Linear(1, 1), closure)
