"""Running the batches through one block at a time, without running the earlier ones again.

The model runs once for each batch, while its blocks only note their arguments and return stand-ins.
A stand-in that turns up among a later block's arguments shows where an output goes. That is right
as long as the code between the blocks only hands outputs on, which a real pass on the first batch
tests. Where it does more, the chain of blocks ends, and the next one needs a new run.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, NamedTuple

import torch
from torch import Tensor, nn

from maskgrad.core.running import copy_tensors, leaves, map_leaves
from maskgrad.pruning.oneshot.recordings import BlockCall, Recording, Slot, first_device
from maskgrad.pruning.scores import Batch, BatchLoss, ModuleCall, Padding, intercepting

_SAMPLES = 1024


class _Recorded(BaseException):
    """Ends a pass early. The model's own `except Exception` lets it through."""


class _Traced(NamedTuple):
    block: nn.Module
    form: object
    """Its outputs, with empty tensors in place of the real ones."""
    samples: list[Tensor]


class Calibration(Generic[Batch]):
    """The batches, and the order in which a model calls its blocks on them.

    Attributes:
        order: The blocks that the first batch reaches, once for each call.
        calls: How often it reaches each, also from within another block.
        padding: Follows the padding masks of the pass under way.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        batch_loss: BatchLoss[Batch],
        batches: list[Batch],
    ) -> None:
        self._blocks, self._batch_loss, self.batches = blocks, batch_loss, batches
        self._model, self.padding = model, Padding(model)
        self._trace: list[_Traced] = []

        def note(call: ModuleCall) -> object:
            outputs = call.run()
            form = map_leaves(_stand_in, outputs)
            self._trace.append(_Traced(call.module, form, _samples(outputs)))
            return outputs

        with self._intercepting(note) as self.calls:
            self.run(batches[0])
        self.order = [traced.block for traced in self._trace]

    def chain_from(self, start: int, stop: int) -> range:
        """Find how many calls of `order[start:stop]` a recording reproduces.

        It compares with the first pass, so the model must not have changed.
        """
        recording = Recording(self._record(self.batches[0], range(start, stop)))
        # Run another batch in between, to catch blocks that read state left by the last pass.
        self._record(self.batches[-1], range(start, stop))
        end = start
        with suppress(Exception):
            while recording.calls:
                traced = self._trace[end]
                if not _agree(_samples(recording.advance(traced.block)), traced.samples):
                    break
                end += 1
        return range(start, end)

    def recordings(self, chain: range) -> list[Recording]:
        """Record each batch. Returns none if some batch takes another path through the model."""
        recordings = []
        for batch in self.batches:
            recordings.append(Recording(self._record(batch, chain)))
            if len(recordings[-1].calls) < len(chain):
                return []
        return recordings

    def _record(self, batch: Batch, chain: range) -> list[BlockCall]:
        calls: list[BlockCall] = []
        slots: dict[int, Slot] = {}
        numbers = itertools.count()
        handed_out: list[object] = []  # Keeps the ids in `slots` from being used again.

        def note(call: ModuleCall) -> object:
            number = next(numbers)
            if call.module is not self.order[number]:
                raise _Recorded
            if number < chain.start:
                return call.run()
            inputs: object = call.arguments, call.keywords
            kind = first_device(inputs).type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            inputs = map_leaves(lambda leaf: slots.get(id(leaf), leaf), inputs)
            calls.append(BlockCall(inputs, self.padding.masks, autocast))
            if number == chain[-1]:
                raise _Recorded
            handed_out.append(map_leaves(_stand_in, self._trace[number].form))
            for place, leaf in enumerate(leaves(handed_out[-1])):
                slots[id(leaf)] = Slot(len(calls) - 1, place)
            return handed_out[-1]

        try:
            with self._intercepting(note), suppress(_Recorded):
                self.run(batch)
        except Exception:
            # Code that computes with a stand-in may well fail. Any other failure is the user's.
            if not calls:
                raise
        return calls

    def run(self, batch: Batch) -> None:
        """Run the whole model on a copy of `batch`, which `batch_loss` is free to change."""
        self.padding.start(batch)
        with self.padding.watching(self._model):
            self._batch_loss(copy_tensors(batch))

    @contextmanager
    def _intercepting(self, handle: Callable[[ModuleCall], object]) -> Iterator[Counter[nn.Module]]:
        """Pass the outermost calls of blocks to `handle`. Yields the counts of all calls."""
        counts: Counter[nn.Module] = Counter()
        is_inside = False

        def outermost(call: ModuleCall) -> object:
            nonlocal is_inside
            counts[call.module] += 1
            if is_inside:
                return call.run()
            is_inside = True
            try:
                return handle(call)
            finally:
                is_inside = False

        with intercepting(self._blocks, outermost):
            yield counts


def _stand_in(leaf: object) -> object:
    return leaf.new_empty(0) if isinstance(leaf, Tensor) else object()


def _samples(outputs: object) -> list[Tensor]:
    flat = [leaf.flatten() for leaf in leaves(outputs) if isinstance(leaf, Tensor)]
    # An odd step, so as not to meet the same feature in each row.
    return [tensor[:: len(tensor) // _SAMPLES | 1].clone() for tensor in flat]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Compare up to rounding, since an accelerator may sum in another order each time."""

    def agree(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not b.is_floating_point():
            return a.equal(b)
        tolerance = max(2 * torch.finfo(b.dtype).eps, 1e-5)
        a, b = (tensor.float().nan_to_num(0, 0, 0) for tensor in (a, b))
        return bool((a - b).norm() <= tolerance * b.norm())

    return len(found) == len(expected) > 0 and all(map(agree, found, expected))
