"""Gates on models of every kind, through copies, compilation and checkpointing."""

import copy
import pickle
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from tests.oracle import COPIERS, loss_of, random_masks, same_bits, train
from tests.tables import Tied, build, every_module

GATES = [mg.gates.HardConcrete, mg.gates.Bernoulli, mg.gates.TopK, mg.gates.Threshold]


class Sigmoid(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.logits = nn.Parameter(torch.randn_like(weight))

    def forward(self, weight):
        return self.logits.sigmoid()


class ReadsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return torch.stack([x @ self.weight, x @ self.weight])


def gated(make=Sigmoid):
    layer = nn.Linear(8, 8)
    mg.add_gates(layer, make)
    return layer


@every_module
@pytest.mark.parametrize("copier", COPIERS)
def test_matches_weights_multiplied_by_hand(kind, copier):
    model, x = build(kind)
    twin, keys = copy.deepcopy(model), list(model.state_dict())
    gates = mg.add_gates(model, Sigmoid, params="*")
    assert [key for key in model.state_dict() if "gate_of_" not in key] == keys
    weights = {name: p * gates[name](p) for name, p in twin.named_parameters()}
    expected = loss_of(lambda x: functional_call(twin, weights, x), x)
    loss = loss_of(model.forward, x)
    torch.testing.assert_close(loss, expected)
    scores = list(gates.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(value, scores) for value in (loss, expected)))
    copied = COPIERS[copier](model)
    torch.testing.assert_close(loss_of(copied, x), expected)
    mg.bake(copied)
    assert b"maskgrad" not in pickle.dumps(copied)
    torch.testing.assert_close(dict(copied.named_parameters()), weights)
    torch.testing.assert_close(loss_of(copied, x), expected)
    torch.testing.assert_close(loss_of(model, x), expected)
    torch.testing.assert_close(mg.remove_gates(model)(x), twin(x))
    assert list(model.state_dict()) == keys


@every_module
def test_compiles_whole_and_exports(kind):
    model, x = build(kind)
    mg.add_gates(model, Sigmoid, params="*")
    torch.compiler.reset()
    # Dynamo refuses RNNs unless told otherwise, gated or not.
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_built_in_gates_train_under_inductor():
    model, x = nn.Sequential(*map(gated, GATES)).eval(), torch.randn(3, 8)
    twin = copy.deepcopy(model)
    loss_of(torch.compile(model, fullgraph=True), x).backward()
    loss_of(twin, x).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("make", GATES)
def test_with_frozen_and_pruned_elements_in_autocast(make):
    layer = nn.Linear(8, 8)
    weight, pruned = layer.weight, random_masks(layer)["weight"]
    optimizer = torch.optim.AdamW(mg.prune(layer, pruned).parameters())
    (scores,) = mg.add_gates(layer, make, optimizer=optimizer).parameters()
    before, start = mg.freeze(layer, mg.at[0]).get_parameter("bias").clone(), scores.clone()
    row = weight[0].clone()
    with torch.autocast("cpu", cache_enabled=False):
        train(layer, torch.randn(3, 8), optimizer)
    assert same_bits(weight[0], row)
    assert not layer.weight[pruned].any()
    assert not torch.equal(scores, start)
    assert not torch.equal(layer.bias, before)
    effective = layer.eval().weight
    assert torch.equal(mg.bake(layer.train()).weight, effective)
    assert layer.weight is weight


@pytest.mark.parametrize("run", ["call", "forward", "compiled", "compiled checkpoint"])
def test_one_draw_per_call(run):
    torch.compiler.reset()
    model, x = ReadsTwice(), torch.randn(8)
    mg.add_gates(model, mg.gates.Bernoulli, params="weight")
    function = model.forward if run == "forward" else model
    if "checkpoint" in run:
        function = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
    if "compiled" in run:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    first, second = function(x), function(x)
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first, second)


