import pytest
import torch

from maskgrad.kernels import use_backend


@pytest.fixture(params=["auto", "torch"], scope="module")
def backend(request):
    with use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
