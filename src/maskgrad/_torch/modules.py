"""A module's tables of parameters, children, buffers and hooks."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from maskgrad._torch.shared import HOOK_KEY, running_calls


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters, in which an absent bias is None."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def set_module_hooks(module: nn.Module, **hooks: Callable[..., Any] | None) -> None:
    """Install the library's hook of each named kind, or remove it where None is given."""
    tables = {
        "before_forward": module._forward_pre_hooks,
        "before_state_dict": module._state_dict_pre_hooks,
        "before_load": module._load_state_dict_pre_hooks,
        "after_load": module._load_state_dict_post_hooks,
    }
    for kind, hook in hooks.items():
        if hook is None:
            tables[kind].pop(HOOK_KEY, None)
        else:
            tables[kind][HOOK_KEY] = hook


def load_hooks(module: nn.Module) -> Any:
    """The live, ordered table of the hooks that run before the module loads a `state_dict`."""
    return module._load_state_dict_pre_hooks


def set_load_check(module: nn.Module, check: Callable[..., None] | None) -> None:
    """Run `check(module, state_dict, prefix, ...)` before `module` or its children load."""
    key: Any = f"{HOOK_KEY}.check"
    if check is None:
        module._load_state_dict_pre_hooks.pop(key, None)
    else:
        module._load_state_dict_pre_hooks[key] = nn.modules.module._WrappedHook(check, module)


def storage_overrides(
    base: Any, *, convert: Callable[..., None], save: Callable[..., None], load: Callable[..., Any]
) -> dict[str, Any]:
    """Methods for a subclass of `base` with state that is neither parameter nor buffer."""

    def _apply(module: nn.Module, function: Any, *arguments: Any, **keywords: Any) -> Any:
        convert(module, function)
        return base._apply(module, function, *arguments, **keywords)

    def _save_to_state_dict(module: nn.Module, state_dict: Any, prefix: str, *rest: Any) -> None:
        base._save_to_state_dict(module, state_dict, prefix, *rest)
        save(module, state_dict, prefix)

    def _load_from_state_dict(module: nn.Module, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing_keys, *_ = rest
        assign = metadata.get("assign_to_params_buffers", False)
        missing_keys.extend(load(module, state_dict, prefix, assign))
        base._load_from_state_dict(module, state_dict, prefix, *rest)

    return {f.__name__: f for f in (_apply, _save_to_state_dict, _load_from_state_dict)}


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put the caller's tensors into some module."""
    return any(running_calls("torch.nn.utils.stateless", "_functional_call"))


def recurrent_overrides() -> dict[str, Any]:
    """Class attributes that make an RNN read its weights in each call instead of caching them."""

    def flat_weights(module: nn.RNNBase) -> list[Any]:
        return [getattr(module, name, None) for name in module._flat_weights_names]

    def nothing(*_: Any) -> None:
        return None

    caching = ("_init_flat_weights", "_update_flat_weights", "flatten_parameters")
    return {"_flat_weights": property(flat_weights, nothing), **dict.fromkeys(caching, nothing)}


def refresh_cached_weights(module: nn.Module) -> None:
    """Point an RNN's cache at its stored parameters; other modules have none."""
    if isinstance(module, nn.RNNBase):
        stored = [module._parameters.get(name) for name in module._flat_weights_names]
        module.__dict__["_flat_weights"] = stored
        module._init_flat_weights()


def is_stock_attention_pass(frame: FrameType) -> bool:
    """Whether this is torch's attention or encoder, whose fast paths refuse tensor subclasses."""
    files = ("torch.nn.modules.activation", "torch.nn.modules.transformer")
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") in files
