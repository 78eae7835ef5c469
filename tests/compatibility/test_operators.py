"""Exported programs name the library's operators, so those stay as each release had them."""

import subprocess
import sys

import pytest
import torch

from tests.compatibility.models import IDS
from tests.compatibility.results import DATA, RELEASES, assert_as_released, trained_on

SCHEMAS = """
import sys, torch, maskgrad
for name in sys.argv[1:]:
    print(getattr(torch.ops.maskgrad, name).default._schema)
"""


@pytest.mark.parametrize("release", RELEASES)
def test_importing_the_library_registers_each_pinned_schema(release):
    pinned = (DATA / release / "operators.txt").read_text().splitlines()
    names = [schema.removeprefix("maskgrad::").partition("(")[0] for schema in pinned]
    printed = subprocess.check_output([sys.executable, "-c", SCHEMAS, *names], text=True)
    assert printed.splitlines() == pinned


@pytest.mark.parametrize("release", RELEASES)
def test_an_exported_program_runs_and_trains(release):
    program = torch.export.load(DATA / release / "exported.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    used = {target.split(".")[1] for target in targets if target.startswith("maskgrad.")}
    assert used >= {"gather_rows", "linear", "tap"}
    assert_as_released(release, "exported", trained_on(program.module(), IDS))
