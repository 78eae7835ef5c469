"""Random small networks under random masks, in float64."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg
from tests.units.models import settled, size

LAYERS = {
    "conv": lambda n: nn.Conv2d(n, 4, 3, padding=1),
    "pointwise": lambda n: nn.Conv2d(n, 8, 1),
    "no bias": lambda n: nn.Conv2d(n, 4, 1, bias=False),
    "reflect": lambda n: nn.Conv2d(n, 4, 3, padding=1, padding_mode="reflect"),
    "grouped": lambda n: nn.Conv2d(n, 8, 1, groups=2),
    "depthwise": lambda n: nn.Conv2d(n, n, 3, padding=1, groups=n),
    "doubling": lambda n: nn.Conv2d(n, 2 * n, 1, groups=n),
    "transposed": lambda n: nn.ConvTranspose2d(n, 4, 3, padding=1, groups=2),
    "batch norm": nn.BatchNorm2d,
    "instance norm": lambda n: nn.InstanceNorm2d(n, affine=True),
    "group norm": lambda n: nn.GroupNorm(1, n),
    "two group norms": lambda n: nn.GroupNorm(2, n),
    "prelu": nn.PReLU,
    "relu": lambda n: nn.ReLU(),
    "sigmoid": lambda n: nn.Sigmoid(),
    "max pool": lambda n: nn.MaxPool2d(3, 1, 1),
    "average pool": lambda n: nn.AvgPool2d(3, 1, 1),
    "shift": lambda n: nn.ZeroPad2d((1, -1, 0, 0)),
    "softmax": lambda n: nn.Softmax(1),
}
FUNCTIONS = {
    "add": lambda a, b: a + b if a.shape == b.shape else a,
    "mul": lambda a, b: a * b.mean((2, 3), keepdim=True) if a.shape == b.shape else a,
    "cat": lambda a, b: torch.cat([a, b], 1),
    "swap": lambda a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    "glu": lambda a, b: nn.functional.glu(a, 1).repeat(1, 2, 1, 1),
    "slices": lambda a, b: torch.cat([a[:, 2:], a[:, :2].tanh()], 1),
    "einsum": lambda a, b: torch.einsum("bchw,bc->bchw", a, a.mean((2, 3))),
    "shuffle": lambda a, b: nn.functional.pixel_shuffle(nn.functional.pixel_unshuffle(a, 2), 2),
    "roll": lambda a, b: a.roll(1, 1),
    "unknown": lambda a, b: a.cumprod(1),
}
KINDS = [*LAYERS, *FUNCTIONS, "conv", "pointwise", "pointwise", "add", "cat"]
STEPS = st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 9)), min_size=1, max_size=8)


class Network(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.stem, self.layers = steps, nn.Conv2d(2, 4, 1), nn.ModuleDict()
        self.head = nn.Linear(self.features(torch.ones(2, 2, 4, 4)).shape[1], 3)

    def features(self, x):
        values = [self.stem(x)]
        for place, (kind, other) in enumerate(self.steps):
            if kind in FUNCTIONS:
                values.append(FUNCTIONS[kind](values[-1], values[other % len(values)]))
                continue
            if str(place) not in self.layers:
                self.layers[str(place)] = LAYERS[kind](values[-1].shape[1])
            values.append(self.layers[str(place)](values[-1]))
        return torch.stack([values[-1].mean((2, 3)), values[-1].amax((2, 3))], -1).flatten(1)

    def forward(self, x):
        return self.head(self.features(x))


def build(steps, seed):
    torch.manual_seed(seed)
    return settled(Network(steps)).double(), torch.randn(1, 2, 4, 4).double()


def check_shrinking(model, example, folder):
    masked, inputs = copy.deepcopy(model), torch.randn(3, 2, 6, 8).double()
    mg.shrink(model, example)
    torch.testing.assert_close(model(inputs), masked(inputs))
    mg.save(model, folder / "small.safetensors")
    fresh = Network(model.steps).double().eval()
    mg.load(fresh, folder / "small.safetensors")
    assert fresh(inputs).equal(model(inputs))
    fresh.train()(inputs).sum().backward()
    torch.optim.Adam(fresh.parameters()).step()
    assert mg.summary(fresh).pruned == mg.summary(model).pruned


@given(STEPS, st.integers(0, 99), st.floats(0, 1), st.sampled_from(["layer", "global"]))
def test_all_that_select_drops_is_removed(tmp_path_factory, steps, seed, sparsity, scope):
    model, example = build(steps, seed)
    assume((units := mg.Units(model, example)).groups)
    keep = units.select(mg.scores.random(model), sparsity, scope)
    left = size(model) - mg.summary(mg.prune(model, keep=keep)).pruned
    check_shrinking(model, example, tmp_path_factory.getbasetemp())
    assert size(model) == left


@pytest.mark.filterwarnings("ignore:.*keeps (the channels|its dead units)")
@given(STEPS, st.integers(0, 99))
def test_any_masks_leave_the_function_as_it_was(tmp_path_factory, steps, seed):
    model, example = build(steps, seed)
    for name, parameter in model.named_parameters():
        for axis in range(min(parameter.ndim, 2)):
            shape = [n if place == axis else 1 for place, n in enumerate(parameter.shape)]
            mg.prune(model, {name: (torch.rand(shape) < 0.3).expand(parameter.shape)})
        if torch.rand(()) < 0.2:
            mg.freeze(model, {name: torch.rand(parameter.shape) < 0.5})
    mg.unfreeze(model, {"head.bias": True})
    check_shrinking(model, example, tmp_path_factory.getbasetemp())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=8)
@given(STEPS)
def test_they_export_to_onnx(tmp_path_factory, steps):
    import onnxruntime

    model, inputs = build(steps, 0)[0].float(), torch.randn(2, 2, 4, 4)
    assume((units := mg.Units(model, inputs)).groups)
    mg.prune(model, keep=units.select(mg.scores.random(model), 0.5))
    expected, path = model(inputs), str(tmp_path_factory.getbasetemp() / "small.onnx")
    mg.shrink(model, torch.randn(1, 2, 4, 4))
    torch.onnx.export(model, (inputs,), path, input_names=["x"], dynamo=False)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-4)
