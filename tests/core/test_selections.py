"""Each way to say which elements, against plain indexing."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies
from torch import nn

import maskgrad as mg
from maskgrad.core.selection.elements import selected_among, selected_mask, selected_positions
from tests.tables import Tied


def frozen_by(selection, shape=(2, 3)):
    return ~mg.trainable(mg.freeze(torch.ones(shape, requires_grad=True), where=selection))


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3)), nn.LayerNorm(3))


@pytest.mark.parametrize(
    "selection",
    [
        torch.tensor([True, False, True]),
        torch.tensor([[1, 0, 1]]),
        torch.tensor([1.0, 0.0, 1.0], requires_grad=True),
        torch.tensor([[1, 0, 1], [1, 0, 1]]).to_sparse(),
        np.array([1, 0, 1], dtype=np.uint8)[::-1],
        np.broadcast_to([True, False, True], (2, 3)),
        [[1, 0, 1], [1.0, 0, True]],
        mg.at[:, ::2],
        mg.at[..., [0, -1]],
        mg.at[np.array([[0], [1]], dtype=np.int16), torch.tensor([0, 2])],
        mg.at[:, torch.tensor([True, False, True])],
        mg.at[:, range(0, 3, 2)],
        lambda w: w.cumsum(1) != 2,
        lambda w: mg.at[:, (0, 2)],
    ],
)
def test_forms(selection):
    assert frozen_by(selection).tolist() == [[True, False, True]] * 2


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ([0, 2], "holds 2.*mg.at"),
        (torch.tensor([0.5, 1, 0]), "holds 0.5"),
        (torch.tensor([torch.nan, 1, 0]), "holds nan"),
        ([0, 1], r"shape \(2,\).*\(2, 3\)"),
        (torch.ones(3, 2), "transpose"),
        (torch.ones(1, 2, 3), "broadcasts"),
        ([[1, 0], [1]], "rectangular"),
        (["a", "b", "c"], "rectangular"),
        ((0, 1), "mg.at"),
        (1, "mg.at"),
        (slice(1), "mg.at"),
        ("weight", "expected a mask"),
        (mg.at[2], r"mg.at\[2\] does not index.*\(2, 3\)"),
        (mg.at[0, 0, 0], "does not index"),
        (mg.at[[0.5]], "does not index"),
        (mg.at["a"], "does not index"),
        (lambda w: None, "got None"),
        ({"weight": True}, "needs a module"),
    ],
)
def test_bad_selections(selection, message):
    with pytest.raises(mg.MaskError, match=message):
        frozen_by(selection)


@given(st.data())
def test_indices_agree_with_plain_indexing(data):
    shape = data.draw(array_strategies.array_shapes(min_dims=1, max_dims=4, max_side=4))
    key = []
    for size in shape[: data.draw(st.integers(0, len(shape)))]:
        index = st.integers(-size, size - 1)
        forward_slices = st.slices(size).filter(lambda part: (part.step or 1) > 0)
        pairs = st.lists(index, min_size=2, max_size=2)
        key += [None] * data.draw(st.booleans()) + [data.draw(index | forward_slices | pairs)]
    key = tuple(key)
    expected = torch.zeros(shape, dtype=torch.bool)
    expected[key] = True
    everywhere = torch.arange(math.prod(shape))
    for form in (mg.at[key], mg.at[expected], mg.at[..., expected], expected):
        assert torch.equal(selected_mask(form, shape, "w"), expected)
        assert torch.equal(selected_among(form, everywhere, shape, "w"), expected.flatten())
        assert torch.equal(selected_positions(form, shape, "w"), everywhere[expected.flatten()])


def test_huge_shapes_are_never_materialised():
    shape, positions = (10**6, 10**6), torch.tensor([5, 10**6 + 1, 10**12 - 1])
    assert selected_among(mg.at[1:], positions, shape, "w").tolist() == [False, True, True]
    odd_columns = torch.arange(10**6) % 2 == 1
    assert selected_among(odd_columns, positions, shape, "w").all()
    assert selected_positions(mg.at[[-1, 0], [-1, 5]], shape, "w").tolist() == [5, 10**12 - 1]


def test_the_users_mask_is_copied():
    mask = torch.tensor([True, False])
    weight = mg.freeze(torch.ones(2, requires_grad=True), where=mask)
    mask.fill_(False)
    assert mg.trainable(weight).tolist() == [False, True]


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ({"0.weight": True}, ["0.weight"]),
        ({"*.bias": True}, ["0.bias", "1.0.bias", "2.bias"]),
        ({"[02].w*": True}, ["0.weight", "2.weight"]),
        ({"*.bias": True, "2.bias": False}, ["0.bias", "1.0.bias"]),
        ({"1.*": True, "1.?.bias": np.True_}, ["1.0.weight", "1.0.bias"]),
        ({"module._orig_mod.0.bias": True}, ["0.bias"]),
        ({"module.1.*": True}, ["1.0.weight", "1.0.bias"]),
        ({}, []),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_names(where, names, wrap):
    model = mlp()
    mg.freeze(wrap(model), where=where)
    assert list(mg.masks(model)) == names


def test_a_real_child_called_module_still_narrows_a_pattern():
    model = nn.ModuleDict({"a": nn.ModuleDict({"module": nn.Linear(1, 1), "b": nn.Linear(1, 1)})})
    assert list(mg.masks(mg.freeze(model, {"a.module.*": True}))) == [
        "a.module.weight",
        "a.module.bias",
    ]


def test_own_weight():
    for where in ({"*.weight": True}, True):
        assert list(mg.masks(mg.freeze(nn.Linear(2, 2), where))) == ["weight"]
    wrapped = mg.freeze(nn.DataParallel(nn.Linear(2, 2)), True)
    assert list(mg.masks(wrapped)) == ["module.weight"]


def test_a_function_is_called_once_with_the_parameter():
    model, calls = Tied(), []
    mg.freeze(model, {"*.weight": lambda w: calls.append(w) or True})
    assert len(calls) == 1
    assert calls[0] is model.embed.weight


@pytest.mark.parametrize(
    ("make", "where", "message"),
    [
        (mlp, {"0.wieght": True}, "matches no parameter. Near names: 0.weight"),
        (mlp, {"1": True}, "1.0.weight, 1.0.bias"),
        (mlp, {"*.kernel": True}, "matches no parameter"),
        (mlp, {0: True}, "expected a name"),
        (mlp, {"0.*": True, "*.bias": mg.at[0]}, r"0.bias: '0.\*' and '\*.bias'.*disagree"),
        (Tied, {"embed.weight": True, "head.weight": mg.at[0]}, "disagree"),
        (mlp, True, "bare selection.*'0.weight'"),
        (lambda: nn.LazyLinear(2), True, "no shape yet"),
        (lambda: torch.ones(2, requires_grad=True) * 2, True, "expected a leaf"),
        (lambda: torch.ones(2, dtype=torch.int64), True, "floating or complex"),
        (lambda: torch.ones(2).to_sparse(), True, "dense"),
        (lambda: torch.ones(1).expand(2), True, "share memory"),
        (lambda: [torch.ones(1)], True, "expected a leaf tensor or a module"),
    ],
)
def test_bad_names_and_targets(make, where, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.freeze(make(), where)


def test_a_bare_selection_is_refused_when_children_have_parameters():
    layer = nn.Linear(2, 2)
    layer.adapter = nn.Linear(2, 2)
    with pytest.raises(mg.MaskError, match="children have parameters"):
        mg.freeze(layer, True)


@pytest.mark.parametrize("where", [True, {"weight": True}, {"*.weight": True}])
def test_a_parametrized_weight_lists_its_originals(where):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with pytest.raises(mg.MaskError, match=r"original0, parametrizations\.weight\.original1"):
        mg.freeze(layer, where)
    assert len(mg.masks(mg.freeze(layer, {"*": True}))) == 3


def test_a_real_top_level_child_called_module():
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "head": nn.Linear(1, 1)})
    assert list(mg.masks(mg.freeze(model, {"module.*": True}))) == ["module.weight", "module.bias"]


def three_layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def scheduled(kind, **options):
    def call(model, **chosen):
        optimizer = torch.optim.SGD(model.parameters())
        return kind(model, optimizer, 0.5, 200, **options, **chosen).state_dict()["pruned"]

    return call


@pytest.mark.parametrize(
    "call",
    [
        mg.scores.magnitude,
        mg.scores.random,
        lambda model, **chosen: mg.scores.synflow(model, torch.ones(4), **chosen),
        lambda model, **chosen: mg.scores.snip(
            model, lambda x: model(x).sum(), torch.eye(4), **chosen
        ),
        lambda model, **chosen: mg.scores.wanda(model, model, torch.eye(4), **chosen),
        lambda model, **chosen: mg.mask_grad(model, lambda: model(torch.ones(4)).sum(), **chosen),
        lambda model, **chosen: mg.add_gates(model, mg.gates.TopK, **chosen),
        *map(scheduled, (mg.schedules.Gradual, mg.schedules.SET, mg.schedules.RigL)),
    ],
)
def test_exclude_takes_from_the_params(call):
    assert list(call(three_layers(), exclude="1.*")) == ["0.weight", "2.weight"]
    assert list(call(three_layers(), params="[01].weight", exclude=iter(["0.weight"]))) == [
        "1.weight"
    ]
    for exclude, message in (("3.*", "matches no parameter"), ("*", "leaves no parameter")):
        with pytest.raises(mg.MaskError, match=message):
            call(three_layers(), exclude=exclude)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_the_default_params_leave_out_a_computed_weight_and_say_so(norm):
    model = three_layers()
    norm(model[1])
    with pytest.warns(mg.MaskWarning, match=r"1\.weight: left out"):
        assert list(mg.scores.magnitude(model)) == ["0.weight", "2.weight"]
    assert list(mg.scores.magnitude(model, exclude="1.weight")) == ["0.weight", "2.weight"]
