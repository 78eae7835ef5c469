"""Tells which rows of a layer's input are padding, from the masks that the model is called with."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

from maskgrad.core.selection import Shape
from maskgrad.pruning.scores.intercepting import ModuleCall, intercepting

RowFilter: TypeAlias = Callable[[Shape, Tensor], Tensor | None]
"""From the shape of a layer's rows and its input to a mask of the rows that count; None for all."""

# The names of arguments in transformers and in torch.
_OWN_MASKS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_MEMORY_MASKS = ("encoder_attention_mask", "memory_key_padding_mask")
_DECODER_MASK = "decoder_attention_mask"
_MEMORIES = ("encoder_hidden_states", "key_value_states", "memory")
_IGNORED_LABEL = -100


class TokenMasks(NamedTuple):
    """The masks that apply at some point of a forward pass. Each is False at padding.

    Attributes:
        own: For the sequences that the model is working on.
        memory: For the encoder's output, once a decoder runs.
        decoder: For the decoder that is still to run.
        in_decoder: Whether a decoder has started.
    """

    own: Tensor | None = None
    memory: Tensor | None = None
    decoder: Tensor | None = None
    in_decoder: bool = False


class Padding:
    """Follows the padding masks through a model's forward pass.

    Attributes:
        masks: Those that apply now. Set it to resume a pass in the middle.
    """

    def __init__(self, model: nn.Module) -> None:
        self.masks = TokenMasks()
        self._memory: Tensor | None = None
        self._batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
        takers = [
            module for module in model.modules() if set(_argument_names(module)) & set(_OWN_MASKS)
        ]
        inner = {part for taker in takers for part in taker.modules() if part is not taker}
        self._outermost = set(takers) - inner

    def start(self, batch: object) -> None:
        """Begin a forward pass. A batch that is a dict may bring the masks itself."""
        self._begin(batch if isinstance(batch, Mapping) else {})

    @contextmanager
    def watching(self, root: nn.Module) -> Iterator[None]:
        """Note the masks that `root` and its submodules are called with."""
        known = {*_OWN_MASKS, *_MEMORIES}
        names = {m: found for m in root.modules() if known & set(found := _argument_names(m))}

        def note(call: ModuleCall) -> object:
            given = dict(zip(names[call.module], call.arguments, strict=False)) | call.keywords
            self._update_masks(call.module, given)
            return call.run()

        with intercepting(names, note):
            yield

    def real_rows(self, shape: Shape, x: Tensor) -> Tensor | None:
        """The `RowFilter` that leaves out padding. A mask that does not fit `shape` is unused."""
        own, memory = self.masks.own, self.masks.memory
        if self._memory is not None and _share_data(x, self._memory):
            return self._mask_for_rows(memory, shape, x)
        fitted = self._mask_for_rows(own, shape, x)
        # A model without a decoder module has its encoder's layers beside the others.
        if fitted is None and own is not None:
            fitted = self._mask_for_rows(self.masks.decoder, shape, x)
        return fitted

    def _begin(self, given: Mapping[str, object]) -> None:
        decoder = _first_mask(given, (_DECODER_MASK, "tgt_key_padding_mask"))
        if decoder is None and isinstance(labels := given.get("labels"), Tensor):
            decoder = as_token_mask(labels != _IGNORED_LABEL)
        self.masks, self._memory = (
            TokenMasks(_first_mask(given, _OWN_MASKS[:2]), None, decoder),
            None,
        )

    def _update_masks(self, module: nn.Module, given: Mapping[str, object]) -> None:
        if module in self._outermost:
            self._begin(given)
        own, masks = _first_mask(given, _OWN_MASKS), self.masks
        memory = next((m for name in _MEMORIES if isinstance(m := given.get(name), Tensor)), None)
        if memory is None:
            if own is not None and module not in self._outermost:
                self.masks = masks._replace(own=own)
            return
        self._memory = memory
        # The modules within a decoder get masks that were made from the decoder's own.
        if not masks.in_decoder:
            is_outermost, of_memory = module in self._outermost, _first_mask(given, _MEMORY_MASKS)
            self.masks = TokenMasks(
                own if own is not None or is_outermost else masks.decoder,
                of_memory if of_memory is not None or is_outermost else masks.own,
                in_decoder=True,
            )

    def _mask_for_rows(self, mask: Tensor | None, shape: Shape, x: Tensor) -> Tensor | None:
        """Reshape a (batch, tokens) mask to `shape`, or return None if it does not fit."""
        if mask is None:
            return None
        if shape == (mask.numel(),):
            return (mask if self._batch_first else mask.T).flatten()
        # Further axes, such as heads, lie between the tokens and the features.
        if len(shape) != 2 and shape != x.shape[:-1]:
            return None
        if mask.shape[0] == mask.shape[1]:
            is_transposed = x.ndim > 2 and 0 < x.stride(0) < x.stride(1)
            mask = mask.T if is_transposed or not self._batch_first else mask
        for option in (mask, mask.T):
            if shape[:2] == option.shape:
                return option[..., None].expand(-1, -1, math.prod(shape[2:])).reshape(shape)
        return None


def as_token_mask(mask: object, marks_padding: bool = False) -> Tensor | None:
    """Convert a (batch, tokens) mask to bools that are False at padding. None for anything else."""
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return None
    # An additive mask is zero at the real tokens, like torch's padding masks.
    real = mask == 0 if marks_padding or (mask < 0).any() else mask != 0
    return real if real.any() else None


def _first_mask(given: Mapping[str, object], names: tuple[str, ...]) -> Tensor | None:
    masks = (as_token_mask(given.get(name), name.endswith("padding_mask")) for name in names)
    return next((mask for mask in masks if mask is not None), None)


def _share_data(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _argument_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(module.forward).parameters)
    except (TypeError, ValueError):
        return []
