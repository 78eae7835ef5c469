"""Private details of `torch.fx`, `torch.func`, `__torch_function__` and Lightning."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel


def is_symbolically_traced() -> bool:
    """Whether `fx.symbolic_trace` is under way, which unlike `make_fx` has no real parameters."""
    if torch.compiler.is_compiling() or not torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is None


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """The module's forward pre-hooks and forward hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def without_wrappers(tensor: Tensor) -> Tensor:
    """The tensor inside those of `torch.func`, with the axes that `vmap` runs over in front."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        axis, tensor = functorch.maybe_get_bdim(tensor), functorch.get_unwrapped(tensor)
        tensor = tensor.movedim(axis, 0) if axis > 0 else tensor
    return tensor


def lightning_averages(callbacks: Iterable[object]) -> list[nn.Module]:
    """The copies of the model that Lightning's averaging callbacks keep."""
    found = (getattr(callback, "_average_model", None) for callback in callbacks)
    copies = (each.module if isinstance(each, AveragedModel) else each for each in found)
    return [copy for copy in copies if isinstance(copy, nn.Module)]


_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_WRITING = {"__setitem__", "__set__", "register_hook", *(f"__i{name}__" for name in _OPERATORS)}


def written_tensors(
    function: Callable[..., object], arguments: Sequence[object], keywords: dict[str, object]
) -> list[Tensor]:
    """Inside `__torch_function__`: the tensors that this call changes in place."""
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
    written = [keywords.get("out")]
    if in_place or keywords.get("inplace"):
        written += [*arguments[:1], keywords.get("tensor"), keywords.get("input")]
    # The `foreach` functions take lists.
    lists = [each if isinstance(each, list | tuple) else [each] for each in written]
    return [tensor for each in lists for tensor in each if isinstance(tensor, Tensor)]
