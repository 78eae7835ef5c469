"""Five ways to run one layer forward and backward, each checked before it is timed.

The peers have int32 indices, a cached transposed pattern and hand-written gradients. Like the
others, they take and return tensors in `nn.Linear`'s layout, so their transposes are timed.
"""

from functools import partial

import torch
from torch.nn import functional

import maskgrad as mg
from benchmarks.speed.baselines import with_onednn
from benchmarks.timing import median_seconds

PEERS = ("torch CSR", "embedding_bag")


class Structure:
    """A mask in compressed rows."""

    def __init__(self, mask):
        self.shape = mask.shape
        self.starts = functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()
        self.columns = mask.nonzero()[:, 1].int()

    def csr(self, values):
        return torch.sparse_csr_tensor(
            self.starts, self.columns, values, self.shape, check_invariants=False
        )


def csr_product(structure, values, by_feature):
    return structure.csr(values) @ by_feature


def bag_product(structure, values, by_feature):
    return functional.embedding_bag(
        structure.columns,
        by_feature,
        structure.starts,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    )


class PeerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, values, bias, product, structure, transposed, order):
        x, values = x.detach().t().contiguous(), values.detach()
        ctx.saved = x, values, product, structure, transposed, order
        return product(structure, values, x).t().contiguous().add_(bias)

    @staticmethod
    def backward(ctx, grad):
        x, values, product, structure, transposed, order = ctx.saved
        by_feature = grad.t().contiguous()
        grad_x = product(transposed, values.index_select(0, order), by_feature).t().contiguous()
        sampled = torch.sparse.sampled_addmm(structure.csr(values), by_feature, x.t(), beta=0)
        return grad_x, sampled.values(), grad.sum(0), None, None, None, None


def time_contenders(mask, batch, *, with_peers=False, seconds=0.5):
    """`{name: seconds}` for the output and all three gradients."""
    outputs, inputs = mask.shape
    layer = mg.SparseLinear(inputs, outputs, mask)
    dense = layer.to_dense()
    x, grad = torch.randn(batch, inputs, requires_grad=True), torch.randn(batch, outputs)

    def step(function, weight, bias):
        y = function(x)
        return y.detach(), *torch.autograd.grad(y, (x, weight, bias), grad)

    steps = {
        "dense": partial(step, dense, dense.weight, dense.bias),
        "SparseLinear": partial(step, layer, layer.values, layer.bias),
    }
    if other := with_onednn(dense):
        steps["oneDNN"] = partial(step, other, other.weight, other.bias)
    if with_peers:
        structure = Structure(mask)
        shared = structure, Structure(mask.t()), structure.columns.argsort(stable=True).int()
        for name, product in zip(PEERS, (csr_product, bag_product), strict=True):

            def peer(x, product=product):
                return PeerLinear.apply(x, layer.values, layer.bias, product, *shared)

            steps[name] = partial(step, peer, layer.values, layer.bias)
    _check(steps, mask, x.detach().double(), dense, grad.double())
    return median_seconds(steps, seconds=seconds, min_rounds=3, warm_up=0)


@torch.no_grad()
def _check(steps, mask, x, dense, grad):
    weight = dense.weight.double()
    expected = x @ weight.t() + dense.bias, grad @ weight, (grad.t() @ x)[mask], grad.sum(0)
    for name, step in steps.items():
        with torch.enable_grad():
            y, grad_x, grad_weight, grad_bias = step()
        actual = y, grad_x, grad_weight[mask] if grad_weight.ndim == 2 else grad_weight, grad_bias
        for got, want in zip(actual, expected, strict=True):
            if got.shape != want.shape or not (got - want).abs().max() <= 1e-4 * want.abs().max():
                raise AssertionError(f"{name} differs from dense float64")
