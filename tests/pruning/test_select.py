import copy
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as stock

import maskgrad as mg
from maskgrad.pruning import thresholds

# Few distinct values, so that ties are the rule.
VALUES = st.sampled_from([-math.inf, -1.5, -0.0, 0.0, 0.25, 1.0, 3.0, math.inf])
FRACTIONS = st.floats(0, 1)


@st.composite
def scores_and_candidates(draw, width=None):
    scores, among = {}, {}
    for name in "abc"[: draw(st.integers(1, 3))]:
        shape = (draw(st.integers(0, 4)), width or draw(st.integers(0, 6)))
        size = {"min_size": math.prod(shape), "max_size": math.prod(shape)}
        dtype = draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
        scores[name] = torch.tensor(draw(st.lists(VALUES, **size)), dtype=dtype).view(shape)
        if draw(st.booleans()):
            among[name] = torch.tensor(draw(st.lists(st.booleans(), **size))).bool().view(shape)
    return scores, among


def by_sorting(scores, among, group_of, count_of):
    """Put the candidates in groups, and keep the first of each in a stable sort."""
    groups = {}
    for name, tensor in scores.items():
        for index in itertools.product(*map(range, tensor.shape)):
            if name not in among or among[name][index]:
                groups.setdefault(group_of(name, index), []).append((name, index))
    masks = {name: torch.zeros_like(tensor, dtype=torch.bool) for name, tensor in scores.items()}
    for members in groups.values():
        members.sort(key=lambda member: -scores[member[0]][member[1]].item())
        for name, index in members[: count_of(len(members))]:
            masks[name][index] = True
    return masks


def assert_same(masks, expected):
    torch.testing.assert_close(masks, expected)


GROUPS = {
    "global": lambda name, index: None,
    "layer": lambda name, index: name,
    "row": lambda name, index: (name, index[0]),
}


@pytest.mark.parametrize("scope", GROUPS)
@given(scores_and_candidates(), FRACTIONS)
def test_scopes_match_a_stable_sort(scope, drawn, density):
    scores, among = drawn
    expected = by_sorting(scores, among, GROUPS[scope], lambda size: round(density * size))
    masks = mg.select(scores, density=density, scope=scope, among=among, min_density=0)
    assert_same(masks, expected)


