"""What is saved comes back, in every form that a model can take, and `undo` takes it out again."""

import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import maskgrad as mg
from maskgrad.core.masks.tensors import coding
from tests.storage.models import Everything, bits, mask, snapshot, train

SCOPES = [None, "trainable", "masks"]


def test_a_full_file_restores_everything_on_another_model(path):
    saved, fresh = train(mask(Everything())), Everything(seed=1)
    mg.prune(fresh, {"*.bias": mg.at[0], "dense.weight": mg.at[3]})
    parameters, before = list(fresh.parameters()), snapshot(fresh)
    mg.save(saved, path)
    handle = mg.load(fresh, path)
    assert snapshot(fresh) == snapshot(saved)
    assert snapshot(train(fresh)) == snapshot(train(saved))
    assert list(map(id, fresh.parameters())) == list(map(id, parameters))
    assert fresh.head.weight is fresh.embed.weight
    handle.undo()
    assert snapshot(fresh) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tasks_swap_on_one_base(tmp_path, dtype):
    base = Everything().to(dtype)
    before, tasks = snapshot(base), {}
    for name, task in {
        "a": mask(copy.deepcopy(base)),
        "b": mg.train_only(copy.deepcopy(base), {"embed.weight": mg.at[-1], "scale": True}),
    }.items():
        tasks[name] = snapshot(train(task))
        mg.save(task, tmp_path / name, only="trainable")
    for name in "abba":
        with mg.load(base, tmp_path / name):
            assert snapshot(base) == tasks[name]
            train(base)
        assert snapshot(base) == before


def test_a_trainable_file_holds_no_frozen_value(path):
    model = mg.train_only(nn.Linear(3, 2), mg.at[1, 1:])
    mg.save(model, path, only="trainable")
    floats = {key: value for key, value in load_file(path).items() if value.is_floating_point()}
    assert list(floats) == ["weight.trainable"]
    assert floats["weight.trainable"].equal(model.weight[1, 1:])


def test_a_file_of_masks_changes_only_pruned_values(path):
    saved, fresh = mask(Everything()), Everything(seed=1)
    before = snapshot(fresh)
    mg.save(saved, path, only="masks")
    assert not any(tensor.is_floating_point() for tensor in load_file(path).values())
    with mg.load(fresh, path):
        assert snapshot(fresh) == snapshot(mask(Everything(seed=1)))
    assert snapshot(fresh) == before


@pytest.mark.filterwarnings("ignore:.*trained on another base")
@given(
    shape=st.lists(st.integers(0, 9), max_size=3),
    shares=st.tuples(*[st.sampled_from([0, 0.03, 0.5, 0.97, 1])] * 2),
    dtype=st.sampled_from(
        [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128]
    ),
    only=st.sampled_from(SCOPES),
    transposed=st.booleans(),
)
def test_any_parameter_against_a_selection_by_hand(
    tmp_path_factory, shape, shares, dtype, only, transposed
):
    def module():
        weight = torch.randn(shape, dtype=dtype)
        weight.view(-1)[:3] = torch.tensor([torch.nan, -0.0, torch.inf])[: weight.numel()]
        weight = weight.permute(*reversed(range(len(shape)))) if transposed and shape else weight
        return nn.ParameterDict({"w": nn.Parameter(weight)})

    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    saved, fresh = module(), module()
    frozen, pruned = (torch.rand(saved.w.shape) < share for share in shares)
    from_file = {None: torch.tensor(True), "trainable": ~frozen, "masks": torch.tensor(False)}[only]
    expected = torch.where(pruned, 0, torch.where(from_file, saved.w, fresh.w)).detach()
    before = snapshot(fresh)
    mg.save(mg.prune(mg.freeze(saved, {"w": frozen}), {"w": pruned}), path, only)
    with mg.load(fresh, path, any_base=True):
        assert bits(fresh.w.detach().contiguous()) == bits(expected.contiguous())
        assert snapshot(fresh)["w", "masks"] == snapshot(saved)["w", "masks"]
        assert mg.trainable(fresh.w).equal(~frozen & ~pruned)
    assert snapshot(fresh) == before


@given(st.sets(st.integers(0, 2**40) | st.sampled_from([0, 254, 255, 256, 510, 65535, 2**32 - 1])))
def test_gaps_decode_as_the_manual_says(positions):
    name, code = coding.encode_positions(torch.tensor(sorted(positions), dtype=torch.int64), 2**41)
    found, place = [], 0
    for number in code.tolist():
        place += number
        if number != torch.iinfo(code.dtype).max:
            found.append(place)
            place += 1
    assert (name, found) == ("gaps", sorted(positions))
    assert coding.decode_positions(name, code, 2**41, "x").tolist() == found


