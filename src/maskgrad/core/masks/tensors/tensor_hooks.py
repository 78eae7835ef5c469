"""Masks on a tensor: its gradient hooks, and how a bare tensor takes them into copies."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias, cast

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks.tensors.param_masks import ParamMasks

# Pickles of masked parameters have this key.
_HOOK = "_maskgrad_anchor"
_OUR_ATTRIBUTES = (_HOOK, "__deepcopy__", "__reduce_ex__")

_Attach: TypeAlias = Callable[[Tensor, ParamMasks], Tensor]


class _GradientHook:
    """Zeroes the gradient of held elements, so that clipping and Muon do not count them.

    It is also an attribute of the tensor. Torch drops hooks when it copies or replaces a
    parameter, and the missing attribute is how `MaskRecord` notices.
    """

    # Spares the warning that hooks are not saved.
    __torch_unserializable__ = True

    def __init__(self, masks: ParamMasks) -> None:
        self.masks = masks

    @_torch.never_compiled
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if not torch.is_grad_enabled() and _torch.only_accumulation_follows(self):
            return None
        return self.masks.masked_gradient(gradient)

    @_torch.never_compiled
    def after_accumulation(self, tensor: Tensor) -> None:
        """Mask `.grad` in place, which spares a copy. FSDP2 runs only this kind of hook."""
        self.masks.mask_existing_gradient(tensor)
        self.masks.note_gradient()
        if "grad_sample" in tensor.__dict__:
            _torch.after_backward(partial(self._mask_per_sample_gradients, tensor))

    def _mask_per_sample_gradients(self, tensor: Tensor) -> None:
        """Opacus computes these apart from autograd, and clips by their norm."""
        samples = tensor.__dict__["grad_sample"]
        for batch in samples if isinstance(samples, list) else [samples]:
            if isinstance(batch, Tensor):
                for kind in self.masks.keep_bits:
                    batch.masked_fill_(self.masks.keep_bits_for(kind, batch) == 0, 0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy has no hook yet, so it must not seem to. A set loads under `weights_only`.
        return set, ()


def masks_on(tensor: Tensor | None) -> ParamMasks | None:
    """The masks that are hooked to this tensor now. For a module's parameter, see `masks_of`."""
    hook = getattr(tensor, _HOOK, None)
    return hook.masks if isinstance(hook, _GradientHook) else None


def hook_tensor(tensor: Tensor, masks: ParamMasks) -> None:
    """Make `masks` those of `tensor`, and have them mask its gradients."""
    hook = tensor.__dict__[_HOOK] = _GradientHook(masks)
    _torch.set_gradient_hooks(tensor, hook, hook.after_accumulation)
    masks.sharded |= is_sharded(tensor)


def unhook_tensor(tensor: Tensor) -> None:
    """Undo `hook_tensor` and `follow_copies`."""
    for attribute in _OUR_ATTRIBUTES:
        tensor.__dict__.pop(attribute, None)
    _torch.set_gradient_hooks(tensor, None, None)


def follow_copies(tensor: Tensor, attach: _Attach) -> None:
    """Have `deepcopy` and pickle call `attach` with each copy and a copy of the masks.

    This is for a *bare* tensor, one with no known module. It costs a reference cycle, since a weak
    reference would break `swap_tensors`.
    """
    tensor.__dict__["__deepcopy__"] = partial(_deepcopy, tensor, attach)
    tensor.__dict__["__reduce_ex__"] = partial(_reduce, tensor, attach)


def is_bare(tensor: Tensor) -> bool:
    """Whether it was masked by itself, so that no module's hooks run for it."""
    return "__deepcopy__" in tensor.__dict__


def rebuild_bare(
    function: Callable[..., Tensor],
    arguments: tuple[object, ...],
    attach: _Attach,
    masks: ParamMasks,
) -> Tensor:
    """Unpickle a bare tensor. Pickles name this function."""
    return attach(function(*arguments), copy.copy(masks))


@contextmanager
def _as_plain(tensor: Tensor) -> Iterator[None]:
    attributes = tensor.__dict__
    tensor.__dict__ = {key: attributes[key] for key in attributes if key not in _OUR_ATTRIBUTES}
    try:
        yield
    finally:
        tensor.__dict__ = attributes


def _settled_masks(tensor: Tensor) -> ParamMasks:
    masks = cast(ParamMasks, masks_on(tensor))
    masks.recover(tensor)
    return masks


def _deepcopy(tensor: Tensor, attach: _Attach, memo: dict[int, object]) -> Tensor:
    masks = copy.deepcopy(_settled_masks(tensor), memo)
    with _as_plain(tensor):
        # Tensor.__deepcopy__ memoises the attribute table by id, so that table must stay alive.
        cast(list[object], memo.setdefault(id(memo), [])).append(tensor.__dict__)
        return attach(tensor.__deepcopy__(memo), masks)


def _reduce(tensor: Tensor, attach: _Attach, protocol: int) -> tuple[object, ...]:
    masks = _settled_masks(tensor)
    with _as_plain(tensor):
        function, arguments = tensor.__reduce_ex__(protocol)
    return rebuild_bare, (function, arguments, attach, masks)
