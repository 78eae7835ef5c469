"""The plain call holds what the user meant, whatever else writes to the weights."""

import copy

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import maskgrad as mg
from tests.oracle import loss_of, random_masks, same_bits, train
from tests.tables import OPTIMIZERS, build, every_module

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
HELD = torch.eye(4).bool()
DENSE_OPTIMIZERS = [name for name in OPTIMIZERS if not name.startswith(("SparseAdam", "LBFGS"))]
RELEASES = {
    "unprune": (mg.prune, mg.unprune),
    "unfreeze": (mg.freeze, mg.unfreeze),
    "train_only": (mg.freeze, lambda layer, **more: mg.train_only(layer, True, **more)),
    "set_masks": (mg.prune, lambda layer, **more: mg.set_masks(layer, {}, **more)),
}


@pytest.mark.parametrize("name", DENSE_OPTIMIZERS)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_released_elements_start_afresh_without_naming_the_optimizer(name, release, is_resumed):
    hold, let_go = RELEASES[release]
    layer = nn.Linear(4, 4, bias=False)
    twin = copy.deepcopy(layer)
    for each in (layer, twin):
        optimizer = OPTIMIZERS[name](each.parameters())
        train(each, X, optimizer)
        train(hold(each, HELD), X, optimizer, steps=1)
        if is_resumed:
            state, optimizer = optimizer.state_dict(), OPTIMIZERS[name](each.parameters())
            optimizer.load_state_dict(copy.deepcopy(state))
        let_go(each, optimizer=optimizer if each is twin else None)
        train(each, X, optimizer, steps=2)
    assert same_bits(layer.weight, twin.weight)


def test_a_release_before_a_checkpoint_leaves_its_optimizer_state():
    def start():
        layer = mg.unfreeze(mg.freeze(nn.Linear(4, 4), HELD))
        return layer, torch.optim.Adam(layer.parameters(), 0.1)

    whole, resumed = start(), start()
    train(whole[0], X, whole[1])
    for source, part in zip(whole, resumed, strict=True):
        part.load_state_dict(copy.deepcopy(source.state_dict()))
    for layer, optimizer in (whole, resumed):
        train(layer, X, optimizer)
    assert same_bits(whole[0].weight, resumed[0].weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("is_flat", [False, True])
def test_an_optimizer_of_copies_moves_no_held_element(dtype, optimizers, is_flat):
    layer = nn.Linear(4, 4, dtype=dtype)
    masters = [p.detach().float().clone() for p in layer.parameters()]
    masters = [m.flatten() if is_flat else m for m in masters]
    steppers = [
        torch.optim.AdamW(masters[i::optimizers], 0.1, weight_decay=0.5) for i in range(optimizers)
    ]
    mg.prune(mg.freeze(layer, HELD, value=2.0), HELD.flip(0))
    before, held = layer.weight.detach().clone(), HELD | HELD.flip(0)
    for _ in range(3):
        layer.zero_grad()
        loss_of(layer, X.to(dtype)).backward()
        for master, p in zip(masters, layer.parameters(), strict=True):
            master.grad = p.grad.float().view_as(master)
        for stepper in steppers:
            stepper.step()
        for master, p in zip(masters, layer.parameters(), strict=True):
            p.data.copy_(master.view_as(p))
    weight = layer.state_dict()["weight"]
    assert same_bits(weight[held], before[held]) and (weight != before)[~held].all()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("where", [mg.at[:3], True])
def test_max_norm_scales_what_is_looked_up_but_not_the_frozen_rows(kind, where):
    table, ids = kind(6, 8, max_norm=1.0), torch.arange(6).view(3, 2)
    twin, before = copy.deepcopy(table), table.weight.detach().clone()
    mg.freeze(table, where)
    for _ in range(2):
        torch.testing.assert_close(table(ids), twin(ids))
        assert same_bits(table.weight[:3], before[:3])


def test_a_write_between_steps_is_within_its_bounds_by_the_next_forward_pass():
    """A schedule-free optimizer's `eval()` is one."""
    layer = mg.bound(nn.Linear(4, 4), {"weight": True}, min=0)
    train(layer, X)
    with torch.no_grad():
        expected = layer.weight.sub_(0.2).clamp(min=0)
    torch.testing.assert_close(layer(X), X @ expected.T + layer.bias)


@every_module
@pytest.mark.parametrize("verb", [mg.freeze, mg.prune])
def test_torch_func_gives_the_gradient_of_backward(kind, verb):
    model, x = build(kind)
    verb(model, random_masks(model))
    given = {name: p.detach() for name, p in model.named_parameters()}
    passed = dict(given)

    def loss(tensors):
        return loss_of(lambda x: torch.func.functional_call(model, tensors, x), x)

    if kind == "batch_norm":
        torch.func.replace_all_batch_norm_modules_(model)
    found = torch.func.grad(loss)(passed)
    loss(passed)
    assert all(passed[name] is given[name] for name in given)
    loss_of(model, x).backward()
    torch.testing.assert_close(found, {name: p.grad for name, p in model.named_parameters()})


TRANSFORMS = {
    "jacfwd": lambda f, p: torch.func.jacfwd(f)(p, X),
    "jacrev": lambda f, p: torch.func.jacrev(f)(p, X),
    "per sample": lambda f, p: torch.func.vmap(torch.func.grad(f), (None, 0))(p, X),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_transforms_and_a_wholly_frozen_parameter(transform):
    layer = mg.freeze(nn.Linear(4, 4), {"weight": HELD, "bias": True})
    found = TRANSFORMS[transform](
        lambda p, x: torch.func.functional_call(layer, p, x).square().sum(),
        {name: p.detach() for name, p in layer.named_parameters()},
    )
    assert (found["weight"] == 0).equal(HELD.expand_as(found["weight"])) and not found["bias"].any()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.hessian])
