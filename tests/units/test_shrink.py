"""What `shrink` removes, what it carries over, and what it refuses."""

import copy
import pickle
import signal
from functools import partial

import pytest
import torch
from torch import nn

import maskgrad as mg
from maskgrad.pruning.units import resizing
from tests.interrupts import default_handler
from tests.storage.models import snapshot
from tests.units.models import SEResNeXt, images, settled

X = torch.linspace(-2, 2, 20).view(5, 4).sin()


def mlp(**last):
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 2, **last)
    return nn.Sequential(*layers)


def widths_after_shrinking(model, example=X, **options):
    inputs = torch.randn(3, *example.shape[1:])
    expected = model(inputs)
    torch.testing.assert_close(mg.shrink(model, example, **options)(inputs), expected)
    return [len(p) for p in model.parameters() if p.ndim > 1][:-1]


def step(model, optimizer, inputs=X):
    optimizer.zero_grad()
    model(inputs).square().sum().backward()
    optimizer.step()


def test_death_spreads_backward_and_forward():
    # Units 0 and 1 of the first layer reach only unit 0 of the second, which reaches nothing.
    backward = {"4.weight": mg.at[:, 0], "2.weight": mg.at[1:, :2]}
    assert widths_after_shrinking(mg.prune(mlp(), backward)) == [6, 5]
    # Unit 0 of the second layer reads only constants.
    forward = {"0.weight": mg.at[:2], "2.weight": mg.at[0, 2:]}
    assert widths_after_shrinking(mg.prune(mlp(), forward)) == [6, 5]


def test_one_unit_stays_of_a_layer_that_is_wholly_dead():
    assert widths_after_shrinking(mg.prune(mlp(), {"2.weight": True})) == [1, 1]


def test_a_constant_stays_unless_the_next_bias_can_take_it():
    dead = {"2.weight": mg.at[:2]}
    assert widths_after_shrinking(mg.prune(mlp(), dead)) == [8, 4]
    assert widths_after_shrinking(mg.prune(mlp(bias=False), dead)) == [8, 6]
    assert widths_after_shrinking(mg.prune(mlp(bias=False), dead | {"2.bias": mg.at[0]})) == [8, 5]
    for hold in (mg.freeze, mg.prune):
        assert widths_after_shrinking(hold(mg.prune(mlp(), dead), {"4.bias": mg.at[0]})) == [8, 6]


@pytest.mark.parametrize(("padding", "width"), [(0, 2), (1, 4), ("same", 4)])
def test_a_border_of_zeros_keeps_a_constant(padding, width):
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Sigmoid(), nn.Conv2d(4, 2, 3, 1, padding)
    model = mg.prune(settled(nn.Sequential(*layers)), {"0.weight": mg.at[0], "1.weight": mg.at[1]})
    assert widths_after_shrinking(model, images()) == [width]


def test_a_layer_that_is_called_twice_folds_only_what_agrees():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.shared = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 2)

        def forward(self, x):
            return self.shared(self.a(x)).tanh() + self.shared(self.b(x))

    model = mg.prune(Twice(), {"[ab].weight": mg.at[:2], "[ab].bias": mg.at[0]})
    assert widths_after_shrinking(model) == [5, 5]


def test_plain_zeros_count_only_when_asked():
    model = settled(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
    with torch.no_grad():
        model[0].weight[0], model[1].weight[1], model[2].weight[:, 2] = 0, 0, 0
    assert widths_after_shrinking(model) == [8]
    assert widths_after_shrinking(model, zeros=True) == [5]


def test_l0_gates_give_a_smaller_model():
    model = mlp()
    mg.add_gates(model, partial(mg.gates.HardConcrete, per=0), params=["0.weight", "2.weight"])
    optimizer, target = torch.optim.Adam(model.parameters(), 0.1), X[:, :2]
    for _ in range(120):
        optimizer.zero_grad()
        (10 * nn.functional.mse_loss(model(X), target) + 0.05 * mg.penalty(model)).backward()
        optimizer.step()
    with pytest.raises(mg.MaskError, match=r"is gated.*mg\.bake"):
        mg.shrink(model, X)
    expected = model.eval()(X)
    mg.bake(model)
    open_rows = [int(model[i].weight.any(1).sum()) for i in (0, 2)]
    assert widths_after_shrinking(model, zeros=True) == open_rows
    assert sum(open_rows) < 14
    torch.testing.assert_close(model(X), expected)


def test_what_remains_keeps_its_masks_flags_and_gradients():
    model = mg.freeze(mlp(), {"0.weight": mg.at[:, 0], "0.bias": True})
    mg.prune(model, {"2.weight": mg.at[:, :3]})
    mg.prune(model, {"2.weight": mg.at[1, 4]})
    model(X).sum().backward()
    masks, gradient = mg.masks(model), model[0].weight.grad
    mg.shrink(model, X)
    assert model[0].weight.grad.equal(gradient[3:])
    assert mg.masks(model)["0.weight"].frozen.equal(masks["0.weight"].frozen[3:])
    assert mg.masks(model)["2.weight"].pruned.nonzero().tolist() == [[1, 1]]
    before = model[0].weight.clone()
    step(model, torch.optim.AdamW(model.parameters()))
    assert (model[0].weight == before).equal(masks["0.weight"].frozen[3:])
    assert not model[0].bias.requires_grad and mg.bake(model)[0].bias.requires_grad


def test_a_bounded_bias_takes_no_constant():
    model = mg.bound(mg.prune(mlp(), {"2.weight": mg.at[:2]}), {"4.bias": True}, min=-9)
    assert widths_after_shrinking(model) == [8, 6]


def test_bounds_and_frozen_statistics_are_cut_saved_and_restored(tmp_path):
    def build():
        model = nn.Sequential(nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6), nn.Conv1d(6, 2, 1, groups=2))
        mg.bound(model, {"0.weight": True}, min=-torch.arange(1.0, 7).view(6, 1, 1), max=2)
        mg.bound(model, {"2.weight": True}, min=-torch.arange(1.0, 4).view(3, 1))
        return mg.freeze(model, {"1.weight": mg.at[:3]}, statistics=True)

    def held(model):
        before, lows = model[1].running_mean.clone(), mg.bounds(model)
        model.train()(torch.randn(5, 4, 3))
        frozen = (model[1].running_mean == before).int().tolist()
        return frozen, lows["0.weight"][0][:, 0, 0].tolist(), lows["2.weight"][0][..., 0].tolist()

    model = mg.prune(build(), {"2.weight": mg.at[[0, 1], [0, 2]]})
    expected = [1, 1, 0, 0], [-2, -3, -4, -5], [[-2, -3], [-1, -2]]
    assert held(mg.shrink(model, torch.randn(1, 4, 3))) == expected
    mg.save(model, tmp_path / "small.safetensors")
    with mg.load(fresh := build(), tmp_path / "small.safetensors"):
        assert held(fresh) == expected
    assert held(fresh) == held(build())


