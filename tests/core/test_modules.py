"""Masks on modules of every kind, through copies, casts, loads and compilation."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from tests.oracle import (
    COPIERS,
    assert_holds,
    loss_of,
    random_masks,
    same_bits,
    train,
    zero_by_hand,
)
from tests.tables import Tied, build, every_module

EYE = torch.eye(3).bool()
X = torch.tensor([[1.0, 2.0, 3.0]])


def pruned_layer():
    return mg.prune(nn.Linear(3, 3), where=EYE)


def assert_layer_holds(layer):
    assert_holds(layer.weight, EYE, lambda: layer(X.to(layer.weight.dtype)).sum())
    assert not layer.weight[EYE].any()


@every_module
@pytest.mark.parametrize("copier", [None, *COPIERS])
def test_trains_like_a_twin_masked_by_hand(kind, copier):
    model, x = build(kind)
    frozen, pruned = random_masks(model, 0.25), random_masks(model, 0.25)
    twin = zero_by_hand(copy.deepcopy(model), pruned)
    mg.prune(mg.freeze(model, where=frozen), where=pruned)
    model(x), twin(x)
    if copier:
        model = COPIERS[copier](model)
    train(model, x)
    train(twin, x, held={name: frozen[name] | pruned[name] for name in frozen})
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@every_module
def test_the_model_stays_the_model(kind):
    model, _ = build(kind)

    def description():
        parameters = [(name, id(p)) for name, p in model.named_parameters(remove_duplicate=False)]
        return parameters, list(model.state_dict()), [type(m) for m in model.modules()]

    before = description()
    mg.prune(mg.freeze(model, where=random_masks(model)), where=random_masks(model))
    assert description() == before
    assert b"maskgrad" not in pickle.dumps(model.state_dict())
    assert b"maskgrad" not in pickle.dumps(mg.bake(model))
    assert description() == before


@every_module
@pytest.mark.parametrize("write", ["data", "init"])
@pytest.mark.parametrize("training", [True, False])
def test_pruned_elements_are_zero_again_before_a_forward(kind, write, training):
    (model, x), (source, _) = build(kind), build(kind)
    pruned = random_masks(model)
    mg.prune(model, where=pruned).train(training)
    untouched = copy.deepcopy(source.state_dict())
    with pytest.warns(mg.MaskWarning, match="discarded"), torch.no_grad():
        for mine, theirs in zip(model.parameters(), source.parameters(), strict=True):
            (mine.data if write == "data" else mine).copy_(theirs)
        output = model(x)
    torch.testing.assert_close(dict(source.named_parameters()), {n: untouched[n] for n in pruned})
    torch.testing.assert_close(output, zero_by_hand(source, pruned).train(training)(x))


def test_writes_to_frozen_elements_are_honoured():
    layer = mg.freeze(nn.Linear(3, 3), where=EYE)
    optimizer = train(layer, X)
    source = nn.Linear(3, 3)
    layer.load_state_dict(source.state_dict())
    train(layer, X, optimizer)
    assert same_bits(layer.weight[EYE], source.weight[EYE])
    nn.init.ones_(layer.weight)
    train(layer, X, optimizer)
    assert (layer.weight[EYE] == 1).all()


def test_a_state_dict_never_shows_writes_to_pruned_elements():
    layer = pruned_layer()
    layer.weight.data += 1
    with pytest.warns(mg.MaskWarning, match="weight.*discarded") as caught:
        assert not layer.state_dict()["weight"][EYE].any()
    assert caught[0].filename == __file__


def test_outputs_do_not_depend_on_what_was_pruned():
    layer = nn.Linear(3, 3)
    layer.weight.data[EYE] = torch.tensor([torch.inf, torch.nan, -torch.inf])
    assert mg.prune(layer, where=EYE)(X).isfinite().all()


def test_two_forwards_before_one_backward():
    layer, x = pruned_layer(), X.clone().requires_grad_()
    (layer(x) + layer(x)).sum().backward()
    torch.testing.assert_close(x.grad[0], 2 * layer.weight.sum(0))


def test_out_proj_masked_on_its_own():
    attention, x = nn.MultiheadAttention(3, 1), torch.randn(4, 3)
    mg.prune(attention.out_proj, where=EYE)
    other = nn.MultiheadAttention(3, 1)
    mg.prune(other.out_proj, where=EYE)
    attention.load_state_dict(other.state_dict(), assign=True)
    assert_holds(attention.out_proj.weight, EYE, lambda: attention(x, x, x)[0].square().sum())


@pytest.mark.parametrize("alias", ["embed.weight", "head.weight"])
def test_a_tied_weight_has_one_mask(alias):
    model, mask = Tied(), torch.rand(7, 4) < 0.5
    mg.prune(model, where={alias: mask})
    model = copy.deepcopy(model)
    assert model.head.weight is model.embed.weight
    assert list(mg.masks(model)) == ["embed.weight"]
    model.load_state_dict(model.state_dict(), assign=True)
    model.head.weight = model.embed.weight
    assert_holds(model.head.weight, mask, lambda: loss_of(model, torch.arange(7)))


def test_untying_makes_the_masks_independent():
    model = mg.prune(Tied(), where={"head.weight": mg.at[0]})
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    mg.unprune(model.head)
    assert list(mg.masks(model)) == ["embed.weight"]


def test_replacing_masks_by_assignment_warns():
    layer = mg.prune(nn.Linear(3, 3), where=~EYE)
    with pytest.warns(mg.MaskWarning, match="other masks"):
        layer.weight = pruned_layer().weight
    assert_layer_holds(layer)


@pytest.fixture(params=["set_data", "swap", "overwrite"])
def conversion(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param == "swap")
    torch.__future__.set_overwrite_module_params_on_conversion(request.param == "overwrite")
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)
    torch.__future__.set_overwrite_module_params_on_conversion(False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_masks_follow_casts(conversion, dtype):
    layer = pruned_layer().to(dtype)
    assert_layer_holds(layer)
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert_layer_holds(layer)
    assert layer.weight.dtype == dtype


def test_masks_follow_deferred_initialisation():
    with torch.device("meta"):
        layer = mg.prune(nn.Linear(3, 3), where=EYE)
        layer(torch.ones(3)).sum().backward()
    layer.to_empty(device="cpu").reset_parameters()
    with pytest.warns(mg.MaskWarning):
        layer(X)
    assert_layer_holds(layer)


def test_functional_call_leaves_the_callers_tensors_alone():
    layer, other = pruned_layer(), nn.Linear(3, 3)
    torch.func.functional_call(layer, dict(other.named_parameters()), X)
    assert other.weight.all()
    assert mg.masks(other) == {}
    torch.testing.assert_close(torch.func.jacrev(layer)(X[0]), layer.weight)
    assert_layer_holds(layer)


@pytest.mark.parametrize("use", ["forward", "step", "mask", "assign"])
def test_a_new_shape_is_an_error_with_a_way_out(use):
    layer = mg.freeze(nn.Linear(3, 3, bias=False), where=EYE)
    with pytest.raises(mg.MaskError, match=r"weight: has shape \(4, 3\) now.*mg.bake"):
        if use == "assign":
            layer.weight = nn.Parameter(torch.ones(4, 3))
        layer.weight.data = torch.ones(4, 3)
        {
            "forward": lambda: layer(X),
            "step": torch.optim.SGD(layer.parameters()).step,
            "mask": lambda: mg.prune(layer, where=True),
        }[use]()
    train(mg.bake(layer), X)


def test_masks_follow_a_parameter_into_a_parametrization():
    layer = pruned_layer()
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    assert_holds(layer.parametrizations.weight.original, EYE, lambda: layer(X).sum())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("split", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_splitting_a_masked_parameter_is_an_error(split):
    layer = split(pruned_layer())
    with pytest.raises(mg.MaskError, match="computed from other parameters"):
        layer(X)
    assert mg.bake(layer)(X).shape == (1, 3)


def test_copies_are_independent():
    layer = pruned_layer()
    layer(X).sum().backward()
    averaged = torch.optim.swa_utils.AveragedModel(layer)
    assert_layer_holds(averaged.module)
    mg.bake(averaged)
    assert averaged.module.weight.requires_grad
    assert_layer_holds(layer)


def test_adam_state_from_before_pruning_loads():
    norm = nn.LayerNorm(3)
    saved = copy.deepcopy(train(norm, X).state_dict())
    optimizer = torch.optim.AdamW(mg.prune(norm, where=mg.at[0]).parameters())
    optimizer.load_state_dict(saved)
    assert torch.equal(optimizer.state[norm.weight]["exp_avg"], saved["state"][0]["exp_avg"])


def test_named_parameters_load_with_weights_only():
    file = io.BytesIO()
    torch.save(dict(pruned_layer().named_parameters()), file)
    file.seek(0)
    assert not torch.load(file, weights_only=True)["weight"][EYE].any()


def test_mask_memory_is_a_byte_an_element_whatever_the_rounds():
    layer = nn.Linear(100, 100, bias=False)
    plain = len(pickle.dumps(layer))
    for _ in range(10):
        mg.prune(layer, where=torch.rand(100, 100) < 0.1)
    assert len(pickle.dumps(layer)) < plain + 10_000 + 1500


def test_dropped_models_and_optimizers_are_freed_without_the_collector():
    train(pruned_layer(), X)
    gc.disable()
    try:
        layer = mg.freeze(pruned_layer(), where=mg.at[0])
        references = [weakref.ref(x) for x in (layer, layer.weight, train(layer, X))]
        del layer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_masks_set_after_the_first_compiled_call(backend):
    torch.compiler.reset()
    model = Checkpointed()
    compiled, layer = torch.compile(model, fullgraph=True, backend=backend), model.layer
    compiled(X).sum().backward()
    mg.freeze(compiled, where={"layer.weight": ~EYE})
    assert_holds(layer.weight, ~EYE, lambda: compiled(X).sum())
    with torch.compiler.set_stance("fail_on_recompile"):
        mg.set_masks(compiled, {"layer.weight": mg.Masks(False, EYE)})
        assert_holds(layer.weight, EYE, lambda: (compiled(X) + compiled(X)).sum())
        layer.weight.data.fill_(1)
        with pytest.warns(mg.MaskWarning):
            torch.testing.assert_close(compiled(X), torch.tensor([[5.0, 4.0, 3.0]]) + layer.bias)


@pytest.mark.parametrize("strict", [False, True])
def test_a_pruned_model_exports(strict):
    model = nn.Sequential(pruned_layer())
    torch.testing.assert_close(
        torch.export.export(model, (X,), strict=strict).module()(X), model(X)
    )
    assert_layer_holds(model[0])


@pytest.mark.parametrize("sparse", [False, True])
def test_backward_inside_a_compiled_function(sparse):
    torch.compiler.reset()
    table = mg.freeze(nn.Embedding(3, 3, sparse=sparse), where=EYE)
    torch.compile(lambda: table(torch.arange(3)).sum().backward(), backend="eager")()
    assert torch.equal(table.weight.grad.to_dense() == 0, EYE)


def test_compiled_autograd():
    torch.compiler.reset()
    layer = pruned_layer()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        layer(X).sum().backward()
    assert torch.equal(layer.weight.grad == 0, EYE)
