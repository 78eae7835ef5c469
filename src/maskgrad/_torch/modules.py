"""A module's tables of parameters, children, buffers and hooks."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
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


def own_state(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The entries that the module itself, without its children, puts into a `state_dict`."""
    entries: dict[str, Tensor] = {}
    module._save_to_state_dict(entries, "", False)
    return list(entries.items())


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


def set_module_hooks(module: nn.Module, **hooks: Callable[..., object] | None) -> None:
    """Install the library's hook of each named kind, or remove it where None is given."""
    tables = {
        "before_forward": module._forward_pre_hooks,
        "after_forward": module._forward_hooks,
        "before_state_dict": module._state_dict_pre_hooks,
        "after_state_dict": module._state_dict_hooks,
        "before_load": module._load_state_dict_pre_hooks,
        "after_load": module._load_state_dict_post_hooks,
    }
    for kind, hook in hooks.items():
        if hook is None:
            tables[kind].pop(HOOK_KEY, None)
        elif kind == "before_load":
            tables[kind][HOOK_KEY] = nn.modules.module._WrappedHook(hook, module)
        else:
            tables[kind][HOOK_KEY] = hook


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


def storage_overrides(
    base: type[nn.Module],
    *,
    moved: Callable[[nn.Module], None],
    save: Callable[..., None],
    load: Callable[..., list[str]],
) -> dict[str, Callable[..., object]]:
    """Methods for a subclass of `base` that follow `.to()` and add to the `state_dict`."""

    def _apply(module: nn.Module, *arguments: object, **keywords: object) -> nn.Module:
        base._apply(module, *arguments, **keywords)
        moved(module)
        return module

    def _save_to_state_dict(
        module: nn.Module, state_dict: object, prefix: str, keep_vars: bool
    ) -> None:
        base._save_to_state_dict(module, state_dict, prefix, keep_vars)
        save(module, state_dict, prefix)

    def _load_from_state_dict(
        module: nn.Module,
        state_dict: object,
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        *rest: list[str],
    ) -> None:
        assign = metadata.get("assign_to_params_buffers", False)
        missing_keys.extend(load(module, state_dict, prefix, assign))
        base._load_from_state_dict(
            module, state_dict, prefix, metadata, strict, missing_keys, *rest
        )

    return {f.__name__: f for f in (_apply, _save_to_state_dict, _load_from_state_dict)}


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


def recurrent_overrides() -> dict[str, object]:
    """Class attributes that make an RNN read its weights in each call instead of caching them."""

    def flat_weights(module: nn.RNNBase) -> list[object]:
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name == "__setattr__":
            # It only updates the cache, and FSDP2 assigns while other weights have no memory.
            return [None] * len(module._flat_weights_names)
        return [getattr(module, name, None) for name in module._flat_weights_names]

    def nothing(*_: object) -> None:
        return None

    caching = ("_init_flat_weights", "_update_flat_weights", "flatten_parameters")
    return {
        "_flat_weights": property(flat_weights, nothing),
        "_replicate_for_data_parallel": nn.Module._replicate_for_data_parallel,
        **dict.fromkeys(caching, nothing),
    }


def refresh_cached_weights(module: nn.Module) -> None:
    """Point an RNN's cache at its stored parameters; other modules have none."""
    if isinstance(module, nn.RNNBase):
        stored = [module._parameters.get(name) for name in module._flat_weights_names]
        module.__dict__["_flat_weights"] = stored
        module._init_flat_weights()


def is_stock_attention_pass(frame: FrameType) -> bool:
    """Whether this is torch's attention or encoder, whose fast paths refuse tensor subclasses."""
    stock = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    return any(frame.f_code is layer.forward.__code__ for layer in stock)
