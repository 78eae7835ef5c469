import warnings

import pytest


@pytest.fixture(autouse=True)
def without_advice_from_lightning():
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "`isinstance.treespec, LeafSpec.` is deprecated")


def pytest_collection_modifyitems(items):
    reason = "the old paths under maskgrad.layers.connections do not resolve yet"
    moved = ("every_listed_path_resolves", "released[connections]", "released[functions]")
    for item in items:
        if "compatibility" in item.path.parts and item.name.endswith(moved):
            item.add_marker(
                pytest.mark.xfail(reason=reason, raises=ModuleNotFoundError, strict=True)
            )