def test_the_result_is_plain_torch():
    model = settled(SEResNeXt()).to(memory_format=torch.channels_last).train()
    mg.prune(model, keep=mg.Units(model, images()).select(mg.scores.random(model), 0.5))
    mg.shrink(model, images())
    assert model.training and model.stem[1].num_batches_tracked == 0
    assert model.stem[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert repr(model.branch[1][0]) == repr(nn.Conv2d(8, 8, 3, padding=1, groups=4))
    assert model.stem[1].num_features == 4
    assert b"maskgrad." not in pickle.dumps(mg.bake(model))


@pytest.mark.parametrize("kind", ["Adam", "SGD", "Adagrad", "RMSprop"])
def test_the_optimizer_goes_on_as_if_nothing_was_cut(kind):
    model, inputs = settled(SEResNeXt()).double(), images().double()
    options = {"momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)
    step(model, optimizer, inputs)
    mg.prune(model, keep=mg.Units(model, inputs).select(mg.scores.random(model), 0.5))
    twin, twins = copy.deepcopy((model, optimizer))
    stale = torch.optim.SGD(model.parameters())
    mg.shrink(model, inputs, optimizer)
    for _ in range(2):
        step(model, optimizer, inputs)
        step(twin, twins, inputs)
    torch.testing.assert_close(model(inputs), twin(inputs))
    with pytest.raises(mg.MaskError, match=r"replaced by mg\.shrink"):
        stale.step()


def test_factored_state_is_cut_and_other_state_refused():
    model = mg.prune(mlp(), {"2.weight": mg.at[:, :3]})
    step(model, optimizer := torch.optim.Adafactor(model.parameters()))
    optimizer.state[model[0].weight]["covariance"] = torch.eye(8)
    with pytest.raises(mg.MaskError, match=r"0\.weight's 'covariance'"):
        mg.shrink(model, X, optimizer)
    with pytest.raises(mg.MaskError, match="LBFGS keeps its history"):
        mg.shrink(model, X, torch.optim.LBFGS(model.parameters()))
    del optimizer.state[model[0].weight]["covariance"]
    step(mg.shrink(model, X, optimizer), optimizer)
    assert optimizer.state[model[0].weight]["row_var"].shape == (5, 1)


class Custom(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.between = between

    def forward(self, x):
        return self.last(self.between(self.second(self.first(x).tanh())))


def test_a_mismatch_raises_and_changes_nothing():
    model = mg.prune(Custom(lambda x: x / x.shape[-1]), {"last.weight": mg.at[:, :4]})
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    before, parameters, text = snapshot(model), list(model.parameters()), repr(model)
    with pytest.raises(mg.MaskError, match="its output changes by"):
        mg.shrink(model, X, optimizer)
    assert snapshot(model) == before and repr(model) == text
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    step(model, optimizer)


def test_a_size_in_the_code_keeps_only_its_own_units():
    model = Custom(lambda x: x.view(-1, 8))
    mg.prune(model, {"second.weight": mg.at[:, :2], "last.weight": mg.at[:, :4]})
    with pytest.warns(mg.MaskWarning, match=r"second\.weight: keeps its dead units.*code fixes"):
        assert widths_after_shrinking(model) == [6, 8]


def test_ctrl_c_leaves_it_whole(monkeypatch):
    model = mg.prune(mlp(), {"2.weight": mg.at[:, :3]})
    optimizer, expected = torch.optim.Adam(model.parameters()), model(X)
    monkeypatch.setattr(resizing, "retire", lambda *_: signal.raise_signal(signal.SIGINT))
    with default_handler(), pytest.raises(KeyboardInterrupt):
        mg.shrink(model, X, optimizer)
    torch.testing.assert_close(model(X), expected)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight and len(model[0].weight) == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_and_inference_mode(dtype):
    model = mg.prune(mlp().to(dtype), {"0.weight": mg.at[:3]})
    with torch.inference_mode():
        mg.shrink(model, X.to(dtype))
    assert len(model[0].weight) == 5 and model[2].bias.dtype == dtype
    step(model, torch.optim.SGD(model.parameters()), X.to(dtype))


def test_a_packed_model_is_refused():
    with pytest.raises(mg.MaskError, match=r"0\.weight: is gated, packed.*mg\.unpack"):
        mg.shrink(mg.pack(mg.prune(mlp(), {"0.weight": mg.at[0]})), X)
