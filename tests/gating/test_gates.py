"""The built-in gates, against their formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import maskgrad as mg
from maskgrad.core.selection import highest
from maskgrad.gating.gates import Bernoulli, HardConcrete, Threshold, TopK

WEIGHT = torch.linspace(-1, 1, 24, dtype=torch.float64).view(2, 3, 4)
every_gate = pytest.mark.parametrize("make", [HardConcrete, Bernoulli, TopK, Threshold])


@pytest.mark.parametrize(
    ("logit", "chance", "value"), [(0, 0.831822, 0.5), (math.log(4), 0.951887, 0.86)]
)
@pytest.mark.parametrize("per", [None, 1])
def test_hard_concrete_check_values(logit, chance, value, per):
    gate = HardConcrete(WEIGHT, init=logit, per=per).eval()
    assert gate.penalty().item() == pytest.approx(24 * chance, rel=1e-6)
    assert gate(WEIGHT).unique().item() == pytest.approx(value)


def test_hard_concrete_draws():
    weight = torch.ones(100_000, dtype=torch.float64)
    gate = HardConcrete(weight, init=0.0)
    torch.manual_seed(1)
    mask = gate(weight)
    torch.manual_seed(1)
    uniform = torch.rand_like(weight).clamp(1e-6, 1 - 1e-6)
    stretched = torch.sigmoid((uniform.log() - (1 - uniform).log()) * 1.5) * 1.2 - 0.1
    torch.testing.assert_close(mask, stretched.clamp(0, 1))
    assert (mask > 0).double().mean().item() == pytest.approx(0.831822, abs=0.005)


@pytest.mark.parametrize("training", [True, False])
def test_hard_concrete_agrees_with_finite_differences(training):
    gate = HardConcrete(WEIGHT).train(training)
    gate.logits.data.normal_()

    def outputs(_):
        torch.manual_seed(1)
        return gate(WEIGHT), gate.penalty()

    assert torch.autograd.gradcheck(outputs, gate.logits)
    assert torch.autograd.gradgradcheck(outputs, gate.logits)


def test_bernoulli_frequency_and_mode():
    weight = torch.ones(100_000)
    gate = Bernoulli(weight, init=-1.0)
    assert gate(weight).mean().item() == pytest.approx(0.268941, abs=0.005)
    assert gate.penalty().item() == pytest.approx(26894.1, rel=1e-4)
    assert not gate.eval()(weight).any()


@pytest.mark.parametrize(
    ("make", "is_open", "slope"),
    [
        (lambda w: Bernoulli(w).eval(), lambda s: s >= 0, lambda s: s.sigmoid() * (-s).sigmoid()),
        (TopK, lambda s: s.abs() > s.abs().median(), torch.sign),
        (lambda w: TopK(w, signed=True), lambda s: s > s.median(), torch.ones_like),
        (Threshold, lambda s: s > 0.005, torch.ones_like),
    ],
)
def test_only_the_binarising_step_is_straight_through(make, is_open, slope):
    layer, x = torch.nn.Linear(4, 6).double(), torch.randn(4).double()
    weight = layer.weight
    (scores,) = mg.add_gates(layer, make(weight)).parameters()
    layer.gate_of_weight.eval()
    scores.data.normal_()
    assert torch.equal(layer.weight, weight * is_open(scores))
    layer(x).sum().backward()
    torch.testing.assert_close(scores.grad, x * weight * slope(scores))
    torch.testing.assert_close(weight.grad, x * is_open(scores))


def test_starting_scores():
    assert (Threshold(WEIGHT).scores == 0.01).all()
    assert not TopK(WEIGHT, signed=True).scores.any()
    assert 0.09 < TopK(torch.ones(50, 100)).scores.abs().max() <= 0.1


@given(st.lists(st.sampled_from([-math.inf, -1.0, 0.0, 0.5, 2.0]), max_size=12), st.data())
def test_ranking_is_exact_and_prefers_the_lower_index(scores, data):
    count = data.draw(st.integers(0, len(scores)))
    best = sorted(sorted(range(len(scores)), key=lambda index: -scores[index])[:count])
    scores, count = torch.tensor(scores), torch.tensor(count)
    sorting = torch.func.vmap(lambda row: highest(row, count))(scores[None])[0]
    for mask in (highest(scores.bfloat16(), count), sorting):
        assert mask.nonzero().flatten().tolist() == best


def test_density_is_saved_survives_casts_and_does_not_recompile():
    gate, other = TopK(WEIGHT, 1.0), TopK(WEIGHT)
    compiled = torch.compile(gate, fullgraph=True, backend="aot_eager")
    assert compiled(WEIGHT).all()
    with torch.compiler.set_stance("fail_on_recompile"):
        for gate.density in (0.0, 0.7, 0.25):
            assert compiled(WEIGHT).sum() == round(gate.density * 24)
    other.bfloat16().load_state_dict(gate.state_dict())
    assert (other.density, other(WEIGHT).sum()) == (0.25, 6)


@every_gate
@pytest.mark.parametrize(("per", "shape"), [(None, (2, 3, 4)), (0, (2, 1, 1)), (-1, (1, 1, 4))])
def test_shapes_precision_and_evaluation(make, per, shape):
    gate = make(WEIGHT.bfloat16(), per=per).eval()
    assert [(p.shape, p.dtype) for p in gate.parameters()] == [(shape, torch.float32)]
    assert torch.equal(gate(WEIGHT), gate(WEIGHT))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TopK(WEIGHT, 50), "density"),
        (lambda: TopK(WEIGHT, math.nan), "density"),
        (lambda: TopK(0.5), "lambda weight"),
        (lambda: Bernoulli(WEIGHT, per=3), "per"),
        (lambda: HardConcrete(WEIGHT, math.inf), "init"),
        (lambda: Threshold(WEIGHT, "high"), "threshold"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(mg.MaskError, match=message):
        make()


def test_hard_concrete_draws_logistic_noise_without_the_logit_operator():
    """MPS does not implement it."""

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "logit" not in function.name()
            return function(*args, **(kwargs or {}))

    gate = mg.gates.HardConcrete(weight := torch.ones(1000), init=0.5)
    with torch.random.fork_rng([]):
        noise = torch.rand(1000).logit(1e-6)
    with Refusing():
        mask = gate(weight)
    torch.testing.assert_close(mask, (((noise + 0.5) * 1.5).sigmoid() * 1.2 - 0.1).clamp(0, 1))
