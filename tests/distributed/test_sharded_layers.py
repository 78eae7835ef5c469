"""Packed, gated and sparse layers under FSDP2 on two ranks, against the same in one process."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from maskgrad.core.distributed import local, whole
from maskgrad.layers.packing.packed_weight import PackedWeight
from tests.distributed.twins import OPTIMIZERS, Net, Twin, draw_masks, loss_of, shard, train

TOKENS = torch.arange(7)
PACKED = ["frozen", "pruned", "both"]
KINDS = [*PACKED, "gated", "packed and gated", "sparse", "packed sparse"]
CLOSE = {"atol": 1e-5, "rtol": 1e-4}


def held(kind, seed=0, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = Net()
    frozen, pruned = draw_masks(model, 1, 0.6), draw_masks(model, 2)
    if "sparse" in kind:
        model.inner = mg.SparseLinear(5, 9, ~pruned["inner.weight"], device=device)
        return mg.freeze(model, {"inner.weight": mg.at[:4]})
    if kind != "pruned":
        mg.freeze(model, frozen)
    return model if kind == "frozen" else mg.prune(model, pruned)


def build(kind, seed=0, device="cpu"):
    model = held(kind, seed, device)
    if kind not in ("gated", "sparse"):
        mg.pack(model)
    if "gated" in kind:
        mg.add_gates(model, lambda weight: mg.gates.TopK(weight, 0.8))
    return model


def trained(model, steps=range(3), *, split=True, optimizer=None):
    train(model, optimizer or OPTIMIZERS["adamw"](model.parameters()), steps, split=split)
    return model


def whole_state(model):
    return {key: whole(tensor).clone() for key, tensor in model.state_dict().items()}


def assert_same(model, reference):
    assert_close(whole_state(model), whole_state(reference), **CLOSE)
    with torch.no_grad():
        assert_close(model(TOKENS), reference(TOKENS), **CLOSE)
    for each in (model, reference):
        each.state_dict()  # The root module has kept its gathered parameters.


def matches_one_process(kind, reshard):
    model = trained(shard(build(kind), reshard_after_forward=reshard))
    reference = trained(build(kind), split=False)
    assert_same(model, reference)
    assert_close(whole(model.outer.weight), reference.outer.weight, **CLOSE)
    assert_close(mg.masks(model), mg.masks(reference))
    assert mg.summary(model).trainable == mg.summary(reference).trainable


@pytest.mark.parametrize(("kind", "reshard"), [(kind, True) for kind in KINDS] + [("both", False)])
def test_two_ranks_match_one_process(ranks, kind, reshard):
    ranks.run(matches_one_process, kind, reshard)


def matches_masks_by_hand():
    torch.manual_seed(0)
    twin = Twin(Net())
    twin.mask(draw_masks(twin.model, 1, 0.6), draw_masks(twin.model, 2))
    before = copy.deepcopy(twin.model.state_dict())
    # This turns on the flag of the base too.
    state = whole_state(trained(shard(build("both")).requires_grad_(True)))
    twin.train(range(3))
    for name, is_held in twin.held.items():
        assert_close(state[name], twin.model.get_parameter(name).detach(), **CLOSE)
        assert state[name][is_held].equal(before[name][is_held])


def test_a_packed_model_matches_masks_by_hand(ranks):
    ranks.run(matches_masks_by_hand)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.inner, self.outer = nn.Embedding(7, 6), nn.Conv1d(6, 6, 1), nn.GRU(6, 6)
        self.block, self.head = nn.TransformerEncoderLayer(6, 2, 8, dropout=0), nn.Linear(6, 7)

    def forward(self, tokens):
        x = checkpoint(self.inner, self.embed(tokens)[..., None], use_reentrant=False)
        return self.head(self.block(self.outer(x.permute(2, 0, 1))[0]))[0]


def other_layers_and_options(verb):
    model = Mixed()
    model, reference = mg.pack(verb(model, draw_masks(model, 0))), copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    for module in (model.inner, model.outer, model.block, model):
        fully_shard(module, mesh=mesh)
    for each, split in ((model, True), (reference, False)):
        trained(each, split=split, optimizer=OPTIMIZERS["sgd"](each.parameters()))
    assert_same(model, reference)
    options = states.StateDictOptions(ignore_frozen_params=True)
    assert "inner.weight" not in states.get_model_state_dict(model, options=options)


@pytest.mark.parametrize("verb", [mg.freeze, mg.prune])
def test_other_layers_on_a_hybrid_mesh_with_checkpointing(ranks, verb):
    ranks.run(other_layers_and_options, verb)


def an_ignored_weight_stays_as_it_is():
    model = build("frozen")
    shard(model, ignored_params={model.inner.weight_values})
    assert type(model.inner.weight_base) is torch.Tensor
    assert_same(model, build("frozen"))


def test_an_ignored_weight_stays_as_it_is(ranks):
    ranks.run(an_ignored_weight_stays_as_it_is)


def bounds_hold():
    model, reference = (mg.pack(mg.bound(held("frozen"), max=0.1)) for _ in range(2))
    assert_same(trained(shard(model)), trained(reference, split=False))
    assert whole(model.inner.weight_values).max() <= 0.1


def test_bounds_hold_on_sharded_values(ranks):
    ranks.run(bounds_hold)


def bytes_of(tensors):
    storages = [local(tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def each_rank_holds_half():
    model = nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in range(3)))
    dense = bytes_of(model.parameters())
    mg.pack(mg.train_only(model, draw_masks(model, 0, 0.01)))
    trainable, mesh = 4 * mg.summary(model).trainable, init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    with mock.patch.object(PackedWeight, "read", side_effect=AssertionError("a dense copy")):
        model(torch.ones(2, 200)).sum().backward()
    optimizer.step()
    assert 0.5 <= bytes_of([*model.parameters(), *model.buffers()]) / dense < 0.52
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert bytes_of(gradients) / trainable == pytest.approx(0.5, abs=0.01)
    moments = [each for state in optimizer.state.values() for each in state.values()]
    assert bytes_of(moments) / trainable == pytest.approx(1, abs=0.02)


def test_each_rank_holds_half_of_the_base_and_of_the_trainable_state(ranks):
    ranks.run(each_rank_holds_half)


def mixed_precision(kind):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, rounded = shard(build(kind), mp_policy=policy), build(kind).bfloat16()
    assert model(TOKENS).dtype == torch.bfloat16
    for each, split in ((model, True), (rounded, False)):
        loss_of(each, 0, split=split).backward()
    for name, parameter in rounded.named_parameters():
        if parameter.requires_grad:
            found = whole(dict(model.named_parameters())[name].grad)
            assert_close(found, parameter.grad.float(), atol=0.02, rtol=0.05)
    before, masks = whole_state(model), mg.masks(model)
    after = whole_state(trained(model))
    for name, (frozen, _) in masks.items():
        assert name not in before or after[name][frozen].equal(before[name][frozen])


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_precision(ranks, kind):
    ranks.run(mixed_precision, kind)


def precise_values_over_a_bfloat16_base():
    model = shard(mg.pack(held("frozen").bfloat16(), dtype=torch.float32))
    parameters = dict(trained(model).named_parameters())
    assert parameters["inner.weight"].dtype == model(TOKENS).dtype == torch.bfloat16
    assert parameters["inner.weight_values"].grad.dtype == torch.float32


def test_precise_values_over_a_bfloat16_base(ranks):
    ranks.run(precise_values_over_a_bfloat16_base)


def starts_on_the_meta_device(kind, folder):
    reference = build(kind)
    sources = [reference, held(kind)] if kind in PACKED else [reference]

    def empty():
        return shard(build(kind, device="meta")).to_empty(device="cpu")

    for number, source in enumerate(sources):
        for broadcast in (False, True):
            state = {} if broadcast and dist.get_rank() else dict(source.state_dict())
            options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
            states.set_model_state_dict(model := empty(), state, options=options)
            assert_same(model, reference)
        if not dist.get_rank():
            mg.save(source, folder / f"{number}.safetensors")
        dist.barrier()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*expected after initialising a pruned model")
            mg.load(model := empty(), folder / f"{number}.safetensors")
        assert_same(model, reference)
    assert_same(trained(model), trained(reference, split=False))


@pytest.mark.parametrize("kind", ["pruned", "both", "gated", "sparse"])
def test_a_model_from_the_meta_device_takes_packed_and_dense_weights(ranks, kind, tmp_path):
    ranks.run(starts_on_the_meta_device, kind, tmp_path)


def gates_start_again():
    for gate in (mg.gates.HardConcrete, mg.gates.Bernoulli, mg.gates.Threshold, mg.gates.TopK):
        model, reference = held("frozen", device="meta"), held("frozen")
        gates, _ = (mg.add_gates(each, gate) for each in (model, reference))
        shard(model).to_empty(device="cpu")
        for each in gates.values():
            each.reset_parameters()
        state = whole_state(model)
        for key, expected in reference.state_dict().items():
            if "gate" in key and (gate is not mg.gates.TopK or key.endswith("kept")):
                assert state[key].equal(expected)


def test_gates_start_again_after_to_empty(ranks):
    ranks.run(gates_start_again)


def resumes(kind, folder):
    model, fresh = shard(build(kind)), shard(build(kind, seed=1))
    optimizer, other = (OPTIMIZERS["adamw"](each.parameters()) for each in (model, fresh))
    trained(model, optimizer=optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    state = state_of(fresh, other)
    dcp.load(state, checkpoint_id=folder)
    assert_same(fresh, model)
    states.set_state_dict(
        fresh, other, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same(trained(fresh, optimizer=other), trained(model, optimizer=optimizer))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))


@pytest.mark.parametrize("kind", ["pruned", "both", "packed and gated", "sparse"])
def test_a_distributed_checkpoint_resumes(ranks, kind, tmp_path):
    ranks.run(resumes, kind, tmp_path)


def saves_and_loads(kind, folder):
    model = trained(shard(build(kind)))
    for only in (None, "trainable"):
        mg.save(model, path := folder / f"{only}.safetensors", only=only)
        mg.load(plain := build(kind), path)
        assert_same(plain, model)
        with mg.load(fresh := shard(build(kind)), path):
            assert_same(fresh, model)
        assert_same(fresh, build(kind))


@pytest.mark.parametrize("kind", ["frozen", "pruned", "both", "gated", "packed sparse"])
def test_save_and_load(ranks, kind, tmp_path):
    ranks.run(saves_and_loads, kind, tmp_path)


def penalty_and_bake():
    model, reference = held("frozen"), held("frozen")
    for each, split in ((model, True), (reference, False)):
        mg.add_gates(each.eval(), lambda weight: mg.gates.HardConcrete(weight, init=0.5))
        optimizer = OPTIMIZERS["sgd"]((shard(each) if split else each).parameters())
        for step in range(3):
            optimizer.zero_grad()
            with mg.fixed_draw(each):
                (loss_of(each, step, split=split) + 0.1 * mg.penalty(each)).backward()
            optimizer.step()
    assert_same(model, reference)
    assert_close(model.inner.weight, reference.inner.weight, **CLOSE)
    assert_same(trained(mg.bake(model)), trained(mg.bake(reference), split=False))


def test_penalty_and_bake(ranks):
    ranks.run(penalty_and_bake)


def rewires(kind):
    model, reference = shard(build(kind)), build(kind)
    for each, split in ((model, True), (reference, False)):
        optimizer = OPTIMIZERS["adamw"](each.parameters())
        schedule = mg.schedules.SET(each, optimizer, every=1, params="inner.weight", seed=0)
        for step in range(3):
            train(each, optimizer, [step], split=split)
            schedule.step()
    assert_same(model, reference)
    assert states.get_model_state_dict(model).keys() == reference.state_dict().keys()


@pytest.mark.parametrize("kind", ["sparse", "pruned", "both"])
def test_set_rewires_shards(ranks, kind):
    ranks.run(rewires, kind)


def refusals():
    for verb in (mg.unpack, mg.bake):
        with pytest.raises(mg.MaskError, match="sharded"):
            verb(model := shard(build("both")))
        assert_same(model, build("both"))
    mesh, keep = init_device_mesh("cpu", (2,)), mg.at[dist.get_rank()]
    for layer in (mg.SparseLinear(2, 2, keep), mg.pack(mg.freeze(nn.Linear(2, 2), keep))):
        with pytest.raises(mg.MaskError, match="ranks passed different"):
            fully_shard(layer, mesh=mesh)
    for kind in ("frozen", "gated"):
        for style in (ColwiseParallel(), RowwiseParallel()):
            with pytest.raises(mg.MaskError, match="tensor parallelism"):
                parallelize_module(model := build(kind), mesh, {"inner": style})
            assert_same(model, build(kind))


def test_refusals(ranks):
    ranks.run(refusals)


def tensor_parallel(order):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    reference, x = copy.deepcopy(model), torch.randn(5, 4)
    frozen, pruned = draw_masks(model, 1), draw_masks(model, 2)
    mesh, plan = init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    steps = [
        lambda m: mg.prune(mg.freeze(m, frozen), pruned),
        lambda m: parallelize_module(m, mesh, plan),
    ]
    for step in steps[::order]:
        step(model)
    for each in (model, steps[0](reference)):
        optimizer = OPTIMIZERS["adamw"](each.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            each(x).square().sum().backward()
            optimizer.step()
    assert_close(whole_state(model), whole_state(reference), **CLOSE)
    for own, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(own.grad), theirs.grad, **CLOSE)


@pytest.mark.parametrize("order", [1, -1])
def test_masks_hold_under_tensor_parallelism(ranks, order):
    ranks.run(tensor_parallel, order)
