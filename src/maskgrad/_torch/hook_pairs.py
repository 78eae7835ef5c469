"""Forward hooks under keys of our own, which no other hook's number can overwrite."""

from collections import OrderedDict
from collections.abc import Callable
from typing import cast

from torch import nn


def set_forward_hooks(
    module: nn.Module, name: str, hooks: tuple[Callable[..., None], Callable[..., object]] | None
) -> None:
    """Set or remove a pre-hook, and a hook that takes keywords and runs before all others."""
    key = cast(int, name)
    for table in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._forward_hooks_with_kwargs,
    ):
        table.pop(key, None)
    if hooks is not None:
        module._forward_pre_hooks[key], module._forward_hooks[key] = hooks
        module._forward_hooks_with_kwargs[key] = True
        cast(OrderedDict[int, object], module._forward_hooks).move_to_end(key, last=False)


def run_after_this_call(module: nn.Module, action: Callable[[], None]) -> None:
    """In a forward pre-hook: run `action` once, when the call under way returns or raises."""
    key = cast(int, "maskgrad.once")

    def hook(*_: object) -> None:
        del module._forward_hooks[key], module._forward_hooks_always_called[key]
        action()

    module._forward_hooks[key], module._forward_hooks_always_called[key] = hook, True


def forward_hook(module: nn.Module, name: str) -> object:
    """The second hook that `set_forward_hooks` has set, or None."""
    return dict(module._forward_hooks).get(cast(int, name))
