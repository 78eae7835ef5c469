"""A packed float32 model beside a plain float64 one with the same weights."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import maskgrad as mg

MASKINGS = ["pruned", "pruned", "some pruned", "frozen", "mixed"]


def twins(model, masking="pruned", density=0.3, names=None):
    """The packed model, its dense twin that has no masks, and each weight's trainable elements."""
    weights = {name: p for name, p in model.named_parameters() if "weight" in name and p.ndim > 1}
    for name in names or weights:
        if masking == "some pruned" and torch.rand(()) < 0.5:
            continue
        if masking != "frozen":
            mg.prune(model, keep={name: torch.rand(weights[name].shape) < density})
        if masking in ("frozen", "mixed"):
            mg.freeze(model, {name: torch.rand(weights[name].shape) < 0.5})
    trainable = {name: mg.trainable(p) for name, p in model.named_parameters()}
    dense = mg.bake(copy.deepcopy(model)).double()
    return mg.pack(model), dense, trainable


def widened(inputs):
    def widen(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    made = {}
    return tree_map(lambda x: made.setdefault(id(x), widen(x)), inputs)


def floats_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def results(model, run, inputs, trainable, order=1):
    """The outputs, and the gradients of the inputs and of all trainable elements."""
    torch.manual_seed(1)
    outputs = floats_in(run(model, *inputs))
    leaves = {name.removesuffix("_values"): p for name, p in model.named_parameters()}
    leaves = {name: p for name, p in leaves.items() if p.requires_grad and trainable[name].any()}
    sources = [x for x in floats_in(inputs) if x.requires_grad]
    loss = sum(y.sin().sum() for y in outputs)
    if order == 2:
        slopes = torch.autograd.grad(loss, sources, create_graph=True)
        loss = sum(slope.square().sum() for slope in slopes)
    found = torch.autograd.grad(loss, [*leaves.values(), *sources], materialize_grads=True)
    live = {
        name: gradient[trainable[name]] if gradient.shape == trainable[name].shape else gradient
        for name, gradient in zip(leaves, found, strict=False)
    }
    return outputs, live, found[len(leaves) :]


def assert_alike(models, inputs, run=lambda model, *inputs: model(*inputs), order=1):
    packed, dense, trainable = models
    got = results(packed, run, inputs, trainable, order)
    expected = results(dense, run, widened(inputs), trainable, order)
    torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4, check_dtype=False)
    return got[0], expected[0]


class Operations(TorchDispatchMode):
    """The names of the operations that run, and the size of the largest tensor that they make."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.names.append(function.name())
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
        return result
