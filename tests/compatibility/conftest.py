import warnings

import pytest


@pytest.fixture(autouse=True)
def without_advice_from_lightning():
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "`isinstance.treespec, LeafSpec.` is deprecated")
