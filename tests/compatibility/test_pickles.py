"""Pickles of release 0.1.0 load, and behave as they did in it."""

import pickle
import pickletools
import subprocess
import sys
import zipfile

import pytest
import torch

import maskgrad as mg
from tests.compatibility.pickles import USES
from tests.compatibility.results import DATA, assert_as_released
from tests.oracle import train

FIRST_IMPORT = """
import sys, torch
assert "maskgrad" not in sys.modules
stored = torch.load(sys.argv[1], weights_only=False)
from tests.compatibility.pickles import USES
from tests.compatibility.results import assert_as_released
assert_as_released(f"pickles/{sys.argv[2]}", USES[sys.argv[2]](stored))
"""


def load(name):
    return torch.load(DATA / "pickles" / f"{name}.pt", weights_only=False)


def paths_in(file):
    """Each class and function of the library that a file names, as "module name"."""
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        opcodes = pickletools.genops(archive.read(name))
    paths = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {path for path in paths if path.startswith("maskgrad")}


def pinned_paths():
    return (DATA / "pickle_paths.txt").read_text().splitlines()


def test_the_fixtures_name_exactly_the_listed_paths():
    files = list((DATA / "pickles").glob("*.pt"))
    assert {file.stem for file in files} == USES.keys()
    files.append(DATA.parent / "models-0.1.pt")
    assert sorted(set().union(*map(paths_in, files))) == pinned_paths()


def test_every_listed_path_resolves():
    for path in pinned_paths():
        module, name = path.split()
        assert callable(pickle.loads(f"c{module}\n{name}\n.".encode())), path


@pytest.mark.parametrize("name", USES)
def test_a_pickle_behaves_as_released(name):
    assert_as_released(f"pickles/{name}", USES[name](load(name)))


@pytest.mark.parametrize("name", ["masked", "bare"])
def test_unpickling_as_the_first_import_holds_elements_still(name):
    command = [sys.executable, "-c", FIRST_IMPORT, DATA / "pickles" / f"{name}.pt", name]
    subprocess.run(command, cwd=DATA.parents[2], check=True)


def test_pickles_of_the_first_release_load_and_train():
    stored = torch.load(DATA.parent / "models-0.1.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model(x), stored["output"])
    torch.testing.assert_close({k: tuple(v) for k, v in mg.masks(model).items()}, stored["masks"])
    assert mg.trainable(stored["bare"]).tolist() == [False, True]
    assert stored["table"](torch.tensor(1)).count_nonzero() == 1
    assert list(model[-1].input_names) == ["a", "b", "c", "d"]
    train(model, x)
    assert not any(layer.weight[0, 0] for layer in model[:3])
