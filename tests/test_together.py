"""Random sequences of every feature on one model, beside a plain reference."""

import copy
import gc
import os
import tempfile
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import maskgrad as mg
from tests.interrupts import at_call, at_operation, interrupted
from tests.oracle import COPIERS, loss_of, train

IDS = torch.tensor([[0, 1, 2], [3, 4, 1]])
WIRING = torch.ones(4, 4).tril().bool()
WIRINGS = [
    WIRING,
    mg.Connections.from_matrix(WIRING, rows="outputs"),
    mg.Connections.from_matrix(WIRING.T.numpy(), rows="inputs"),
]
NAMES = ["embed.weight", "dense.weight", "dense.bias", "norm.weight", "sparse.values"]
SELECTIONS = st.tuples(st.sampled_from(NAMES), st.sampled_from([0.0, 0.3, 0.7, 1.0]))


class Model(nn.Module):
    def __init__(self, wiring=WIRING):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.dense = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4, eps=0.1, bias=False)
        self.sparse = mg.SparseLinear(4, 4, wiring, bias=False)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.sparse(self.norm(self.dense(self.embed(ids)))).tanh())


class Gate(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.logits = nn.Parameter(torch.ones_like(weight))

    def forward(self, weight):
        return self.logits.sigmoid()


def gate_key(name):
    return name.replace(".", ".gate_of_") + ".logits"


def new_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.8, weight_decay=0.1)


@dataclass
class Reference:
    """The same model as dicts of plain tensors, with no use of the library."""

    tensors: dict
    frozen: dict = field(default_factory=dict)
    pruned: dict = field(default_factory=dict)
    most: dict = field(default_factory=dict)

    def add(self, name, tensor):
        self.tensors[name] = tensor.detach().clone().requires_grad_()
        self.most[name] = torch.full(tensor.shape, torch.inf, dtype=torch.float64)
        self.frozen[name] = self.pruned[name] = torch.zeros_like(tensor, dtype=torch.bool)

    def clamp(self):
        for name, tensor in self.tensors.items():
            held, clamped = self.frozen[name] | self.pruned[name], tensor.minimum(self.most[name])
            tensor.data.copy_(torch.where(held, tensor, clamped))

    def gates(self):
        return [name for name in self.tensors if name not in NAMES]

    def drop_gates(self):
        for name in self.gates():
            del self.tensors[name], self.frozen[name], self.pruned[name]

    def weight(self, name):
        logits = self.tensors.get(gate_key(name))
        return self.tensors[name] * (1 if logits is None else logits.sigmoid())

    def __call__(self, ids):
        embed, dense, bias, norm, values = map(self.weight, NAMES)
        hidden = F.layer_norm(embed[ids] @ dense.T + bias, (4,), norm, eps=0.1)
        return (hidden @ values.new_zeros(4, 4).masked_scatter(WIRING, values).T).tanh() @ embed.T

    def step(self, optimizer):
        optimizer.zero_grad()
        loss_of(self, IDS).backward()
        before = copy.deepcopy(self.tensors)
        held = {name: self.frozen[name] | self.pruned[name] for name in self.tensors}
        for name, tensor in self.tensors.items():
            tensor.grad = None if self.frozen[name].all() else tensor.grad * ~held[name]
        optimizer.step()
        for name, tensor in self.tensors.items():
            tensor.data[held[name]] = before[name].data[held[name]]
        self.clamp()


def observe(model):
    state = {key: value.clone() for key, value in model.state_dict().items()}
    return state, mg.masks(model), model(IDS).detach()


def described(model):
    state, masks, _ = observe(model)
    return (
        {key: value.tolist() for key, value in state.items()},
        {key: [mask.tolist() for mask in pair] for key, pair in masks.items()},
    )


