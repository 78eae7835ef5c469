"""The private parts of torch that the losses and the audit rely on."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail where `condition` lives, without waiting for it on the host."""
    torch._assert_async(condition, message)