def test_a_mask_that_multiplies_a_frozen_weight_keeps_its_gradient(transform):
    twin = nn.Linear(4, 4)
    layer = mg.freeze(copy.deepcopy(twin))

    def gradient(model):
        def loss(mask):
            weights = {"weight": model.weight.detach() * mask}
            return torch.func.functional_call(model, weights, X).square().sum()

        return transform(loss)(torch.ones(4, 4))

    torch.testing.assert_close(gradient(layer), gradient(twin))


def test_a_hessian_by_a_flat_vector_is_zero_at_held_elements():
    layer = mg.freeze(nn.Linear(4, 4), HELD)

    def loss(flat):
        return torch.func.functional_call(layer, {"weight": flat.view(4, 4)}, X).square().sum()

    assert (torch.func.hessian(loss)(torch.ones(16)).diagonal() == 0).equal(HELD.flatten())


def test_a_compiled_transform_is_refused():
    layer = mg.freeze(nn.Linear(4, 4), HELD)
    gradient = torch.func.grad(lambda p: torch.func.functional_call(layer, p, X).sum())
    with pytest.raises(RuntimeError, match=r"outside torch\.compile"):
        torch.compile(gradient, backend="eager")({"weight": layer.weight.detach()})
    # The transform has been unwound, or checkpointing would now be refused.
    torch.utils.checkpoint.checkpoint(layer, X, use_reentrant=False).sum().backward()


NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "unscaled": lambda: nn.BatchNorm1d(4, affine=False),
}
SIGNALS = torch.randn(5, 4, 7, generator=torch.Generator().manual_seed(0)) + 3


def with_head(norm, is_trained=True):
    model = nn.Sequential(NORMS[norm](), nn.Linear(7, 2))
    if is_trained:
        model(-SIGNALS)
    return model


