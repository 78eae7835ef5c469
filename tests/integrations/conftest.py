import pytest
import torch

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def elsewhere():
    """Calls a function in another process, which knows of a run only through its files."""
    process, threads = Ranks(1), torch.get_num_threads()
    # As there: the number of threads decides how sums are rounded.
    torch.set_num_threads(1)
    yield lambda *call: process.run(*call)[0]
    torch.set_num_threads(threads)
    process.close()
