"""Faults in who holds a tensor and who steps it; each is gone once its fix is followed."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from tests.diagnostics.models import BODY, HEAD, Net, X, audit, found, mse, only

MASK = torch.tensor([1.0, 0.0, 1.0, 1.0, 0.0])


@pytest.mark.parametrize("already_freed", [False, True])
def test_an_attribute_computed_once(already_freed):
    model = Net(lambda h: h * model.embed)
    model.embed = torch.ones(5, requires_grad=True)
    model.embed = model.embed * MASK
    if already_freed:
        mse(model(X)).backward()
    assert "mg.prune" in only(audit(model), "stale-graph", "embed").fix
    if not already_freed:
        mse(model(X)).backward()  # The audit has not used up the one pass that works.
    model.embed = mg.prune(nn.Parameter(torch.ones(5)), keep=MASK)
    assert audit(model).ok


def test_other_faults_are_found_beside_a_freed_graph():
    model = Net(lambda h: h * model.embed)
    model.raw, model.spare = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(1))
    model.embed = model.raw.exp()
    mse(model(X)).backward()
    report = audit(model)
    assert found(report) == [("stale-graph", "embed"), ("no-grad", "spare")]
    assert "computed from raw" in report.findings[0].message


def test_a_state_carried_to_the_next_step_with_its_graph():
    def recur(h, keep):
        h = (h + model.state).tanh()
        model.state = keep(h)
        return h

    model = Net(lambda h: recur(h, lambda h: h))
    model.state = start = torch.zeros(6, 5)
    assert ".detach()" in only(audit(model), "stale-graph", "state").fix
    assert model.state is start
    model.between = lambda h: recur(h, torch.detach)
    assert audit(model).ok


def test_a_forward_pass_made_before_the_closure():
    model = Net()
    pred = model(X)
    loss = mse(pred)
    for closure in (lambda: mse(pred), lambda: loss):
        assert "inside the closure" in only(mg.audit(model, closure), "stale-graph", "closure").fix
    loss.backward()


def test_views_caches_and_recomputed_weights_are_not_stale():
    def between(h):
        model.last = h
        return h * model.first_column

    model = Net(between)
    model.first_column = model.body.weight[:, 0]
    nn.utils.spectral_norm(model.head)
    mse(model(X)).backward()
    assert audit(model).ok


@pytest.mark.parametrize(
    ("loose", "use", "name", "mend"),
    [
        (torch.ones(5, requires_grad=True), lambda e, h: h * e, "extra", nn.Parameter),
        ([nn.Parameter(torch.ones(5))], lambda e, h: h * e[0], "extra[0]", nn.ParameterList),
        ({"a": nn.Linear(5, 5)}, lambda e, h: e["a"](h), "extra['a']", nn.ModuleDict),
    ],
)
def test_unregistered(loose, use, name, mend):
    model = Net(lambda h: use(model.extra, h))
    model.extra = loose
    assert f"nn.{mend.__name__}" in only(audit(model), "unregistered", name).fix
    model.extra = mend(loose)
    assert audit(model).ok


def test_a_hidden_teacher_and_a_list_of_registered_modules_are_in_order():
    model = Net()
    model.teacher, model.stages = [Net()], [model.body, model.head.weight]
    assert mg.audit(model, lambda: mse(model(X), model.teacher[0](X).detach())).ok


def test_a_parameter_that_nothing_steps():
    model = Net()
    optimizer = torch.optim.SGD(model.body.parameters())
    only(audit(model, optimizer), "not-in-optimizer", *HEAD)
    assert audit(model, [optimizer, torch.optim.Adam(model.head.parameters())]).ok
    assert audit(mg.freeze(model, {"head.*": True}), optimizer).ok
    optimizer.add_param_group({"params": model.head.parameters()})
    assert audit(mg.unfreeze(model), optimizer).ok


def test_a_parameter_that_each_forward_pass_replaces():
    def between(h):
        model.scale = nn.Parameter(model.scale * MASK)
        return h * model.scale

    model = Net(between)
    model.scale = scale = nn.Parameter(torch.ones(5))
    optimizer = torch.optim.SGD(model.parameters())
    assert "local variable" in only(audit(model, optimizer), "not-in-optimizer", "scale").fix
    assert model.scale is scale
    model.between = lambda h: h * model.scale * MASK
    assert audit(model, optimizer).ok


def test_a_gate_that_nothing_steps():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    mg.add_gates(model, mg.gates.Threshold, "body.weight")
    finding = only(audit(model, optimizer), "not-in-optimizer", "body.gate_of_weight.scores")
    assert "optimizer= to mg.add_gates" in finding.fix
    mg.add_gates(mg.remove_gates(model), mg.gates.Threshold, "body.weight", optimizer)
    assert audit(model, optimizer).ok
    only(
        audit(mg.remove_gates(model), optimizer), "stale-optimizer", "param_groups[1]['params'][0]"
    )


@pytest.mark.parametrize("named", [False, True])
def test_an_optimizer_that_holds_replaced_parameters(named):
    model = Net()
    optimizer = torch.optim.SGD(model.named_parameters() if named else model.parameters())
    mse(model(X)).backward()
    model.body.load_state_dict(copy.deepcopy(model.body.state_dict()), assign=True)
    codes = ("stale-optimizer", "not-in-optimizer")
    assert found(audit(model, optimizer)) == [(code, name) for code in codes for name in BODY]
    assert audit(model, torch.optim.SGD(model.parameters())).ok


def test_an_optimizer_made_before_packing():
    model = mg.freeze(Net(), {"head.weight": mg.at[0]})
    optimizer = torch.optim.SGD(model.parameters())
    stale, missing = audit(mg.pack(model), optimizer).findings
    assert stale.code == "stale-optimizer" and "mg.pack" in stale.fix
    assert (missing.code, missing.name) == ("not-in-optimizer", "head.weight_values")
    assert audit(model, torch.optim.SGD(model.parameters())).ok


def test_a_parameter_of_the_loss_may_be_in_the_optimizer():
    model, temperature = Net(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature])
    assert mg.audit(model, lambda: mse(model(X) / temperature), optimizer).ok


def by_hook(model):
    model.head.weight.register_hook(lambda gradient: gradient * MASK)
    return lambda: mse(model(X))


def by_accumulation_hook(model):
    def mask(weight):
        weight.grad *= MASK

    model.head.weight.register_post_accumulate_grad_hook(mask)
    return lambda: mse(model(X))


def after_backward(model):
    def closure():
        model.zero_grad()
        mse(model(X)).backward()
        model.head.weight.grad[:, MASK == 0] = 0

    return closure


def in_forward(mix):
    def masked_by(model):
        head = model.head
        return lambda: mse(model.body(X).tanh() @ mix(head.weight).T + head.bias)

    return masked_by


def warming_up(start):
    def make(parameters):
        optimizer = torch.optim.AdamW(parameters)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: start + step / 100)
        return optimizer

    return make


class MaskGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * MASK


WAYS = [
    by_hook,
    by_accumulation_hook,
    after_backward,
    in_forward(lambda w: w * MASK + (w * (1 - MASK)).detach()),
    in_forward(lambda w: mg.stop_grad(w, where=MASK == 0)),
    in_forward(lambda w: torch.stack([c if MASK[i] else c.detach() for i, c in enumerate(w.T)], 1)),
    in_forward(MaskGradient.apply),
]


@pytest.mark.parametrize("masked_by", WAYS)
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, warming_up(0), warming_up(1e-4)])
def test_drift_under_weight_decay(masked_by, make_optimizer):
    model = Net()
    closure, optimizer = masked_by(model), make_optimizer(model.parameters())
    finding = only(mg.audit(model, closure, optimizer), "drift", "head.weight")
    assert "6 of its elements" in finding.message
    assert "mg.freeze(model, where={'head.weight': mask})" in finding.fix
    mg.freeze(model, where={"head.weight": MASK == 0})
    assert mg.audit(model, closure, optimizer).ok


@pytest.mark.parametrize("history", [0, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 1e-4}),
        ("Adagrad", {}),
        ("RMSprop", {}),
        ("Rprop", {}),
        ("ASGD", {}),
        ("Muon", {"weight_decay": 0}),
        ("LBFGS", {"lr": 0.01, "max_iter": 2}),
    ],
)
def test_drift_is_reported_exactly_when_a_real_step_moves_the_elements(kind, options, history):
    model = Net()
    mg.freeze(model, {"*.bias": True})
    optimizer = getattr(torch.optim, kind)([model.body.weight, model.head.weight], **options)

    def closure():
        optimizer.zero_grad()
        loss = mse(model(X))
        loss.backward()
        return loss

    for _ in range(history):
        optimizer.step(closure)
    by_hook(model)
    report, before = mg.audit(model, closure, optimizer), model.head.weight.clone()
    optimizer.step(closure)
    moved = (model.head.weight != before)[:, MASK == 0].any()
    assert found(report) == ([("drift", "head.weight")] if moved else [])


@pytest.mark.parametrize(
    "mix",
    [
        lambda w: w * MASK,
        lambda w: w + (w.mul(4).round() / 4 - w).detach(),
        lambda w: w * (w.detach().abs() > 0.2),
    ],
)
def test_zeros_of_dead_units_and_multiplied_masks_are_no_drift(mix):
    model = Net()
    with torch.no_grad():
        model.body.weight[0] = model.body.bias[0] = 0
    assert mg.audit(model, in_forward(mix)(model), torch.optim.AdamW(model.parameters())).ok


def test_unused_embedding_rows_are_no_drift():
    table = nn.Embedding(9, 2)
    optimizer = torch.optim.AdamW(table.parameters())
    assert mg.audit(table, lambda: table(torch.tensor([1])).sum(), optimizer).ok


def test_a_view_of_a_parameter_that_was_never_registered():
    model = Net(lambda h: h * model.gain)
    model.gain = nn.Parameter(torch.ones(5)).unsqueeze(0)
    only(audit(model), "unregistered", "gain")
    model.gain = nn.Parameter(torch.ones(5).unsqueeze(0))
    assert audit(model).ok


def test_a_layer_that_each_forward_pass_makes_anew():
    only(audit(Net(lambda h: nn.Linear(5, 5)(h))), "unregistered", "Net")
    assert audit(Net(nn.Linear(5, 5))).ok


def test_a_second_network_in_the_loss_is_no_finding():
    model, critic = Net(), nn.Linear(3, 3)
    assert mg.audit(model, lambda: mse(critic(model(X))), torch.optim.SGD(model.parameters())).ok


def test_a_result_wrapped_as_a_new_leaf():
    finding = only(audit(Net(lambda h: nn.Parameter(h))), "no-grad", *BODY)
    assert "cut after `linear` in body" in finding.message and "nn.Parameter" in finding.fix
    model = Net()
    report = mg.audit(model, lambda: torch.autograd.Variable(mse(model(X)), requires_grad=True))
    assert "cut after `mean` outside the model" in only(report, "no-grad", *BODY, *HEAD).message


def test_a_checkpoints_result_in_the_shape_of_a_weight_is_no_drift():
    layer, x = nn.Linear(4, 4), torch.randn(4, 4, requires_grad=True)

    def closure():
        return checkpoint(lambda x: x + layer(x).relu(), x, use_reentrant=True).square().sum()

    assert mg.audit(layer, closure, torch.optim.AdamW(layer.parameters())).ok
