"""A bad file, a bad argument or a failing disk changes neither the model nor an earlier file."""

import json
import os
import random
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import maskgrad as mg
from maskgrad.storage.container import checksum
from tests.storage.models import Everything, mask, snapshot, train

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits and links")


def assert_refused(model, path, match=None):
    before = snapshot(model)
    with pytest.raises(mg.MaskError, match=match) as caught:
        mg.load(model, path)
    assert str(path) in str(caught.value)
    assert snapshot(model) == before


def test_seeded_damage_is_refused_or_harmless(path):
    saved, model, chance = train(mask(Everything())), Everything(seed=1), random.Random(0)
    mg.save(saved, path)
    good, before = path.read_bytes(), snapshot(model)
    header_end = 8 + int.from_bytes(good[:8], "little")
    damaged = [good[:length] for length in (0, 7, 8, header_end - 1, header_end, len(good) - 1)]
    damaged += [good + b"\0", *(good[: chance.randrange(len(good))] for _ in range(20))]
    damaged += [(2**power).to_bytes(8, "little") + good[8:] for power in (1, 20, 40, 63)]
    digits = [place for place in range(8, header_end) if good[place : place + 1].isdigit()]
    for places, count in ((range(header_end), 200), (digits, 100), (range(len(good)), 40)):
        for place in chance.sample(places, count):
            changed = good[place] ^ (1 << chance.randrange(2 if places is digits else 8))
            damaged.append(good[:place] + bytes([changed]) + good[place + 1 :])
    harmless = 0
    for content in damaged:
        path.write_bytes(content)
        try:
            with mg.load(model, path):
                harmless += 1
                assert snapshot(model) == snapshot(saved)
        except mg.MaskError:
            pass
        assert snapshot(model) == before
    assert harmless < 5