@pytest.mark.parametrize(
    ("share", "name", "most_bytes"),
    [
        (0.001, "gaps", 260),
        (0.1, "gaps", 10_300),
        (0.5, "bits", 12_500),
        (0.999, "complement", 260),
    ],
)
def test_the_smaller_coding_is_chosen(share, name, most_bytes):
    chosen = torch.rand(100, 1000) < share
    used, code = coding.encode_mask(chosen)
    assert used == name and code.nbytes <= most_bytes
    assert coding.decode_mask(used, code, (100, 1000), "x").equal(chosen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_pruned_by_nine_tenths_takes_under_sixteen_percent(path, dtype, is_sparse):
    model, keep = nn.Linear(1000, 500, dtype=dtype), torch.rand(500, 1000) < 0.1
    dense = sum(parameter.nbytes for parameter in model.parameters())
    mg.save(mg.SparseLinear.from_dense(model, keep) if is_sparse else mg.prune(model, ~keep), path)
    assert path.stat().st_size < 0.16 * dense


def test_a_huge_sparse_layer_needs_nothing_of_dense_size(path):
    def layer():
        return mg.SparseLinear(
            10**6, 10**6, mg.at[tuple(torch.randint(10**6, (2, 50)))], bias=False
        )

    saved, fresh = layer(), layer()
    before = snapshot(fresh)
    mg.save(mg.freeze(saved, {"values": mg.at[:9]}), path)
    with mg.load(fresh, path):
        assert snapshot(fresh) == snapshot(saved)
    assert snapshot(fresh) == before


def test_values_stay_on_their_connections_when_the_pattern_changes(path):
    base = mg.SparseLinear(3, 2, mg.at[[0, 1, 1], [2, 0, 1]])
    task = mg.freeze(copy.deepcopy(base), mg.at[1, 0])
    task.rewire(mg.at[[1, 1, 1], [0, 1, 2]])
    before = snapshot(base)
    for only in ("trainable", "masks"):
        mg.save(task, path, only=only)
        with mg.load(base, path):
            assert snapshot(base) == snapshot(task)
            base.rewire(mg.at[[0, 0, 1], [0, 1, 0]])
        assert snapshot(base) == before
    mg.save(task, path, only="trainable")
    with pytest.raises(mg.MaskError, match="lacks connections that are frozen in the file"):
        mg.load(mg.SparseLinear(3, 2, mg.at[0]), path)


def test_edge_names_come_with_the_file_and_must_agree(path):
    saved = Everything().sparse
    mg.save(saved, path)
    nameless = mg.SparseLinear(4, 4, mg.at[:2, :3])
    with mg.load(nameless, path):
        assert str(nameless.edges()) == str(saved.edges())
    assert nameless.input_names is None
    other = mg.Connections(inputs=list("abceab"), outputs=list("wxyzzy"))
    with pytest.raises(mg.MaskError, match="other inputs"):
        mg.load(mg.SparseLinear.from_connections(other), path)


def test_sparse_embedding(path):
    saved, fresh = (mg.SparseEmbedding(5, (2, 3), keep=mg.at[row]) for row in (0, 4))
    mg.save(saved, path)
    mg.load(fresh, path)
    assert fresh(torch.arange(5)).equal(saved(torch.arange(5)))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrappers_do_not_enter_the_names(path, wrap):
    saved = mask(Everything())
    for source, wrap_fresh in ((wrap(saved), False), (saved, True)):
        fresh = Everything(seed=1)
        mg.save(source, path)
        mg.load(wrap(fresh) if wrap_fresh else fresh, path)
        assert snapshot(fresh) == snapshot(saved)


class Awkward(nn.Module):
    """A child named like a wrapper's, shared buffers, an integer parameter and extra state."""

    def __init__(self, seed):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2))
        self.module = nn.Linear(2, 2)
        self.codes = nn.Parameter(torch.tensor([seed, 1]), requires_grad=False)
        self.register_buffer("first", torch.randn(4))
        self.register_buffer("second", self.first[1:])
        self.notes = {"seed": seed}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_an_awkward_module(path):
    saved, fresh = mg.prune(Awkward(1), {"module.weight": mg.at[0]}), Awkward(2)
    mg.save(saved, path)
    with mg.load(fresh, path):
        assert str(fresh.state_dict()) == str(saved.state_dict())
    assert fresh.notes == {"seed": 2}
    saved.notes = {"seed": (1, 2)}
    with pytest.raises(mg.MaskError, match=r"_extra_state.*JSON"):
        mg.save(saved, path)


def test_bake_still_knows_who_turned_a_flag_off(path):
    saved, fresh = mg.freeze(nn.Linear(2, 2), {"weight": True}), nn.Linear(2, 2)
    saved.bias.requires_grad_(False)
    mg.save(saved, path)
    mg.load(fresh, path)
    assert [p.requires_grad for p in mg.bake(fresh).parameters()] == [True, False]


def test_floats_are_cast_to_the_model(path):
    saved, fresh = mask(Everything()), Everything(seed=1).double()
    mg.save(saved, path)
    mg.load(fresh, path)
    assert snapshot(fresh) == snapshot(saved.double())


def test_undo_goes_last_in_first_out(path):
    mg.save(mask(Everything(seed=1)), path)
    model = Everything()
    before = snapshot(model)
    first, second = mg.load(model, path), mg.load(model, path)
    with pytest.raises(mg.MaskError, match="Undo that load first"):
        first.undo()
    second.undo()
    mg.load(model, path)
    first.undo()
    assert snapshot(model) == before
    after = snapshot(train(model))
    first.undo()
    assert snapshot(model) == after


def test_undo_refuses_a_model_that_has_changed_form(path):
    mg.save(mask(Everything(seed=1)), path)
    model = Everything()
    handle = mg.load(model, path)
    before = snapshot(mg.remove_gates(model))
    with pytest.raises(mg.MaskError, match="has been removed"):
        handle.undo()
    assert snapshot(model) == before


def test_a_file_of_format_1_still_loads():
    model = Everything(seed=1)
    mg.load(model, Path(__file__).with_name("format-1.safetensors"))
    expected = mask(Everything())
    for parameter in expected.parameters():
        parameter.data = torch.arange(1.0, parameter.numel() + 1).view_as(parameter)
    with pytest.warns(mg.MaskWarning):
        assert snapshot(model) == snapshot(expected)
