"""Files saved with `only="trainable"`: switching between them, and knowing their base."""

import copy
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import maskgrad as mg
from tests.storage.models import Everything, mask, snapshot, train


def layers(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))


def save_task(base, rows, path):
    task = mg.train_only(copy.deepcopy(base), {"0.weight": mg.at[rows]})
    task[0].weight.data[rows] += mg.trainable(task[0].weight)[rows]
    task[1].running_mean += 1
    mg.save(task, path, only="trainable")
    return task


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("only", [None, "trainable", "masks"])
def test_redo_brings_back_what_undo_took_out(path, only, is_packed):
    mg.save(train(mask(Everything())), path, only)
    model = mg.pack(mask(Everything())) if is_packed else Everything()
    before, handle = snapshot(model), mg.load(model, path)
    path.unlink()
    for _ in range(2):
        loaded = snapshot(model if only == "masks" else train(model))
        twin = copy.deepcopy(model)
        handle.undo()
        assert snapshot(model) == before
        handle.redo()
        handle.redo()
        assert snapshot(model) == loaded
        assert only == "masks" or snapshot(train(model)) == snapshot(train(twin))


class Largest(TorchDispatchMode):
    """The most elements that an operation other than a view or an indexing has met."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or re.search("index|::scatter", op.name())):
            sizes = [each.numel() for each in args if isinstance(each, torch.Tensor)]
            self.elements = max([self.elements, *sizes])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("is_pruned", [False, True])
def test_switching_passes_over_no_weight(tmp_path, is_pruned):
    base = mg.prune(layers(64), {"[02].weight": mg.at[:, :9]}) if is_pruned else layers(64)
    tasks, handles = [], []
    for row in range(2):
        tasks.append(snapshot(save_task(base, row, tmp_path / str(row))))
        with mg.load(base, tmp_path / str(row)) as handle:
            handles.append(handle)
    before = snapshot(base)
    for row in (0, 1, 0):
        with Largest() as largest:
            handles[row].redo()
        assert snapshot(base) == tasks[row]
        with largest:
            handles[row].undo()
        assert snapshot(base) == before and largest.elements <= 64


def test_switching_follows_a_model_that_changes_in_between(path):
    task = save_task(base := layers(), 0, path)
    handle = mg.load(base, path)
    for change in (
        nn.Module.float,
        lambda m: m.__setitem__(0, copy.deepcopy(m[0])),
        nn.Module.double,
    ):
        handle.undo()
        assert mg.masks(base) == {}
        change(base)
        handle.redo()
        assert snapshot(base) == snapshot(task.to(base[0].weight.dtype))
    handle.undo()
    mg.pack(mg.prune(base, {"0.weight": mg.at[1]}))
    with pytest.raises(mg.MaskError, match="packed"):
        handle.redo()


@pytest.mark.parametrize("when", ["before the load", "before the redo"])
def test_pruned_wins_over_a_task(path, when):
    base, where = layers(), {"0.weight": mg.at[:, :4], "2.weight": mg.at[1]}
    expected = mg.prune(save_task(base, 0, path), where)
    if when == "before the load":
        before = snapshot(mg.prune(base, where))
        handle = mg.load(base, path)
    else:
        (handle := mg.load(base, path)).undo()
        before = snapshot(mg.prune(base, where))
        handle.redo()
    assert snapshot(base) == snapshot(expected)
    handle.undo()
    assert snapshot(base) == before


def test_a_task_loads_on_a_base_that_was_pruned_and_packed_elsewhere(path):
    base, where = layers(), {"2.weight": mg.at[:, :8]}
    expected = mg.prune(save_task(base, 0, path), where)
    mg.load(mg.pack(mg.prune(base, where)), path)
    assert snapshot(mg.unpack(base)) == snapshot(expected)


@pytest.mark.parametrize("only", [None, "masks"])
def test_other_files_replace_the_masks(path, only):
    mg.save(layers(), path, only)
    mg.load(model := mg.prune(layers(), {"0.weight": mg.at[0]}), path)
    assert mg.summary(model).pruned == 0


def test_one_other_frozen_bit_is_another_base(path):
    save_task(base := layers(), 0, path)
    base[0].weight.data[0] = 7
    mg.load(base, path).undo()
    base[0].weight.data.view(torch.int32)[5, 5] ^= 1
    before = snapshot(base)
    with pytest.raises(mg.MaskError, match=r"another base.* 0\.weight differ"):
        mg.load(base, path)
    assert snapshot(base) == before


@pytest.mark.parametrize(
    "change", [nn.Module.bfloat16, nn.Module.half, lambda m: mg.prune(m, {"*": mg.at[:5]})]
)
def test_a_cast_or_pruned_base_is_still_told_from_another(path, change):
    save_task(layers(), 0, path)
    mg.load(change(layers()), path)
    other = layers()
    other[2].reset_parameters()
    with pytest.raises(mg.MaskError, match="another base"):
        mg.load(change(other), path)


@pytest.mark.parametrize("keeps_handle", [False, True])
@pytest.mark.parametrize("by", ["load", "redo"])
def test_a_task_is_refused_while_another_is_in(tmp_path, by, keeps_handle):
    base = layers()
    for row, name in enumerate(["first", "second"]):
        save_task(base, row, tmp_path / name)
    (second := mg.load(base, tmp_path / "second")).undo()
    first = mg.load(base, tmp_path / "first")
    if not keeps_handle:
        del first
    with pytest.raises(mg.MaskError, match="first, which is still in" if keeps_handle else None):
        second.redo() if by == "redo" else mg.load(base, tmp_path / "second")


@pytest.mark.parametrize("record", [None, "[", "[]", '{"0.weight":["float32",1,[]]}'])
def test_the_record_of_the_base_is_optional(path, record):
    task = save_task(base := layers(), 0, path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata.pop("maskgrad.base") and metadata["maskgrad.format"] == "1"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    if record is None:
        save_file(tensors, path, metadata)
        mg.load(base, path)
    else:
        save_file(tensors, path, {**metadata, "maskgrad.base": record})
        with pytest.raises(mg.MaskError, match="damaged"):
            mg.load(base, path)
        mg.load(base, path, any_base=True)
    assert snapshot(base) == snapshot(task)


@pytest.mark.parametrize("only", [None, "trainable", "masks"])
def test_small_pieces_give_the_same_file_and_model(tmp_path, monkeypatch, only):
    def build():
        torch.manual_seed(0)
        return nn.Conv2d(5, 6, 3).to(memory_format=torch.channels_last)

    saved, fresh = build(), build()
    frozen, pruned = torch.rand(2, *saved.weight.shape)
    mg.prune(mg.freeze(saved, {"weight": frozen < 0.95}), {"weight": pruned < 0.05})
    mg.save(saved, tmp_path / "whole", only)
    for module in ("storage.pieces", "core.masks.tensors.coding"):
        monkeypatch.setattr(f"maskgrad.{module}._PIECE_ELEMENTS", 7)
    mg.save(saved, tmp_path / "pieces", only)
    assert (tmp_path / "pieces").read_bytes() == (tmp_path / "whole").read_bytes()
    with mg.load(fresh, tmp_path / "pieces"):
        assert snapshot(fresh) == snapshot(saved)
    assert snapshot(fresh) == snapshot(build())
