"""The kernels' uses of torch's private attributes."""

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def extension_path() -> str:
    """The file of torch's extension module, through which its OpenMP runtime can be reached."""
    return torch._C.__file__


def write_count(tensor: Tensor) -> int:
    """How often `tensor` was changed in place; inference tensors keep no count."""
    return -1 if tensor.is_inference() else tensor._version


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def may_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors with data, and nothing is recording the operators."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    try:
        for tensor in tensors:
            # Meta tensors and autograd's symbolic zeros have a null pointer.
            if tensor is not None and not (type(tensor) in _PLAIN_TYPES and tensor.data_ptr()):
                return False
    except RuntimeError:  # Batched tensors have none at all.
        return False
    return not torch._C._is_tracing()


def is_needed(ctx: torch.autograd.function.FunctionCtx, position: int) -> bool:
    """Whether this backward pass will use the gradient of a Function's input at `position`.

    `needs_input_grad` alone would also compute what `autograd.grad(inputs=...)` did not ask for.
    """
    if not ctx.needs_input_grad[position]:  # type: ignore[attr-defined]
        return False
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[position][0])  # type: ignore[attr-defined]
    except RuntimeError:  # Raised for a leaf whose gradient `autograd.grad` returns.
        return True
