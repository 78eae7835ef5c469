"""Pickles of each release load, and behave as they did in it."""

import pickle
import pickletools
import subprocess
import sys
import zipfile

import pytest
import torch

import maskgrad as mg
from tests.compatibility.pickles import USES
from tests.compatibility.results import DATA, RELEASES, assert_as_released, stored
from tests.oracle import train

FIRST_IMPORT = """
import sys, torch
assert "maskgrad" not in sys.modules
stored = torch.load(sys.argv[1], weights_only=False)
from tests.compatibility.pickles import USES
from tests.compatibility.results import assert_as_released
assert_as_released(sys.argv[3], f"pickles/{sys.argv[2]}", USES[sys.argv[2]](stored))
"""


def load(release, name):
    return torch.load(DATA / release / "pickles" / f"{name}.pt", weights_only=False)


def paths_in(file):
    """Each class and function of the library that a file names, as "module name"."""
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        opcodes = pickletools.genops(archive.read(name))
    paths = {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {path for path in paths if path.startswith("maskgrad")}


def pinned_paths(release):
    return (DATA / release / "pickle_paths.txt").read_text().splitlines()


@pytest.mark.parametrize("release", RELEASES)
def test_the_fixtures_name_exactly_the_listed_paths(release):
    files = list((DATA / release / "pickles").glob("*.pt"))
    files += DATA.glob(f"models-{release}.pt")
    assert sorted(set().union(*map(paths_in, files))) == pinned_paths(release)


@pytest.mark.parametrize("release", RELEASES)
def test_every_listed_path_resolves(release):
    for path in pinned_paths(release):
        module, name = path.split()
        assert callable(pickle.loads(f"c{module}\n{name}\n.".encode())), path


@pytest.mark.parametrize(("release", "name"), stored("pickles"))
def test_a_pickle_behaves_as_released(release, name):
    assert_as_released(release, f"pickles/{name}", USES[name](load(release, name)))


@pytest.mark.parametrize("name", ["masked", "bare"])
@pytest.mark.parametrize("release", RELEASES)
def test_unpickling_as_the_first_import_holds_elements_still(release, name):
    file = DATA / release / "pickles" / f"{name}.pt"
    command = [sys.executable, "-c", FIRST_IMPORT, file, name, release]
    subprocess.run(command, cwd=DATA.parents[1], check=True)


def test_pickles_of_the_first_release_load_and_train():
    stored = torch.load(DATA / "models-0.1.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model(x), stored["output"])
    torch.testing.assert_close({k: tuple(v) for k, v in mg.masks(model).items()}, stored["masks"])
    assert mg.trainable(stored["bare"]).tolist() == [False, True]
    assert stored["table"](torch.tensor(1)).count_nonzero() == 1
    assert list(model[-1].input_names) == ["a", "b", "c", "d"]
    train(model, x)
    assert not any(layer.weight[0, 0] for layer in model[:3])
