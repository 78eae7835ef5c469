"""The private parts of torch that schedules use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def register_first_gradient_hook(tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """Have `hook` see the gradient before the library's own hook masks it."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    # Autograd reads the table as a plain dict, on which `move_to_end` has no effect.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def load_hooks(module: nn.Module) -> Any:
    """The live, ordered table of the hooks that run before the module loads a `state_dict`."""
    return module._load_state_dict_pre_hooks
