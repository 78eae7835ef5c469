import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    pair = Ranks(2)
    yield pair
    pair.close()
