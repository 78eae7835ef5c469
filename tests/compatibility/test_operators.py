"""Exported programs name the library's operators, so those stay as release 0.1.0 had them."""

import subprocess
import sys

import torch

from tests.compatibility.models import IDS
from tests.compatibility.results import DATA, assert_as_released, trained_on

SCHEMAS = """
import sys, torch, maskgrad
for name in sys.argv[1:]:
    print(getattr(torch.ops.maskgrad, name).default._schema)
"""


def test_importing_the_library_registers_each_pinned_schema():
    pinned = (DATA / "operators.txt").read_text().splitlines()
    names = [schema.removeprefix("maskgrad::").partition("(")[0] for schema in pinned]
    printed = subprocess.check_output([sys.executable, "-c", SCHEMAS, *names], text=True)
    assert printed.splitlines() == pinned


def test_an_exported_program_runs_and_trains():
    program = torch.export.load(DATA / "exported.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    used = {target.split(".")[1] for target in targets if target.startswith("maskgrad.")}
    assert used == {"gather_rows", "linear", "linear_backward", "tap"}
    assert_as_released("exported", trained_on(program.module(), IDS))
