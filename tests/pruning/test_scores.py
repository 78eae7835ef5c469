import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests import tables
from tests.pruning.training import Checkpointed

INPUTS, LABELS = torch.tensor([[1, 0.25], [2, -1], [-1, 2]]), torch.tensor([0, 1, 1])
EXAMPLES = list(zip(INPUTS, LABELS, strict=True))
CHECK_VALUES = {
    "magnitude": [1, 2, 0.5, 3, 2, 1, 0.5, 1.5],
    "snip": [0.944061, 2.027856, 0.361265, 0.541892, 2.377534, 0.361263, 0.594383, 0.541894],
    "grasp": [0.908002, 1.925327, 0.099949, 0.149940, 1.541038, 0.217418, 0.385260, 0.326127],
    "synflow": [2.5, 5, 1.25, 7.5, 6, 3.5, 1.5, 5.25],
    "fisher": [9.898725, 2.181028, 1.566148, 0.097884, 5.395495, 0.391537, 5.395495, 0.391537],
    "wanda": [2.449490, 4.5, 1.224745, 6.75],
}
every_score = pytest.mark.parametrize("method", CHECK_VALUES)


def small_network():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
    first, second = torch.tensor([[[1, -2], [0.5, 3]], [[2, -1], [-0.5, 1.5]]])
    model.load_state_dict({"0.weight": first, "2.weight": second})
    return model


def score(method, model, batches=None, **options):
    dtype = next(model.parameters()).dtype

    def batch_loss(batch):
        return F.cross_entropy(model(batch[0].to(dtype)), batch[1])

    if method in ("magnitude", "random"):
        return getattr(mg.scores, method)(model, **options)
    if method == "synflow":
        return mg.scores.synflow(model, INPUTS[:1], **options)
    if batches is None:
        batches = EXAMPLES if method == "fisher" else [(INPUTS, LABELS)]
    return getattr(mg.scores, method)(model, batch_loss, batches, **options)


def flat(scores):
    return torch.cat([tensor.flatten() for tensor in scores.values()]).double()


def sparse_twin(model):
    convert = mg.SparseLinear.from_dense
    return nn.Sequential(*(convert(m) if isinstance(m, nn.Linear) else m for m in model))


def gated(model):
    mg.add_gates(model, mg.gates.Threshold)
    return model


FORMS = {
    "plain": lambda model: model,
    "partly frozen": lambda model: mg.freeze(model, {"*.weight": mg.at[0]}),
    "wholly frozen": mg.freeze,
    "gated": gated,
    "packed": lambda model: mg.pack(mg.freeze(model, {"*.weight": mg.at[0]})),
    "sparse": sparse_twin,
    "checkpointed": lambda model: Checkpointed(model, use_reentrant=False),
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@every_score
@pytest.mark.parametrize("form", FORMS)
def test_check_values(method, form):
    expected = torch.tensor(CHECK_VALUES[method]).double()
    model = FORMS[form](small_network())
    with torch.no_grad():
        assert_close(flat(score(method, model))[: len(expected)], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("method", "factor"), [("snip", 3), ("grasp", 9), ("wanda", 1)])
def test_batches_are_summed_before_anything_else(method, factor):
    model = small_network()
    assert_close(
        flat(score(method, model, iter(EXAMPLES))).float(),
        factor * flat(score(method, model)).float(),
    )


@pytest.mark.parametrize("method", [*CHECK_VALUES, "random"])
def test_the_model_is_left_untouched(method):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 2))
    model(INPUTS).sum().backward()
    mg.prune(mg.freeze(model, {"3.weight": True}), {"0.weight": mg.at[0]})

    def snapshot():
        flags = [(type(m), m.training, len(m._forward_pre_hooks)) for m in model.modules()]
        tensors = [model.state_dict(), [p.grad for p in model.parameters()], mg.masks(model)]
        return flags, copy.deepcopy(tensors)

    flags, tensors = snapshot()
    scores = score(method, model, [(INPUTS, LABELS)])
    assert snapshot()[0] == flags
    assert_close(snapshot()[1], tensors, atol=0, rtol=0)
    assert list(scores) == ["0.weight", "3.weight"]
    assert (scores["0.weight"][0] == -math.inf).all() and scores["0.weight"][1:].isfinite().all()
    assert not any(tensor.requires_grad for tensor in scores.values())