class Together(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 999), wiring=st.sampled_from(WIRINGS))
    def start(self, seed, wiring):
        torch.manual_seed(seed)
        self.model, self.reference = Model(wiring), Reference({})
        for name, parameter in self.model.named_parameters():
            self.reference.add(name, parameter)
        self.folder = tempfile.TemporaryDirectory()
        self.saved = None
        self.new_optimizers()

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def new_optimizers(self):
        self.optimizer = new_optimizer(self.model.parameters())
        self.reference_optimizer = new_optimizer(self.reference.tensors.values())

    def is_packed(self):
        return any(name.endswith("_values") for name, _ in self.model.named_parameters())

    def attempt(self, call, may_refuse):
        """Whether the call went through. If it did not, it had a reason and changed nothing."""
        before = observe(self.model)
        try:
            call()
        except mg.MaskError:
            if not may_refuse:
                raise
            torch.testing.assert_close(observe(self.model), before, rtol=0, atol=0)
            return False
        return True

    @rule(
        verb=st.sampled_from(["freeze", "unfreeze", "train_only", "prune", "unprune"]),
        selection=SELECTIONS,
    )
    def mask(self, verb, selection):
        name, fraction = selection
        frozen, pruned = self.reference.frozen, self.reference.pruned
        mask = torch.rand(frozen[name].shape) < fraction
        if not self.attempt(lambda: getattr(mg, verb)(self.model, {name: mask}), self.is_packed()):
            return
        if verb == "train_only":
            frozen.update({other: torch.ones_like(frozen[other]) for other in frozen})
        table = pruned if "prune" in verb else frozen
        table[name] = table[name] | mask if verb in ("freeze", "prune") else table[name] & ~mask
        self.reference.tensors[name].data[pruned[name]] = 0
        self.reference.clamp()

    @rule(selection=SELECTIONS, most=st.sampled_from([None, -0.125, 0.25]))
    def bound(self, selection, most):
        name, fraction = selection
        mask = torch.rand(self.reference.most[name].shape) < fraction
        mg.bound(self.model, {name: mask}, max=most)
        self.reference.most[name][mask] = torch.inf if most is None else most
        self.reference.clamp()

    @rule(fraction=st.sampled_from([0.0, 0.5, 1.0]))
    def freeze_statistics(self, fraction):
        """Of a norm behind the model, which shares no weight with it."""
        frozen, norm = torch.rand(5) < fraction, nn.BatchNorm1d(5).to(self.model.dense.bias.dtype)
        both = copy.deepcopy(nn.Sequential(self.model, nn.Flatten(0, 1), norm))
        mg.freeze(both, {"2.weight": frozen}, statistics=True)(IDS)
        outputs = self.reference(IDS).flatten(0, 1).detach()
        expected = torch.where(frozen, 0, 0.1 * outputs.mean(0))
        torch.testing.assert_close(both[2].running_mean, expected, rtol=1e-4, atol=1e-4)

    @rule(name=st.sampled_from(NAMES))
    def gate(self, name):
        key = gate_key(name)
        if self.attempt(
            lambda: mg.add_gates(self.model, Gate, name), key in self.reference.tensors
        ):
            self.reference.add(key, torch.ones_like(self.reference.tensors[name]))
            self.new_optimizers()

    @rule()
    def remove_gates(self):
        mg.remove_gates(self.model)
        self.reference.drop_gates()
        self.new_optimizers()

    @rule(verb=st.sampled_from([mg.pack, mg.pack, mg.unpack]))
    def pack(self, verb):
        verb(self.model)
        self.new_optimizers()

    @precondition(lambda self: not all(mask.all() for mask in self.reference.frozen.values()))
    @rule(count=st.integers(1, 2))
    def step(self, count):
        before = mg.unpack(copy.deepcopy(self.model)).state_dict()
        train(self.model, IDS, self.optimizer, count)
        after = mg.unpack(copy.deepcopy(self.model)).state_dict()
        for name, frozen in self.reference.frozen.items():
            assert torch.equal(after[name][frozen], before[name][frozen])
        for _ in range(count):
            self.reference.step(self.reference_optimizer)

    @rule(copier=st.sampled_from(list(COPIERS)))
    def copy(self, copier):
        self.model, self.optimizer = COPIERS[copier]((self.model, self.optimizer))

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, dtype):
        self.model.to(dtype)
        self.cast_reference(dtype)

    def cast_reference(self, dtype):
        for name, tensor in self.reference.tensors.items():
            self.reference.tensors[name] = tensor.detach().to(dtype).requires_grad_()
        self.new_optimizers()

    @rule(assign=st.booleans())
    def reload_state_dict(self, assign):
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=assign)
        self.model.head.weight = self.model.embed.weight
        self.new_optimizers()

    @rule()
    def save(self):
        mg.save(self.model, Path(self.folder.name, "model"))
        self.saved = copy.deepcopy(self.reference)

    @precondition(lambda self: self.saved)
    @rule(undo=st.booleans())
    def load(self, undo):
        dtype, saved_dtype = (r.tensors[NAMES[0]].dtype for r in (self.reference, self.saved))
        differs = self.saved.tensors.keys() != self.reference.tensors.keys() or dtype != saved_dtype
        before, handles = observe(self.model), []
        path = Path(self.folder.name, "model")
        if self.attempt(
            lambda: handles.append(mg.load(self.model, path)), differs or self.is_packed()
        ):
            if undo:
                handles[0].undo()
                torch.testing.assert_close(observe(self.model), before, rtol=0, atol=0)
            else:
                self.reference = copy.deepcopy(self.saved)
            self.cast_reference(dtype)

    @rule()
    def bake(self):
        mg.bake(self.model)
        weights = {name: self.reference.weight(name) for name in NAMES}
        self.reference = Reference({})
        for name, weight in weights.items():
            self.reference.add(name, weight)
        self.new_optimizers()

    @rule(
        verb=st.sampled_from(["prune", "freeze", "pack", "unpack", "bake", "load"]),
        number=st.integers(0, 1500),
    )
    def interrupt_a_call(self, verb, number):
        """On a copy, since the reference cannot know which of the two outcomes it will be."""
        path = Path(self.folder.name, "other")
        mg.save(mg.prune(mg.unpack(copy.deepcopy(self.model)), {"dense.weight": mg.at[0]}), path)
        arguments = {"prune": [{"*.weight": mg.at[0]}], "freeze": [{"*": mg.at[1]}], "load": [path]}

        def call(model):
            with suppress(mg.MaskError):
                getattr(mg, verb)(model, *arguments.get(verb, []))

        whole, cut = copy.deepcopy(self.model), copy.deepcopy(self.model)
        call(whole)
        interrupted(at_call, number, lambda: call(cut))
        assert described(cut) in (described(self.model), described(whole))

    @precondition(lambda self: not all(mask.all() for mask in self.reference.frozen.values()))
    @rule(number=st.integers(0, 60))
    def interrupt_a_step(self, number):
        model, optimizer = copy.deepcopy((self.model, self.optimizer))
        before = mg.unpack(copy.deepcopy(model)).state_dict()
        loss_of(model, IDS).backward()
        interrupted(at_operation, number, optimizer.step)
        with warnings.catch_warnings():
            # Given if the step had moved them far, as clamping to a bound does.
            warnings.filterwarnings("ignore", ".*a step was interrupted")
            model(IDS)
        after = mg.unpack(model).state_dict()
        for name, frozen in self.reference.frozen.items():
            held = frozen | self.reference.pruned[name]
            assert torch.equal(after[name][held], before[name][held])

    @rule(use_buffers=st.booleans())
    def average(self, use_buffers):
        average = AveragedModel(
            self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers
        )
        for _ in range(2):
            average.update_parameters(self.model)
        self.model = average.module
        self.new_optimizers()

    @rule(path=st.sampled_from(["dense", "norm", "sparse"]), swap=st.booleans())
    def replace_parameters(self, path, swap):
        module = self.model.get_submodule(path)
        for name, old in list(module.named_parameters(recurse=False)):
            new = nn.Parameter(old.detach().clone(), old.requires_grad)
            if swap:
                module._parameters[name] = new  # As `to_empty` and accelerate do.
            else:
                setattr(module, name, new)
        self.new_optimizers()

    @rule(name=st.sampled_from(["sum", "mean", "var", "amax", "amin", "logsumexp"]))
    def reduce_kept_outputs(self, name):
        """With NaN in the dropped outputs, which must reach no gradient."""
        keep = torch.rand(*IDS.shape, 5) < 0.5
        keep[0, 0, :2] = True
        model = copy.deepcopy(self.model)
        result = getattr(mg.ops, name)(model(IDS) + torch.where(keep, 0, torch.nan), keep=keep)
        torch.testing.assert_close(
            result, getattr(torch, name)(self.reference(IDS)[keep], 0), rtol=1e-3, atol=1e-4
        )
        if result.requires_grad:
            result.backward()
            assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())

    @precondition(lambda self: not self.reference.gates())
    @rule(schedule=st.sampled_from([mg.schedules.SET, mg.schedules.RigL]), packs=st.booleans())
    def rewire_among(self, schedule, packs):
        """On a copy, since the reference's wiring is fixed."""
        frozen, pruned = (m["dense.weight"] for m in (self.reference.frozen, self.reference.pruned))
        pruned = pruned | (~frozen & (torch.rand(4, 4) < 0.5))
        if (frozen | pruned).all() or not (pruned & ~frozen).any():
            return
        model = mg.prune(mg.unpack(copy.deepcopy(self.model)), {"dense.weight": pruned})
        optimizer = new_optimizer((mg.pack(model) if packs else model).parameters())
        among = ~pruned | (torch.rand(4, 4) < 0.5)
        options = {"params": "dense.weight", "among": {"dense.weight": among}, "fraction": 0.9}
        rewiring = schedule(model, optimizer, end=99, every=1, **options)
        train(model, IDS, optimizer, 1)
        rewiring.step()
        now = mg.masks(model)["dense.weight"].pruned
        assert now[~among].all() and now.sum() == pruned.sum()
        assert not model.dense.weight[now].any()
        assert model.dense.weight[frozen & ~pruned].equal(self.model.dense.weight[frozen & ~pruned])

    @precondition(lambda self: not self.reference.gates())
    @rule(method=st.sampled_from(["admm", "sparsegpt", "wanda"]))
    def prune_oneshot(self, method):
        """On a copy, since the reference does not refit."""
        frozen, pruned = (m["dense.weight"] for m in (self.reference.frozen, self.reference.pruned))
        if (frozen.sum(1) > 2).any() or not self.model.embed(IDS).any():
            return
        model = mg.unpack(copy.deepcopy(self.model))
        mg.prune_oneshot(model, model, [IDS], 0.5, method, "dense.weight", progress=False)
        weight, now = model.dense.weight, mg.masks(model)["dense.weight"].pruned
        assert now.sum() >= 8 and now[pruned].all() and not weight[now].any()
        assert weight[frozen].equal(self.model.dense.weight[frozen])
        assert (weight <= self.reference.most["dense.weight"])[~frozen & ~now].all()

    @precondition(lambda self: not self.reference.gates())
    @rule(dead=st.integers(1, 2))
    def shrink(self, dead):
        """Of two layers behind the model, whose own units a norm or the outputs keep."""
        layers = nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 2))
        both = nn.Sequential(mg.unpack(copy.deepcopy(self.model)), layers)
        mg.prune(both.to(self.model.dense.bias.dtype), {"1.2.weight": mg.at[:, :dead]})
        expected = layers(self.reference(IDS.flip(0)))
        mg.shrink(both, IDS)
        assert layers[2].in_features <= 3 - dead  # Fewer if the model's outputs are constant.
        torch.testing.assert_close(both(IDS.flip(0)), expected, rtol=1e-4, atol=1e-4)

    @invariant()
    def matches_the_reference(self):
        reference = self.reference
        torch.testing.assert_close(self.model(IDS), reference(IDS), rtol=1e-4, atol=1e-4)
        expected = {
            name: mg.Masks(reference.frozen[name] & ~pruned, pruned)
            for name, pruned in reference.pruned.items()
            if pruned.any() or reference.frozen[name].any()
        }
        torch.testing.assert_close(mg.masks(self.model), expected)
        found = {name: most.double() for name, (_, most) in mg.bounds(self.model).items()}
        bounded = {
            name: reference.most[name] for name in NAMES if reference.most[name].isfinite().any()
        }
        torch.testing.assert_close(found, bounded)
        for name in NAMES:
            module, attribute = name.split(".")
            weight = getattr(getattr(self.model, module), attribute)
            torch.testing.assert_close(weight, reference.weight(name), rtol=1e-4, atol=1e-4)
            assert not weight[reference.pruned[name]].any()
        assert next(self.model.head.parameters()) is next(self.model.embed.parameters())


TestTogether = Together.TestCase
TestTogether.settings = settings(
    max_examples=500 if os.environ.get("MASKGRAD_LONG_RUN") else 25, stateful_step_count=40
)


@pytest.mark.parametrize("feature", ["prune", "gate", "pack", "masked", "bare", "schedule"])
def test_dropped_models_and_optimizers_are_freed(feature):
    def use():
        model = mg.freeze(mg.prune(Model(), {"*.weight": mg.at[0]}), {"*.weight": mg.at[1]})
        if feature == "gate":
            mg.add_gates(model, Gate)
        elif feature == "pack":
            mg.pack(model)
        elif feature == "bare":
            mg.freeze(model.dense.bias, mg.at[0])
        with mg.masked(model, {"dense.weight": torch.ones(4)} if feature == "masked" else {}):
            optimizer = train(model, IDS)
        if feature == "schedule":
            mg.schedules.RigL(
                mg.bake(model), optimizer, sparsity=0.5, end=9, every=3, params="dense.weight"
            )
        return [weakref.ref(thing) for thing in (optimizer, *model.modules(), *model.parameters())]

    references = use()
    gc.collect()
    assert not [reference() for reference in references if reference() is not None]