def moving_channels(model):
    before = model[0].running_mean.clone()
    model.train()(SIGNALS)
    return (model[0].running_mean != before).tolist()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("call", "moves"),
    [
        (mg.freeze, False),
        (lambda model: mg.freeze(model[0]), False),
        (lambda model: mg.train_only(model, {"1.*": True}), False),
        (lambda model: mg.freeze(model.requires_grad_(False)), False),
        (lambda model: mg.freeze(model, statistics=False), True),
        (lambda model: mg.freeze(mg.freeze(model, statistics=False), {"1.*": True}), True),
        (lambda model: mg.unfreeze(mg.freeze(model)), True),
        (lambda model: mg.bake(mg.freeze(model)), True),
        (lambda model: mg.set_masks(mg.freeze(model), {}), True),
        (lambda model: mg.set_masks(mg.freeze(model[0]), {}), True),
        (lambda model: mg.set_masks(mg.freeze(model), {"1.bias": mg.Masks(True, False)}), True),
        (lambda model: mg.set_masks(mg.freeze(model), mg.masks(model)), False),
    ],
)
def test_a_frozen_norm_keeps_its_statistics(norm, call, moves, tmp_path):
    model, loaded = with_head(norm), with_head(norm, is_trained=False)
    call(model)
    mg.save(model, tmp_path / "model")
    mg.load(loaded, tmp_path / "model")
    for each in (copy.deepcopy(model), loaded, model):
        assert moving_channels(each) == [moves] * 4


def test_a_channel_needs_its_scale_and_its_shift_frozen():
    model = mg.freeze(with_head("batch"), {"0.weight": mg.at[:3]})
    assert moving_channels(model) == [True] * 4
    mg.freeze(model, {"0.bias": mg.at[1:]})
    assert moving_channels(model) == [True, False, False, True]
    assert moving_channels(mg.set_masks(with_head("batch"), mg.masks(model)))[1:3] == [False] * 2
    assert moving_channels(mg.unfreeze(model, {"0.bias": mg.at[1]})) == [True, True, False, True]


def test_initial_statistics_are_learned_or_else_loaded_and_kept():
    learning, resumed, pretrained = (mg.freeze(with_head("batch", False)) for _ in range(3))
    assert moving_channels(learning) == [True] * 4
    resumed.load_state_dict(learning.state_dict())
    assert moving_channels(resumed) == [True] * 4
    pretrained.load_state_dict(with_head("batch").state_dict())
    assert moving_channels(pretrained) == [False] * 4


def test_update_bn_renews_only_the_channels_that_train():
    model = with_head("batch")
    twin, before = copy.deepcopy(model), model[0].running_var.clone()
    mg.freeze(model, {"0.*": mg.at[:2]})
    for each in (model, twin):
        torch.optim.swa_utils.update_bn([SIGNALS, 2 * SIGNALS], each)
    assert same_bits(model[0].running_var[:2], before[:2])
    torch.testing.assert_close(model[0].running_var[2:], twin[0].running_var[2:])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("was_off", [False, True])
@pytest.mark.parametrize("failing", [mg.load, mg.rewind])
def test_statistics_that_are_loaded_after_a_refused_load_are_kept(norm, was_off, failing):
    model, state = (
        mg.freeze(with_head(norm, False).requires_grad_(not was_off)),
        with_head(norm).state_dict(),
    )
    with pytest.raises(mg.MaskError, match="extra"):
        failing(model, {**state, "extra": X})
    assert moving_channels(copy.deepcopy(model)) == [True] * 4
    model.load_state_dict(state)
    assert moving_channels(model) == [False] * 4


def test_unfreeze_releases_statistics_after_requires_grad_was_set_by_hand():
    assert (
        moving_channels(mg.unfreeze(mg.freeze(with_head("batch")).requires_grad_())) == [True] * 4
    )


def test_torch_func_through_a_head_that_reads_a_deep_weight():
    class TiedHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Sequential(nn.Linear(4, 4)))

        def forward(self, x):
            return self.body(x) @ self.body[0][0].weight

    model, name = mg.freeze(TiedHead(), {"*.weight": HELD}), "body.0.0.weight"
    gradient = torch.func.grad(lambda w: torch.func.functional_call(model, {name: w}, X).sum())
    assert (gradient(model.get_parameter(name).detach()) == 0).equal(HELD)


def test_a_slow_moment_is_no_copy_of_the_weights():
    class TwoMoments(torch.optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                slow = self.state[p].setdefault("exp_avg_slow", torch.zeros_like(p))
                p.data.sub_(slow.lerp_(p.grad, 0.5))

    weight = mg.freeze(torch.full((2,), 5.0, requires_grad=True), mg.at[0])
    optimizer, weight.grad = TwoMoments([weight], {}), torch.zeros(2)
    optimizer.step()
    mg.unfreeze(weight)
    optimizer.step()
    assert weight.tolist() == [5, 5]