@every_score
def test_half_precision_accumulates_in_single(method):
    model, batches = small_network().bfloat16(), [(INPUTS, LABELS)]
    once, often = score(method, model, batches), score(method, model, batches * 300)
    factor = {"snip": 300, "grasp": 300**2, "wanda": 300**0.5}.get(method, 1)
    assert all(tensor.element_size() >= 4 for tensor in often.values())
    assert_close(flat(often), factor * flat(once), rtol=0.03, atol=0)


@tables.every_module
def test_gradient_scores_match_autograd_on_any_module(kind):
    model, x = tables.build(kind)
    parameters = dict(model.named_parameters())

    def batch_loss(batch):
        return model(batch).sin().sum()

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        first = torch.autograd.grad(batch_loss(x), [*parameters.values()], create_graph=True)
    expected = {"snip": {}, "fisher": {}, "grasp": {}}
    if kind == "embedding_bag":
        del expected["grasp"]  # Torch has no second derivative for it.
    else:
        second = torch.autograd.grad(first, [*parameters.values()], [g.detach() for g in first])
        expected["grasp"] = {n: w * h for (n, w), h in zip(parameters.items(), second, strict=True)}
        assert kind != "linear" or (expected["grasp"]["weight"] < 0).any()
    for (name, weight), gradient in zip(parameters.items(), first, strict=True):
        expected["snip"][name], expected["fisher"][name] = (weight * gradient).abs(), gradient**2
    for method, values in expected.items():
        assert_close(getattr(mg.scores, method)(model, batch_loss, [x], "*"), values)


@pytest.mark.parametrize("method", ["snip", "grasp", "fisher", "synflow"])
def test_a_reentrant_checkpoint_is_refused_since_it_hides_gradients(method):
    with pytest.raises(mg.MaskError, match="use_reentrant=False"):
        score(method, Checkpointed(small_network(), use_reentrant=True))


def test_grasp_follows_the_gradient_of_live_weights_only():
    model = mg.prune(small_network(), {"0.weight": mg.at[0, 1]})
    assert_close(
        score("grasp", model)["2.weight"].flatten(), score("grasp", sparse_twin(model))["2.values"]
    )


def test_fisher_sees_a_weight_that_is_zero_and_a_sparse_gradient():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), sparse=True)
    scores = mg.scores.fisher(table, lambda ids: table(ids).sum(), [torch.tensor([2, 2])], "weight")
    assert scores["weight"].flatten().tolist() == [0, 0, 4]


def test_synflow_conserves_its_total_where_single_precision_overflows():
    model = nn.Sequential(
        *(part for _ in range(40) for part in (nn.Linear(8, 8, False), nn.ReLU()))
    )
    total = torch.ones(8).double()
    for weight in model.parameters():
        total = nn.init.normal_(weight, std=10).detach().abs().double() @ total
    for scores in mg.scores.synflow(model, torch.empty(8)).values():
        assert_close(scores.sum(), total.sum())


@pytest.mark.parametrize("kind", ["conv2d", "batch_norm", "lstm", "encoder", "tied", "listed"])
def test_synflow_matches_a_positive_twin(kind):
    model, x = tables.build(kind)
    model(x)
    twin = copy.deepcopy(model).eval()
    twin.load_state_dict({name: tensor.abs() for name, tensor in model.state_dict().items()})
    twin(torch.ones_like(x) if x.is_floating_point() else x).sum().backward()
    expected = {name: (weight * weight.grad).abs() for name, weight in twin.named_parameters()}
    assert_close(mg.scores.synflow(model, x, "*"), expected)


def test_synflow_takes_several_arguments():
    layer, (x, y) = nn.Bilinear(2, 2, 1), torch.empty(2, 2)
    for example in ((x, y), {"input1": x, "input2": y}):
        assert_close(mg.scores.synflow(layer, example)["weight"], layer.weight.abs().double())


def test_wanda_on_a_convolution_matches_its_unfolded_patches():
    layer = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2, padding_mode="reflect")
    x = torch.randn(3, 4, 7, 7)
    patches = F.unfold(F.pad(x, (1,) * 4, "reflect"), 3, stride=2)
    norms = patches.norm(dim=(0, 2)).view(2, 2, 3, 3).repeat_interleave(3, 0)
    assert_close(mg.scores.wanda(layer, layer, [x])["weight"], layer.weight.abs() * norms)


