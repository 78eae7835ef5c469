"""Packed models, and their answers by a dense float64 twin that is masked by hand."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

import maskgrad as mg
from maskgrad.core.running import as_arguments, copy_tensors, map_tensors, output_tensors
from maskgrad.inference import fuse
from tests.kernels.oracle import assert_close


def prepare(model, density=0.3):
    """Return the packed model and its twin. Batch norms get statistics that matter."""
    for module in model.eval().modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (*module.parameters(), module.running_mean, module.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
    keep = {
        name: torch.rand(score.shape) < density
        for name, score in mg.scores.magnitude(model).items()
    }
    twin = copy.deepcopy(model).double()
    for name, mask in keep.items():
        twin.get_parameter(name).data.mul_(mask)
    return mg.pack(mg.prune(model, keep=keep)), twin


@torch.no_grad()
def check(fast, twin, inputs, tolerance=1e-5):
    arguments, keywords = copy_tensors(as_arguments(inputs))
    wide = map_tensors(
        lambda x: x.double() if x.is_floating_point() else x.clone(), (arguments, keywords)
    )
    expected = output_tensors(twin(*wide[0], **wide[1]))
    assert expected
    assert_close(output_tensors(fast(*arguments, **keywords)), expected, tolerance)
    # What the model does to its inputs counts too.
    given = [[x.double() for x in output_tensors(each)] for each in ((arguments, keywords), wide)]
    assert_close(*given, tolerance)


def fuse_and_check(model, example, *others, density=0.3):
    packed, twin = prepare(model, density)
    fast = fuse(packed, example)
    for inputs in (example, *others):
        check(fast, twin, inputs)
    return fast, twin


def operations(fast, *inputs):
    """The names of the torch operators that one call runs."""
    fast(*inputs)  # The first call for a shape also makes its plan.
    with torch.profiler.profile(acc_events=True) as profile:
        fast(*inputs)
    return {event.name.removeprefix("aten::") for event in profile.events()}


class Net(nn.Module):
    """Two convolutions and a norm, with the forward pass that a test gives it."""

    def __init__(self, run):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.run = nn.BatchNorm2d(4), run
        self.calls, self.log, self.scale = 0, [], 1.0
        self.config = SimpleNamespace(calls=0, scale=1.0)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, *arguments, **keywords):
        return self.run(self, *arguments, **keywords)
