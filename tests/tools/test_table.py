"""Each cell of the table in docs/tools.md is what happens."""

import re
from pathlib import Path

import pytest

import maskgrad as mg
from tests.tools.kinds import KINDS
from tests.tools.recipes import RECIPES

PAGE = (Path(__file__).parents[2] / "docs" / "tools.md").read_text("utf-8")
HEADER, _, *ROWS = (
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in re.search(r"(^\|.*\n)+", PAGE, re.M)[0].splitlines()
)
TABLE = {tool: dict(zip(HEADER[1:], cells, strict=True)) for tool, *cells in ROWS}

# The tools have much to say about themselves, and we should have nothing.
pytestmark = pytest.mark.filterwarnings("ignore", "error::maskgrad.MaskWarning")


def outcome(recipe, variant):
    try:
        recipe(variant)
    except ValueError as error:
        # `parametrize` itself refuses a weight that is not a leaf parameter.
        if not (isinstance(error, mg.MaskError) or re.search("non-leaf|not have a p", str(error))):
            raise
        return "raises"
    return "works"


def test_the_page_has_a_row_for_each_recipe():
    assert HEADER[1:] == list(KINDS) and TABLE.keys() == RECIPES.keys()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tool", RECIPES)
def test_cell(tool, kind):
    assert {outcome(RECIPES[tool], variant) for variant in KINDS[kind]} == {TABLE[tool][kind]}