@pytest.mark.parametrize("key_size", [4, 3])
def test_wanda_on_attention(key_size):
    layer = nn.MultiheadAttention(4, 2, kdim=key_size).double()
    query, key, value = (torch.randn(5, size).double() for size in (4, key_size, 4))
    scores = mg.scores.wanda(layer, lambda q: layer(q, key, value=value), [query])
    mixed = torch.linalg.solve(layer.out_proj.weight, layer(query, key, value)[0].T)
    assert_close(scores.pop("out_proj.weight"), layer.out_proj.weight.abs() * mixed.norm(dim=1))
    ratios = [tensor / layer.get_parameter(name).abs() for name, tensor in scores.items()]
    for ratio, x in zip(
        ratios if key_size == 3 else ratios[0].chunk(3), (query, key, value), strict=True
    ):
        assert_close(ratio, x.norm(dim=0).expand_as(ratio))


def test_wanda_on_a_padded_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    padding = torch.tensor([[False, False, True]] * 2)
    scores = mg.scores.wanda(model, lambda x: model(x, None, padding), [torch.randn(2, 3, 4)])
    assert len(scores) == 4 and scores["layers.0.linear1.weight"].all()
    assert torch.backends.mha.get_fastpath_enabled()


def test_wanda_treats_transformers_conv1d_as_the_linear_it_is():
    transposed = pytest.importorskip("transformers.pytorch_utils").Conv1D(6, 8)
    linear, x = nn.Linear(8, 6), torch.randn(2, 5, 8)
    linear.weight = nn.Parameter(transposed.weight.T.clone())
    masks = [mg.select(mg.scores.wanda(m, m, [x]), 0.5, scope="row") for m in (linear, transposed)]
    assert masks[0]["weight"].equal(masks[1]["weight"].T)


def test_wanda_measures_a_tied_weight_where_it_is_a_linear():
    model, ids = tables.build("tied")
    norms = model.embed(ids).tanh().norm(dim=(0, 1))
    expected = {"embed.weight": model.embed.weight.abs() * norms}
    assert_close(mg.scores.wanda(model, model, [ids]), expected)


def test_random_follows_its_generator():
    draws = [
        flat(
            mg.scores.random(nn.Linear(9, 9).half(), generator=torch.Generator().manual_seed(seed))
        )
        for seed in (1, 1, 2)
    ]
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_a_long_pass_shows_progress_on_a_terminal(terminal, progress, monkeypatch, capsys):
    monkeypatch.setattr("maskgrad.pruning.scores.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    score("fisher", small_network(), progress=progress)
    printed = capsys.readouterr()
    shown = terminal and progress
    assert ("Fisher" in printed.err and "3/3" in printed.err) if shown else not printed.err
    assert not printed.out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: score("snip", m, []), "batches: is empty"),
        (lambda m: score("wanda", m, {"x": INPUTS}), "Put a single batch in a list"),
        (lambda m: score("grasp", m, 3), "batches: got a int"),
        (lambda m: mg.scores.snip(m, m(INPUTS).sum(), [0]), "expected a function"),
        (lambda m: mg.scores.snip(m, m, [INPUTS]), "expected a scalar loss"),
        (lambda m: mg.scores.snip(m, lambda x: small_network()(x).sum(), [INPUTS]), "not a copy"),
        (lambda m: mg.scores.wanda(m, m[0], [INPUTS]), "2.weight: its layer was never called"),
        (lambda m: mg.scores.wanda(nn.GRU(2, 2), m, [INPUTS]), "belongs to a GRU"),
        (lambda m: mg.scores.magnitude(m, "1.weight"), "matches no parameter"),
        (lambda m: mg.scores.magnitude(m, []), "at least one name"),
        (lambda m: mg.scores.magnitude(m[0].weight), "expected a torch.nn.Module"),
        (lambda m: mg.scores.magnitude(nn.Linear(1, 1, device="meta")), "meta device"),
        (lambda m: mg.scores.random(m, generator=0), "expected a torch.Generator"),
        (lambda m: mg.scores.random(m, process_group="world"), "process_group: got 'world'"),
    ],
)
def test_bad_input(call, message):
    model = small_network()
    with pytest.raises(mg.MaskError, match=message):
        call(model)
    assert type(model[0]) is nn.Linear and not model[0]._forward_pre_hooks