def rewrite(path, edit):
    """Change a file as a faulty writer would, with a checksum that is right."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    manifest = json.loads(metadata["maskgrad.manifest"])
    edit(manifest, {entry["names"][0]: entry for entry in manifest["parameters"]}, tensors)
    text = metadata["maskgrad.manifest"] = json.dumps(manifest)
    save_file(tensors, path, {**metadata, "maskgrad.crc32": checksum(text, tensors)})


def with_gaps(*gaps):
    def edit(manifest, entries, tensors):
        entries["dense.weight"]["frozen"] = "gaps"
        tensors["dense.weight.frozen"] = torch.tensor(gaps)

    return edit


def with_tensor(key, tensor):
    return lambda manifest, entries, tensors: tensors.update({key: tensor})


def with_field(name, **fields):
    return lambda manifest, entries, tensors: entries.get(name, manifest).update(fields)


INCONSISTENCIES = {
    "a huge shape": (with_field("dense.weight", shape=[2**40, 2**40]), "expected a weight of"),
    "a shape of text": (with_field("dense.weight", shape="4x4"), "shape='4x4'"),
    "an unknown coding": (with_field("dense.weight", pruned="runs"), "pruned='runs'"),
    "an unknown field": (with_field("scale", colour=1), "expected the fields"),
    "no names": (with_field("scale", names=[]), "names="),
    "a name twice": (with_field("scale", names=["scale", "dense.bias"]), "twice"),
    "another scope": (with_field(None, scope="trainable"), "lacks the tensor"),
    "false complex": (with_field(None, complex=["scale"]), "listed as complex"),
    "a missing mask": (with_field("scale", frozen="bits"), "lacks the tensor 'scale.frozen'"),
    "a spare tensor": (with_tensor("x", torch.ones(1)), "does not account for"),
    "few values": (with_tensor("dense.weight.unpruned", torch.ones(3)), r"expected \(12,\)"),
    "integer values": (with_tensor("scale", torch.tensor(1)), "is torch.int64"),
    "few bits": (with_tensor("dense.weight.pruned", torch.ones(1).byte()), "16 bits"),
    "more edges": (with_tensor("sparse.values.pattern", torch.full((2,), 255).byte()), "16 conn"),
    "damaged names": (with_tensor("sparse.values.names", torch.ones(3).byte()), "names"),
    "a late misfit": (with_tensor("norm.running_var", torch.ones(9)), "size mismatch"),
    "a gap past the end": (with_gaps(16), "within 16"),
    "a negative gap": (with_gaps(3, -2), "within 16"),
    "gaps that overflow": (with_gaps(2**63 - 1, 2**63 - 1, 5), "within 16"),
    "gaps of floats": (with_gaps(1.0), "list of gaps"),
}


@pytest.mark.parametrize("case", INCONSISTENCIES)
def test_an_inconsistent_file(path, case):
    edit, message = INCONSISTENCIES[case]
    mg.save(train(mask(Everything())), path)
    rewrite(path, edit)
    model = train(mg.prune(Everything(seed=1), {"*.bias": mg.at[0]}))
    gradient = model.dense.weight.grad.clone()
    assert_refused(model, path, message)
    assert model.dense.weight.grad.equal(gradient)


def test_files_of_other_kinds(path):
    model = nn.Linear(2, 2)
    assert_refused(model, path, "no such file")
    assert_refused(model, path.parent, "is a folder")
    save_file(model.state_dict(), path, {"maskgrad.format": "4"})
    assert_refused(model, path, "format '4'.*Upgrade")
    save_file(model.state_dict(), path)
    assert_refused(model, path, "load_state_dict")
    torch.save(model.state_dict(), path)
    assert_refused(model, path, "cannot be read as safetensors")


@pytest.mark.parametrize("only", [None, "trainable", "masks"])
def test_a_model_that_does_not_fit(path, only):
    mg.save(mask(Everything()), path, only)
    assert_refused(mg.remove_gates(Everything()), path, "gate_of_weight.scores' only in the file")
    model = Everything()
    model.extra = nn.Linear(1, 1)
    assert_refused(model, path, "'extra.weight' only in the model")
    model = Everything()
    model.dense = nn.Linear(4, 5)
    assert_refused(model, path, r"dense.weight: is a weight of shape \(4, 4\).*\(5, 4\)")
    model = Everything()
    model.gated.bias = model.dense.bias
    assert_refused(model, path, "tied in the model, but separate in the file")


def test_another_class_of_gate_is_refused(path):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    mg.add_gates(saved, mg.gates.HardConcrete)
    mg.add_gates(fresh, mg.gates.Bernoulli)
    mg.save(saved, path)
    assert_refused(fresh, path, "'HardConcrete', but has 'Bernoulli'")


def test_an_interrupted_load_is_rolled_back(path):
    mg.save(train(mask(Everything())), path)
    model = Everything(seed=1)
    before = snapshot(model)

    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    handle = model.gated.register_load_state_dict_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        mg.load(model, path)
    assert snapshot(model) == before


def test_bad_arguments(path):
    model = nn.Linear(2, 2)
    for arguments, message in [
        ((model.state_dict(), path), "expected a torch.nn.Module"),
        ((model, 3), "name of a file"),
        ((model, path, "frozen"), "only: got 'frozen'"),
        ((model, path.parent), "is a folder"),
        ((model, path / "absent" / "file"), "folder that exists"),
        ((nn.Linear(2, 2, device="meta"), path), "meta device"),
        ((nn.LazyLinear(2), path), "no shape yet"),
    ]:
        with pytest.raises(mg.MaskError, match=message):
            mg.save(*arguments)
    assert not list(path.parent.iterdir())
    mg.save(model, path)
    with pytest.raises(mg.MaskError, match="to_empty"):
        mg.load(nn.Linear(2, 2, device="meta"), path)


@posix
def test_a_save_keeps_links_and_permissions(path):
    mg.save(nn.Linear(2, 2), path)
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    mg.save(nn.Linear(3, 3), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert load_file(path)["bias"].shape == (3,)


# Past a limit on file size a write fails as on a full disk, or by default kills the process.
_SAVE_PAST_THE_LIMIT = """
import os, resource, signal, sys, torch, maskgrad as mg
model = torch.nn.Linear(300, 300)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
try:
    mg.save(model, sys.argv[1])
except mg.MaskError as error:
    print(error, os.listdir(os.path.dirname(sys.argv[1])), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
mg.save(model, sys.argv[1])
"""


@posix
def test_a_full_disk_and_a_killed_save_leave_the_earlier_file(path):
    mg.save(nn.Linear(2, 2), path)
    earlier = path.read_bytes()
    command = [sys.executable, "-c", _SAVE_PAST_THE_LIMIT, str(path)]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "could not be written" in result.stdout and "['model.safetensors']" in result.stdout
    assert result.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == earlier


def test_a_sparse_layer_of_another_size_or_with_names(tmp_path):
    path = tmp_path / "layer.safetensors"
    mg.save(mg.SparseLinear(2, 2, torch.eye(2)), path)
    with pytest.raises(mg.MaskError, match="2 connections in the file"):
        mg.load(mg.SparseLinear(2, 2, True), path)
    edges = mg.Connections(inputs=["a", "b"], outputs=["x", "y"])
    with pytest.raises(mg.MaskError, match="no names in the file"):
        mg.load(mg.SparseLinear.from_connections(edges), path)
