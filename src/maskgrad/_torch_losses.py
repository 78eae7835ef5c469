"""The private parts of torch that the losses and the audit rely on."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail where `condition` lives, without waiting for it on the host."""
    torch._assert_async(condition, message)


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes; this is the next one's number."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, as opposed to `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_view_of_leaf(tensor: Tensor) -> bool:
    return tensor._base is not None and tensor._base.is_leaf


def without_compilation() -> AbstractContextManager[Any]:
    """Run compiled code as plain Python, and do not import the compiler just to say so."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()
