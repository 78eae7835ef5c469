"""Each public function and class has an example, which pytest runs with the other doctests."""

import doctest
import pkgutil
import re

import pytest

from tests.test_public_api import PINNED

# Lower-case parts are modules or functions, so this leaves out the members of classes.
NAMES = re.findall(r"^mg((?:\.[a-z]+)*)\.(\w+)[(:]", PINNED.read_text(), re.MULTILINE)


def test_every_kind_of_name_is_found():
    assert {("", "freeze"), ("", "MaskError"), (".gates", "TopK"), (".ops", "sum")} <= set(NAMES)


@pytest.mark.parametrize(("path", "name"), NAMES)
def test_a_public_name_has_an_example_that_uses_it(path, name):
    public = pkgutil.resolve_name(f"maskgrad{path}.{name}")
    examples = doctest.DocTestParser().get_examples(public.__doc__ or "")
    run = [example.source for example in examples if not example.options.get(doctest.SKIP)]
    assert re.search(rf"\b{name}\b", "".join(run))