@given(scores_and_candidates(width=6), st.sampled_from([(0, 2), (1, 2), (2, 3), (3, 3), (2, 6)]))
def test_patterns_match_a_stable_sort(drawn, pattern):
    (scores, among), (count, size) = drawn, pattern
    expected = by_sorting(scores, among, lambda n, at: (n, at[0], at[1] // size), lambda _: count)
    assert_same(mg.select(scores, pattern=pattern, among=among), expected)


@given(scores_and_candidates(), FRACTIONS, st.integers(0, 2))
def test_the_search_for_many_scores_is_exact_however_badly_it_samples(drawn, density, margin):
    scores, among = drawn
    expected = by_sorting(scores, among, GROUPS["global"], lambda size: round(density * size))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_CHUNK": 3, "_SAMPLES": 4, "_MARGIN": margin}.items():
            patch.setattr(thresholds, name, value)
        assert_same(mg.select(scores, density=density, among=among, min_density=0), expected)


@pytest.mark.parametrize("distinct", [1, 7, 10**7])
def test_a_million_scores(distinct):
    flat = torch.randint(distinct, (1_100_000,)).float()
    expected = torch.zeros(len(flat), dtype=torch.bool)
    expected[flat.sort(descending=True, stable=True).indices[:330_000]] = True
    masks = mg.select(
        dict(zip("abc", flat.split([1_050_000, 7, 49_993]), strict=True)), 0.7, min_density=0
    )
    assert torch.cat(list(masks.values())).equal(expected)


@pytest.mark.parametrize("scope", ["global", "layer"])
@pytest.mark.parametrize("sparsity", [0.0, 0.31, 0.9, 1.0])
def test_magnitude_masks_equal_torchs_over_two_rounds(scope, sparsity):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(16, 12), nn.Linear(12, 4))
    twin = copy.deepcopy(model)
    for amount in (0.25, sparsity):
        alive = {name: ~masks.pruned for name, masks in mg.masks(model).items()}
        kept = mg.select(
            mg.scores.magnitude(model), amount, scope=scope, among=alive, min_density=0
        )
        mg.prune(model, keep=kept)
        if scope == "global":
            stock.global_unstructured(
                [(m, "weight") for m in twin], stock.L1Unstructured, amount=amount
            )
        else:
            for layer in twin:
                stock.l1_unstructured(layer, "weight", amount)
        assert_same(list(kept.values()), [layer.weight_mask.bool() for layer in twin])


def test_a_pruned_element_ranks_below_a_live_zero():
    layer = mg.prune(nn.Linear(3, 1), where=mg.at[0, 0])
    nn.init.zeros_(layer.weight)
    assert mg.select(mg.scores.magnitude(layer), density=0.6)["weight"].tolist() == [[0, 1, 1]]


def test_sparsity_and_density_round_alike():
    assert mg.select(torch.rand(15), 0.9).sum() == mg.select(torch.rand(15), density=0.1).sum() == 2


@pytest.mark.parametrize(
    ("shapes", "densities"),
    [
        ([(300, 784), (100, 300), (10, 100)], [0.079568, 0.230189, 1]),
        ([(20, 1, 5, 5), (50, 20, 5, 5), (500, 800), (10, 500)], [1, 0.087072, 0.088433, 1]),
    ],
)
def test_erk_densities(shapes, densities):
    masks = mg.select({str(shape): torch.rand(shape) for shape in shapes}, 0.9, scope="erk")
    for mask, density in zip(masks.values(), densities, strict=True):
        assert abs(mask.sum() - density * mask.numel()) <= 0.5 + 1e-6 * mask.numel()


@given(scores_and_candidates(), FRACTIONS)
def test_erk_meets_its_budget_exactly(drawn, density):
    scores, among = drawn
    masks = mg.select(scores, density=density, scope="erk", among=among, min_density=0)
    size = sum(int(among[n].sum()) if n in among else s.numel() for n, s in scores.items())
    assert sum(int(mask.sum()) for mask in masks.values()) == round(density * size)
    assert not any((masks[name] & ~eligible).any() for name, eligible in among.items())


def test_blocks_are_ranked_by_their_mean():
    scores = torch.rand(8, 6, 3)
    means = nn.functional.avg_pool2d(scores.mean(2)[None], (4, 2))[0]
    expected = (means > means.median()).repeat_interleave(4, 0).repeat_interleave(2, 1)
    assert mg.select(scores, 0.5, block=(4, 2)).equal(expected[..., None].expand(8, 6, 3))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_slices_equal_torchs_structured_pruning(axis):
    layer = nn.Conv1d(8, 12, 4)
    kept = mg.select(mg.scores.magnitude(layer), 0.25, per=axis)["weight"]
    assert kept.equal(stock.ln_structured(layer, "weight", 0.25, 1, axis).weight_mask.bool())


def test_wide_layers_have_no_advantage_among_slices():
    masks = mg.select(
        {"wide": torch.ones(1, 100), "narrow": torch.full((1, 2), 2.0)}, 0.5, per=0, min_density=0
    )
    assert masks["narrow"].all() and not masks["wide"].any()


def test_pruned_elements_count_as_zero_in_a_block():
    scores = torch.tensor([[-math.inf, -math.inf], [-1.0, -1.0], [1.0, 1.0], [-math.inf, 9.0]])
    assert mg.select(scores, 0.75, per=0).all(1).tolist() == [0, 0, 0, 1]
    assert mg.select(scores, 0.25, per=0).all(1).tolist() == [0, 1, 1, 1]


def test_blocks_among_candidates():
    scores = torch.tensor([[9.0, 9.0], [9.0, 1.0], [2.0, 2.0]])
    among = [[0, 0], [0, 1], [0, 1]]
    assert mg.select(scores, 0.5, per=0, among=among).tolist() == [[0, 0], [0, 0], [0, 1]]


def test_among_takes_patterns_indices_and_functions():
    scores = {"a.weight": torch.arange(4.0), "b.weight": torch.arange(4.0)}
    masks = mg.select(scores, density=1, among={"*.weight": mg.at[:1], "b.weight": lambda s: s > 1})
    assert [mask.tolist() for mask in masks.values()] == [[1, 0, 0, 0], [0, 0, 1, 1]]


def test_a_bare_among_applies_to_every_tensor():
    masks = mg.select({"a": torch.arange(2.0), "b": torch.ones(1)}, 0, among=lambda s: s > 0)
    assert [mask.tolist() for mask in masks.values()] == [[0, 1], [1]]


def test_a_pattern_groups_a_convolutions_channels():
    kept = mg.select(torch.rand(3, 8, 2, 2), pattern=(2, 4))
    assert (kept.view(3, 2, 4, 2, 2).sum(2) == 2).all()


@pytest.mark.parametrize("options", [{"sparsity": 0.5, "scope": "row"}, {"pattern": (1, 4)}])
def test_transposed_weights_are_selected_by_their_inputs(options):
    scores = mg.scores.magnitude(nn.ConvTranspose1d(8, 4, 1))["weight"]
    expected = mg.select(scores.transpose(0, 1), **options).transpose(0, 1)
    assert mg.select(scores, **options).equal(expected)
    assert mg.select(scores * 2, **options, output_axis=1).equal(expected)


def test_integer_scores_and_no_scores():
    assert mg.select(torch.tensor([2**30, 2**30 + 1]), 0.5).tolist() == [False, True]
    assert mg.select({}, 0.5) == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no amount"),
        ({"sparsity": 0.5, "density": 0.5}, "sparsity= and density="),
        ({"sparsity": 90}, "sparsity: got 90"),
        ({"density": math.nan}, "density: got nan"),
        ({"sparsity": 0.5, "scope": "local"}, "scope: got 'local'"),
        ({"pattern": (4, 2)}, "got 2"),
        ({"pattern": "2:4"}, "pattern: got '2:4'"),
        ({"pattern": (2, 4)}, "fc.weight: has 6 inputs"),
        ({"pattern": (1, 2), "scope": "layer"}, "has its own"),
        ({"sparsity": 0.5, "block": (3, 3)}, "do not tile"),
        ({"sparsity": 0.5, "block": (0, 3)}, "block: got 0"),
        ({"sparsity": 0.5, "block": 2}, "block: got 2"),
        ({"sparsity": 0.5, "per": 2}, "per=2"),
        ({"sparsity": 0.5, "per": 0, "block": (1, 1)}, "both block= and per="),
        ({"sparsity": 0.5, "per": 0, "scope": "row"}, "whole slices"),
        ({"sparsity": 0.5, "output_axis": 2}, "output_axis: got 2"),
        ({"sparsity": 0.5, "among": {"fc.wieght": True}}, "Near names: fc.weight"),
        ({"sparsity": 0.5, "among": {"fc.weight": torch.ones(6, 4)}}, "transpose"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.select({"fc.weight": torch.rand(4, 6)}, **options)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"w": torch.tensor([[1.0, math.nan]])}, "w: 1 of its scores are NaN"),
        ({"w": [1.0]}, "expected a dense tensor"),
        ({"w": torch.ones(2, dtype=torch.complex64)}, "real scores"),
        ({"w": torch.ones(2)}, "input and an output axis"),
        (nn.Linear(1, 1), "expected a dict"),
    ],
)
def test_bad_scores(scores, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.select(scores, 0.5, scope="row")


@pytest.mark.parametrize("options", [{}, {"per": 0}, {"block": (2, 2)}])
def test_no_tensor_is_emptied_unless_asked(options):
    scores = {"a": torch.rand(4, 4) + 1, "b": torch.rand(4, 4), "empty": torch.rand(0, 4)}
    masks = mg.select(scores, 0.5, **options)
    best = mg.select(scores["b"], density=1 / (4 if options else 16), **options)
    assert masks["b"].equal(best) and masks["a"].sum() + best.sum() == 16
    with pytest.raises(mg.MaskError, match="too few to leave one in each of 2 tensors"):
        mg.select(scores, density=0.01, **options)
    assert mg.select(scores, density=0.01, scope="layer", **options)["b"].equal(best)
    assert not mg.select(scores, 0.5, min_density=0, **options)["b"].any()
    assert mg.select(scores, 0.5, min_density=0.25, **options)["b"].sum() == 4
    assert not mg.select(scores, density=0, **options)["a"].any()
    assert not mg.select(scores, 0.5, among={"b": scores["b"] < 0}, **options)["b"].any()


@given(scores_and_candidates(), FRACTIONS, FRACTIONS)
def test_min_density_reserves_the_best_of_each_tensor(drawn, density, part):
    (scores, among), floor = drawn, density * part
    reserved = by_sorting(scores, among, GROUPS["layer"], lambda n: math.ceil(round(floor * n, 9)))
    others = {name: ~mask & among.get(name, True) for name, mask in reserved.items()}
    taken = sum(int(mask.sum()) for mask in reserved.values())
    rest = by_sorting(
        scores, others, GROUPS["global"], lambda n: max(round(density * (n + taken)) - taken, 0)
    )
    expected = {name: reserved[name] | rest[name] for name in scores}
    assert_same(mg.select(scores, density=density, among=among, min_density=floor), expected)


def test_min_density_in_the_other_scopes():
    scores = {"wide": torch.rand(100, 100), "narrow": torch.rand(10, 10)}
    masks = mg.select(scores, density=0.1, scope="erk", min_density=0.095)
    assert [int(mask.sum()) for mask in masks.values()] == [950, 60]
    assert mg.select(torch.rand(3, 4), density=0.1, scope="row", min_density=0.01).sum() == 3
    assert mg.select(torch.rand(4), density=0.1, scope="layer", min_density=0.01).sum() == 1
    with pytest.raises(mg.MaskError, match=r"min_density: got 0\.2, expected at most"):
        mg.select(scores, density=0.1, min_density=0.2)
