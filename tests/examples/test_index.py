"""No example is left out of the index or of the tests."""

import re
from pathlib import Path

from tests.examples.conftest import EXAMPLES

SHARED = {"__init__", "digits", "language"}
NAMES = {path.stem for path in EXAMPLES.glob("*.py")} - SHARED


def test_the_index_lists_every_example():
    listed = re.findall(r"`(\w+)\.py`", (EXAMPLES / "README.md").read_text("utf-8"))
    assert set(listed) - SHARED == NAMES


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    # tests/distributed runs this one under torchrun.
    assert set(re.findall(r'example\("(\w+)"\)', tests)) - SHARED == NAMES - {"distributed"}
