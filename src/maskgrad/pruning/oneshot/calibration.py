"""Running the batches through one block at a time, without running the earlier ones again.

The model runs once for each batch, while its blocks only note their arguments and return stand-ins.
A stand-in that turns up among a later block's arguments shows where an output goes. That is right
as long as the code between the blocks only hands outputs on, which a real pass on the first batch
tests. Where it does more, the chain of blocks ends, and the next one needs a new run.
"""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Generic, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from maskgrad.pruning.oneshot.recordings import (
    BlockCall,
    Recording,
    Slot,
    first_device,
    leaves,
    map_leaves,
)
from maskgrad.pruning.scores import Batch, BatchLoss

# Takes a block, its arguments and keywords, and a function that makes the call.
_Handler: TypeAlias = Callable[[nn.Module, object, Callable[[], object]], object]

_SAMPLES = 1024
_MASK = "attention_mask"


class _Recorded(BaseException):
    """Ends a pass early. The model's own `except Exception` lets it through."""


class _Traced(NamedTuple):
    block: nn.Module
    form: object
    """Its outputs without their data."""
    samples: list[Tensor]


class Calibration(Generic[Batch]):
    """The batches, and the order in which a model calls its blocks on them.

    Attributes:
        order: The blocks that the first batch reaches, once for each call.
        calls: How often it reaches each, also from within another block.
        tokens: The attention mask of the call under way, as bools.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        batch_loss: BatchLoss[Batch],
        batches: list[Batch],
    ) -> None:
        self._blocks, self._batch_loss, self._batches = blocks, batch_loss, batches
        inner = {module for block in blocks for module in block.modules()}
        self._mask_takers = {
            module: list(parameters).index(_MASK)
            for module in model.modules()
            if module not in inner and _MASK in (parameters := _parameters_of(module))
        }
        self.tokens: Tensor | None = None
        self._trace: list[_Traced] = []

        def note(block: nn.Module, _: object, call: Callable[[], object]) -> object:
            outputs = call()
            self._trace.append(_Traced(block, map_leaves(_stand_in, outputs), _samples(outputs)))
            return outputs

        with self._intercepting(note) as self.calls:
            self._run(batches[0])
        self.order = [traced.block for traced in self._trace]

    def run_all(self) -> None:
        """Run the whole model on each batch."""
        for batch in self._batches:
            self._run(batch)

    def chain_from(self, start: int, stop: int) -> range:
        """The calls of `order[start:stop]` up to the first that a recording gets wrong.

        It compares with the first pass, so the model must not have changed.
        """
        recording = Recording(self._record(self._batches[0], range(start, stop)))
        # Whatever the model leaves on its blocks must now be another batch's, as it will be later.
        self._record(self._batches[-1], range(start, stop))
        end = start
        with suppress(Exception):
            while recording.calls:
                traced = self._trace[end]
                if not _agree(_samples(recording.advance(traced.block)), traced.samples):
                    break
                end += 1
        return range(start, end)

    def recordings(self, chain: range) -> list[Recording]:
        """One for each batch, or none at all if some batch takes another way through the model."""
        recordings = []
        for batch in self._batches:
            recordings.append(Recording(self._record(batch, chain)))
            if len(recordings[-1].calls) < len(chain):
                return []
        return recordings

    def _record(self, batch: Batch, chain: range) -> list[BlockCall]:
        calls: list[BlockCall] = []
        slots: dict[int, Slot] = {}
        numbers = itertools.count()
        handed_out: list[object] = []  # Keeps the ids in `slots` from being used again.

        def note(block: nn.Module, inputs: object, call: Callable[[], object]) -> object:
            number = next(numbers)
            if block is not self.order[number]:
                raise _Recorded
            if number < chain.start:
                return call()
            kind = first_device(inputs).type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            inputs = map_leaves(lambda leaf: slots.get(id(leaf), leaf), inputs)
            calls.append(BlockCall(inputs, self.tokens, autocast))
            if number == chain[-1]:
                raise _Recorded
            handed_out.append(map_leaves(_stand_in, self._trace[number].form))
            for place, leaf in enumerate(leaves(handed_out[-1])):
                slots[id(leaf)] = Slot(len(calls) - 1, place)
            return handed_out[-1]

        try:
            with self._intercepting(note), suppress(_Recorded):
                self._run(batch)
        except Exception:
            # Code that computes with a stand-in may well fail. Any other failure is the user's.
            if not calls:
                raise
        return calls

    def _run(self, batch: Batch) -> None:
        self.tokens = _as_tokens(batch.get(_MASK)) if isinstance(batch, Mapping) else None
        with ExitStack() as stack:
            for module, place in self._mask_takers.items():
                hook = partial(self._note_mask, place)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            self._batch_loss(batch)

    def _note_mask(
        self, place: int, _: object, arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> None:
        mask = arguments[place] if place < len(arguments) else keywords.get(_MASK)
        # A decoder has a mask of its own, or none. One with more axes was made from the outer one.
        if mask is None or _as_tokens(mask) is not None:
            self.tokens = _as_tokens(mask)

    @contextmanager
    def _intercepting(self, handle: _Handler) -> Iterator[Counter[nn.Module]]:
        """Pass the outermost calls of blocks to `handle`. Gives the counts of all calls."""
        counts: Counter[nn.Module] = Counter()
        is_inside = False

        def forward(
            block: nn.Module, own: Callable[..., object], /, *arguments: object, **keywords: object
        ) -> object:
            nonlocal is_inside
            counts[block] += 1
            call = partial(own, *arguments, **keywords)
            if is_inside:
                return call()
            is_inside = True
            try:
                return handle(block, (arguments, keywords), call)
            finally:
                is_inside = False

        with ExitStack() as undo:
            for block in self._blocks:
                attributes = vars(block)
                if "forward" in attributes:
                    undo.callback(attributes.update, forward=block.forward)
                undo.callback(attributes.pop, "forward", None)
                attributes["forward"] = partial(forward, block, block.forward)
            yield counts


def _parameters_of(module: nn.Module) -> Mapping[str, object]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return {}


def _as_tokens(mask: object) -> Tensor | None:
    """An attention mask of ones and zeros as bools. An additive one is not taken for such."""
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.any() and (mask >= 0).all():
        return mask != 0
    return None


def _stand_in(leaf: object) -> object:
    return leaf.new_empty(0) if isinstance(leaf, Tensor) else object()


def _samples(outputs: object) -> list[Tensor]:
    flat = [leaf.flatten() for leaf in leaves(outputs) if isinstance(leaf, Tensor)]
    # An odd step, so as not to meet the same feature in each row.
    return [tensor[:: len(tensor) // _SAMPLES | 1].clone() for tensor in flat]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Up to rounding, since an accelerator may sum in another order each time."""

    def agree(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not b.is_floating_point():
            return a.equal(b)
        tolerance = max(2 * torch.finfo(b.dtype).eps, 1e-5)
        a, b = (tensor.float().nan_to_num(0, 0, 0) for tensor in (a, b))
        return bool((a - b).norm() <= tolerance * b.norm())

    return len(found) == len(expected) > 0 and all(map(agree, found, expected))
