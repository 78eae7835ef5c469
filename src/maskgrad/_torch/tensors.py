"""What kind of tensor this is, and how operations on it are dispatched."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

_PLAIN_TYPES = (Tensor, nn.Parameter)

PARAMETER_FLAG = "_is_param"
"""The attribute that `nn.Parameter` sets on an instance of a tensor subclass."""


def pass_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for an instance of a tensor subclass."""
    tensor.__dict__[PARAMETER_FLAG] = True


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether both are views of one storage."""
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if it is a view."""
    return tensor._base


def is_view_of_leaf(tensor: Tensor) -> bool:
    """Whether this is a view of a parameter or another leaf."""
    return tensor._base is not None and tensor._base.is_leaf


@contextmanager
def outside_transforms() -> Iterator[None]:
    """A context for our own bookkeeping, hidden from `torch.func` and from dispatch modes."""
    is_recording = torch._C._len_torch_dispatch_stack()
    with torch._C._DisableFuncTorch(), _disable_current_modes() if is_recording else nullcontext():
        yield


def without_subclass_dispatch() -> AbstractContextManager[object]:
    """A context in which tensor subclasses act as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def write_count(tensor: Tensor) -> int:
    """How often `tensor` was changed in place; inference tensors keep no count."""
    return -1 if tensor.is_inference() else tensor._version


def write_stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes with every write that does not go through `.data` in place."""
    # `data_ptr` would count as a write for `watch_writes`.
    return write_count(tensor), torch._C._data_address(tensor)  # type: ignore[attr-defined]


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors of deferred initialisation and tracing."""
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that keeps its elements in other tensors, as quantized ones do."""
    return type(tensor) not in _PLAIN_TYPES and hasattr(tensor, "__tensor_flatten__")


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched=True` has wrapped this tensor."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(
        tensor
    )


def in_func_gradient() -> bool:
    """Whether `torch.func.grad`, `jvp` or a transform built on them is under way."""
    kinds = torch._C._functorch.TransformType
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() in (kinds.Grad, kinds.Jvp) for level in levels)


# As `torch.compiler.assume_constant_result`, which would import Dynamo.
in_func_gradient.__dict__["_dynamo_marked_constant"] = True


def is_computed(tensor: Tensor) -> bool:
    """Whether it is computed from tensors that are being differentiated, and is no view of one."""
    functorch = torch._C._functorch
    while functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    # In forward mode every tensor is a leaf, but an input is a view of one without a tangent.
    base = tensor if tensor._base is None else tensor._base
    return not base.is_leaf or (not base.requires_grad and _has_tangent(base))


def _has_tangent(tensor: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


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


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail where `condition` lives, without waiting for it on the host."""
    torch._assert_async(condition, message)


def extension_path() -> str:
    """The file of torch's extension module, through which its OpenMP runtime can be reached."""
    return torch._C.__file__