def test_threads_do_not_share_a_draw():
    barrier, results = threading.Barrier(2, timeout=60), []

    class Waits(ReadsTwice):
        def forward(self, x):
            first = self.weight
            barrier.wait()
            results.append((first, self.weight))

    model = Waits()
    mg.add_gates(model, mg.gates.Bernoulli, params="weight")
    threads = [threading.Thread(target=model, args=(None,)) for _ in range(2)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert [first is second for first, second in results] == [True, True]
    assert not torch.equal(results[0][0], results[1][0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fixed", [False, True])
def test_checkpointing_is_exact_with_two_forwards(reentrant, fixed):
    layer, x = gated(mg.gates.HardConcrete), torch.randn(3, 8, requires_grad=True)

    def gradients(run):
        layer.zero_grad()
        torch.manual_seed(1)
        with mg.fixed_draw(layer) if fixed else torch.enable_grad():
            run(run(x).tanh()).square().sum().backward()
        return [p.grad for p in layer.parameters()]

    recomputed = gradients(lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, gradients(layer))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_gated_module(reentrant):
    class Inside(ReadsTwice):
        def forward(self, x):
            return checkpoint(lambda x: x @ self.weight, x, use_reentrant=reentrant)

    model, x = Inside(), torch.eye(8, requires_grad=True)
    mg.add_gates(model, mg.gates.Bernoulli, params="weight")
    drawn = model(x)
    drawn.sum().backward()
    torch.testing.assert_close(x.grad[0], drawn.sum(1))


# Dynamo looks at the `.grad` of a computed input, and hides the warning only if it is not an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_fixed_draw():
    torch.compiler.reset()
    layer, x = gated(mg.gates.Bernoulli), torch.ones(8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with mg.fixed_draw(layer):
        first, state = layer(x), torch.get_rng_state()
        with mg.fixed_draw(layer):
            first.sum().backward()
        second = layer(x)
        second.sum().backward()
        assert torch.equal(first, second)
        assert torch.equal(torch.get_rng_state(), state)
        torch.testing.assert_close(compiled(x), first)
        assert not torch.equal(copy.deepcopy(layer)(x), first)
        late = checkpoint(layer, x, use_reentrant=False)
    with mg.fixed_draw(layer):
        assert not torch.equal(layer(x), first)
    with pytest.raises(mg.MaskError, match="fixed_draw"):
        late.sum().backward()


def test_a_tied_weight_has_one_gate_and_one_penalty():
    model = Tied().eval()
    gates = mg.add_gates(model, lambda w: mg.gates.HardConcrete(w, 0.0))
    assert list(gates) == ["embed.weight"]
    assert torch.equal(model.embed.weight, model.head.weight)
    assert mg.penalty(model).item() == pytest.approx(28 * 0.831822)
    model.head.weight = model.embed.weight
    assert mg.bake(model).head.weight is model.embed.weight
    assert mg.penalty(model) == 0


def test_a_tied_gate_of_weightd_on_one_side_cannot_be_baked():
    model = Tied()
    mg.add_gates(model.head, Sigmoid)
    with pytest.raises(mg.MaskError, match="is tied"):
        mg.bake(model)


def write_in_place(layer):
    layer.weight += 1


WRITES = [
    lambda layer: nn.init.xavier_uniform_(layer.weight),
    lambda layer: nn.init.normal_(layer.weight),
    lambda layer: nn.init.zeros_(layer.weight),
    lambda layer: nn.init.eye_(layer.weight),
    lambda layer: nn.init.orthogonal_(layer.weight),
    lambda layer: nn.init.trunc_normal_(layer.weight.data),
    lambda layer: layer.reset_parameters(),
    lambda layer: layer.weight.data.T[0].zero_(),
    lambda layer: layer.weight.detach().chunk(2)[1].mul_(2),
    lambda layer: layer.weight.__setitem__(0, 1.0),
    lambda layer: setattr(layer.weight, "data", torch.ones(8, 8)),
    lambda layer: setattr(layer.weight, "requires_grad", False),
    lambda layer: layer.weight.requires_grad_(False),
    lambda layer: setattr(layer, "weight", torch.ones(8, 8)),
    lambda layer: torch.ones(8, 8, out=layer.weight.data),
    lambda layer: torch._foreach_add_([layer.weight.data], 1),
    lambda layer: nn.functional.relu(layer.weight, inplace=True),
    write_in_place,
]


def test_a_gated_weight_cannot_be_tied_to_a_plain_module():
    with torch.no_grad(), pytest.raises(mg.MaskError, match="Tie weights before"):
        nn.Linear(8, 8).weight = gated().weight


@pytest.mark.parametrize("write", WRITES)
def test_a_write_raises_and_never_vanishes(write):
    layer = gated()
    before = layer.weight.clone()
    with pytest.raises(mg.MaskError, match=r"Linear\.weight.*would be lost.*mg\.bake"):
        write(layer)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("safe", [False, True])
def test_a_peft_merge_raises(safe):
    model = nn.Sequential(gated())
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=["0"]))
    with pytest.raises(mg.MaskError, match="would be lost"):
        adapted.merge_and_unload(safe_merge=safe)


def test_a_gated_weight_reads_like_a_tensor():
    layer = gated()
    layer.weight.square().sum().backward()
    assert layer.weight.grad is dict(layer.named_parameters())["weight"].grad
    assert layer.gate_of_weight.logits.grad.any()
    assert type(layer.weight.clone().zero_()) is torch.Tensor
    assert repr(layer.weight).startswith("tensor(")
    assert not layer.weight.detach().numpy().flags.writeable
    assert torch.equal(
        pickle.loads(pickle.dumps(layer.weight)), torch.zeros(8, 8).add_(layer.weight)
    )


def test_a_gate_that_fails_does_not_expose_the_plain_weight():
    layer = gated()
    del layer.gate_of_weight.logits
    with pytest.raises(RuntimeError, match="Computing"):
        _ = layer.weight


@pytest.mark.parametrize("assign", [False, True])
def test_loads_and_casts(assign):
    layer, source, x = gated(), gated(), torch.randn(8).double()
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer.double()(x), source.double()(x))


def test_gates_join_an_optimizer_with_names_and_a_scheduler():
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.named_parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    (scores,) = mg.add_gates(layer, Sigmoid, optimizer=optimizer).parameters()
    start = scores.clone()
    train(layer, torch.ones(2), optimizer)
    scheduler.step()
    assert (scores != start).all()


def test_the_default_weights():
    model = nn.ModuleList(
        [
            nn.Embedding(2, 2),
            nn.LayerNorm(2),
            nn.Conv1d(1, 1, 1),
            nn.RNN(1, 1),
            nn.MultiheadAttention(2, 1, add_bias_kv=True),
        ]
    )
    assert list(mg.add_gates(model, Sigmoid)) == [
        *("2.weight", "3.weight_ih_l0", "3.weight_hh_l0", "4.in_proj_weight", "4.out_proj.weight")
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: mg.add_gates(m, Sigmoid(m[0].weight)), "one gate per weight"),
        (lambda m: mg.add_gates(m, lambda w: Sigmoid(m[0].weight)), r"1.weight.*shape \(3, 2\)"),
        (lambda m: mg.add_gates(m, lambda w: w), "expected a torch.nn.Module"),
        (lambda m: mg.add_gates(m, Sigmoid, "2.weight"), "matches no"),
        (lambda m: mg.add_gates(m, Sigmoid, None, torch.optim.LBFGS(m.parameters())), "LBFGS"),
        (lambda m: mg.add_gates(nn.Sequential(m, gated()), Sigmoid), "has a gate already"),
        (lambda m: mg.add_gates(nn.LayerNorm(2), Sigmoid), "params="),
    ],
)
def test_refusals_change_nothing(call, message):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    with pytest.raises(mg.MaskError, match=message):
        call(model)
    assert b"maskgrad" not in pickle.dumps(model)
