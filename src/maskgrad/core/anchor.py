"""Tying a hold to a tensor: the gradient hook, and following a bare tensor into its copies."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.hold import Hold

_ANCHOR = "_maskgrad_anchor"
_OUR_ATTRIBUTES = (_ANCHOR, "__deepcopy__", "__reduce_ex__")


class _Anchor:
    """A tensor's gradient hook. It is also an attribute, whose absence shows that it was lost."""

    # Spares the warning that hooks are not saved.
    __torch_unserializable__ = True

    def __init__(self, hold: Hold) -> None:
        self.hold = hold

    @_torch.never_compiled
    def after_accumulation(self, tensor: Tensor) -> None:
        """Mask `.grad` in place, which spares a copy. FSDP2 runs only this kind of hook."""
        self.hold.mask_existing_gradient(tensor)

    @_torch.never_compiled
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if not torch.is_grad_enabled() and _torch.only_accumulation_follows(self):
            return None
        return self.hold.masked_gradient(gradient)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no hook yet, so it must not look anchored. A set loads under `weights_only`.
        return set, ()


def hold_of(tensor: Tensor | None) -> Hold | None:
    anchor = getattr(tensor, _ANCHOR, None)
    return anchor.hold if isinstance(anchor, _Anchor) else None


def anchor(tensor: Tensor, hold: Hold) -> None:
    hook = tensor.__dict__[_ANCHOR] = _Anchor(hold)
    _torch.set_gradient_hooks(tensor, hook, hook.after_accumulation)
    hold.sharded |= is_sharded(tensor)


def remove_anchor(tensor: Tensor) -> None:
    for attribute in _OUR_ATTRIBUTES:
        tensor.__dict__.pop(attribute, None)
    _torch.set_gradient_hooks(tensor, None, None)


def follow_copies(tensor: Tensor, rebuild: Callable[[Tensor, Hold], Tensor]) -> None:
    """Have `deepcopy` and pickle pass each copy and its hold through `rebuild`.

    This is for tensors with no known module. It costs a reference cycle, since a weak reference
    would break `swap_tensors`.
    """
    tensor.__dict__["__deepcopy__"] = partial(_deepcopy, tensor, rebuild)
    tensor.__dict__["__reduce_ex__"] = partial(_reduce, tensor, rebuild)


def is_bare(tensor: Tensor) -> bool:
    return "__deepcopy__" in tensor.__dict__


@contextmanager
def _as_plain(tensor: Tensor) -> Iterator[None]:
    attributes = tensor.__dict__
    tensor.__dict__ = {key: attributes[key] for key in attributes if key not in _OUR_ATTRIBUTES}
    try:
        yield
    finally:
        tensor.__dict__ = attributes


def _deepcopy(tensor: Tensor, rebuild: Callable[..., Tensor], memo: dict[int, Any]) -> Tensor:
    hold = copy.deepcopy(hold_of(tensor), memo)
    with _as_plain(tensor):
        # Tensor.__deepcopy__ memoises the attribute table by id, so that table must stay alive.
        memo.setdefault(id(memo), []).append(tensor.__dict__)
        return rebuild(tensor.__deepcopy__(memo), hold)


def _reduce(tensor: Tensor, rebuild: Callable[..., Tensor], protocol: int) -> tuple[Any, ...]:
    hold = hold_of(tensor)
    with _as_plain(tensor):
        function, arguments = tensor.__reduce_ex__(protocol)
    return rebuild_bare, (function, arguments, rebuild, hold)


def rebuild_bare(
    function: Callable[..., Tensor], arguments: Any, rebuild: Callable[..., Tensor], hold: Hold
) -> Tensor:
    """Pickles name this function."""
    return rebuild(function(*arguments), copy.copy(hold))
