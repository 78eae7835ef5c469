"""A module's tables of parameters, children, buffers and hooks."""

from collections import OrderedDict
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from maskgrad._torch.checks import checked_once
from maskgrad._torch.shared import HOOK_KEY, running_calls


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The live table of a module's own parameters, in which an absent bias is None."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The live table of a module's children."""
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table of a module's own buffers."""
    return module._buffers


def set_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    """Set or remove a buffer that stays out of the `state_dict`, without the module's hooks."""
    if buffer is None:
        module._buffers.pop(name, None)
        module._non_persistent_buffers_set.discard(name)
    else:
        module._buffers[name] = buffer
        module._non_persistent_buffers_set.add(name)


def has_forward(module: nn.Module) -> bool:
    """False for containers such as `ModuleList`."""
    return type(module).forward is not nn.Module.forward


def set_module_hooks(
    module: nn.Module, name: object = HOOK_KEY, /, **hooks: Callable[..., object] | None
) -> None:
    """Install the library's hook of each named kind, or remove it where None is given."""
    tables = {
        "before_forward": module._forward_pre_hooks,
        "after_forward": module._forward_hooks,
        "before_state_dict": module._state_dict_pre_hooks,
        "after_state_dict": module._state_dict_hooks,
        "before_load": module._load_state_dict_pre_hooks,
        "after_load": module._load_state_dict_post_hooks,
    }
    key = cast(int, name)
    for kind, hook in hooks.items():
        if hook is None:
            tables[kind].pop(key, None)
        elif kind == "before_load":
            tables[kind][key] = nn.modules.module._WrappedHook(hook, module)
        else:
            tables[kind][key] = hook


def has_load_hook(module: nn.Module) -> bool:
    """Whether `set_module_hooks` has given the module a hook before `load_state_dict`."""
    return HOOK_KEY in module._load_state_dict_pre_hooks


def load_hooks(module: nn.Module) -> OrderedDict[object, Callable[..., None]]:
    """The live, ordered table of the hooks that run before the module loads a `state_dict`."""
    return cast(OrderedDict[object, Callable[..., None]], module._load_state_dict_pre_hooks)


def set_load_check(module: nn.Module, check: Callable[..., None] | None) -> None:
    """Run `check(module, state_dict, prefix, ...)` before `module` or its children load."""
    key = f"{HOOK_KEY}.check"
    if check is None:
        load_hooks(module).pop(key, None)
    else:
        load_hooks(module)[key] = nn.modules.module._WrappedHook(check, module)
        # Ahead of the hook that takes over a checkpoint's masks.
        load_hooks(module).move_to_end(key, last=False)


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put the caller's tensors into some module."""
    _check_functional_call()
    return any(running_calls("torch.nn.utils.stateless", "_functional_call"))


@checked_once("tensors that are passed to torch.func.functional_call may keep a module's masks")
def _check_functional_call() -> bool:
    class Probe(nn.Module):
        # Not `forward`, so that the user's global hooks stay out of it.
        def __call__(self) -> bool:
            return in_functional_call()

    return torch.func.functional_call(Probe(), {}, ())


def refresh_cached_weights(module: nn.Module) -> None:
    """Point an RNN's cache at its stored parameters; other modules have none."""
    if isinstance(module, nn.RNNBase):
        stored = [module._parameters.get(name) for name in module._flat_weights_names]
        module.__dict__["_flat_weights"] = stored
        module._init_flat_weights()
