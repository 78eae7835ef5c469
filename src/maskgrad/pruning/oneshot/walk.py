"""Visits a model's blocks in order, so that each runs on the outputs of the pruned ones."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Generic

import torch
from torch import nn

from maskgrad.errors import MaskError
from maskgrad.pruning.oneshot.blocks import find_blocks
from maskgrad.pruning.oneshot.calibration import Calibration
from maskgrad.pruning.oneshot.recordings import Recording
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import Batch, BatchLoss, ModuleCall, Use, intercepting


class BlockVisit(Generic[Batch]):
    """One block, which can be run on any of the batches as often as needed.

    Attributes:
        name: The block's name in the model.
        weights: Those of the chosen weights that are first used in it.
        padding: Knows the padding of the batch that is running.
    """

    def __init__(
        self,
        name: str,
        block: nn.Module,
        weights: list[ChosenWeight],
        calibration: Calibration[Batch],
        recordings: list[Recording],
        device: torch.device | None,
    ) -> None:
        self.name, self.weights, self.padding = name, weights, calibration.padding
        self._calibration, self._recordings, self._device = calibration, recordings, device
        self._copies = _copies_on(device, block) if recordings else {}
        self._block = self._copies.get(block, block)

    def run(self, number: int, is_last: bool = False) -> None:
        """Run the block on a batch. Without recordings, that takes a pass of the whole model.

        If this `is_last` run on the batch and the block will not change, its outputs are kept for
        the next block, which saves running it once more.
        """
        if not self._recordings:
            self._calibration.run(self._calibration.batches[number])
            return
        recording = self._recordings[number]
        self.padding.masks = recording.calls[0].masks
        with self.padding.watching(self._block):
            (recording.advance if is_last else recording.run)(self._block, self._device)

    def watching(
        self,
        weights: list[ChosenWeight],
        handle: Callable[[ModuleCall, list[tuple[ChosenWeight, Use]]], object],
    ) -> AbstractContextManager[None]:
        """Pass each call of the layers of `weights` to `handle`, with the weights that it uses."""
        uses: dict[nn.Module, list[tuple[ChosenWeight, Use]]] = {}
        for weight in weights:
            for use in weight.uses:
                uses.setdefault(self._copies.get(use.module, use.module), []).append((weight, use))
        return intercepting(uses, lambda call: handle(call, uses[call.module]))


def visit_blocks(
    model: nn.Module,
    weights: list[ChosenWeight],
    batch_loss: BatchLoss[Batch],
    batches: list[Batch],
    device: torch.device | None,
) -> Iterator[BlockVisit[Batch]]:
    """Yield the blocks that have `weights`. The caller prunes each before it asks for the next."""
    names = find_blocks(model, {use.module for weight in weights for use in weight.uses})
    calibration = Calibration(model, list(names), batch_loss, batches)
    order = calibration.order
    if not order:
        raise MaskError(
            "batch_loss: called none of the layers to prune. It has to run this model, not a copy."
        )
    blocks_of = _blocks_of(weights, list(dict.fromkeys([*order, *names])))
    waiting: dict[nn.Module, list[ChosenWeight]] = {}
    for weight, blocks in blocks_of.items():
        waiting.setdefault(blocks[0], []).append(weight)

    def visit(block: nn.Module, recordings: list[Recording]) -> BlockVisit[Batch]:
        own = waiting.pop(block)
        # A weight that serves in several calls has inputs that this call's recordings lack.
        if any(sum(calibration.calls[b] for b in blocks_of[weight]) != 1 for weight in own):
            recordings = []
        return BlockVisit(names[block], block, own, calibration, recordings, device)

    for chain, is_recorded in _chains(calibration, set(waiting)):
        recordings = calibration.recordings(chain) if is_recorded else []
        for number in chain:
            if order[number] in waiting:
                yield visit(order[number], recordings)
            behind = [each for each in recordings if len(each.calls) == chain.stop - number]
            if behind and number != chain[-1]:
                _advance(behind, order[number], device)
        recordings.clear()
    for block in list(waiting):
        yield visit(block, [])


def _blocks_of(
    weights: list[ChosenWeight], blocks: list[nn.Module]
) -> dict[ChosenWeight, list[nn.Module]]:
    """The blocks that use each weight, in the order of `blocks`."""
    weights_in: dict[nn.Module, list[ChosenWeight]] = {}
    for weight in weights:
        for use in weight.uses:
            weights_in.setdefault(use.module, []).append(weight)
    found: dict[ChosenWeight, list[nn.Module]] = {}
    for block in blocks:
        for weight in dict.fromkeys(w for m in block.modules() for w in weights_in.get(m, ())):
            found.setdefault(weight, []).append(block)
    return found


def _chains(calibration: Calibration[Batch], wanted: set[nn.Module]) -> list[tuple[range, bool]]:
    """Ranges of calls that cover each wanted block's first, and whether they can be recorded."""
    firsts = {block: number for number, block in reversed(list(enumerate(calibration.order)))}
    numbers = sorted(firsts[block] for block in wanted & firsts.keys())
    chains = []
    while numbers:
        chain = calibration.chain_from(numbers[0], numbers[-1] + 1)
        covered = [number for number in numbers if number in chain] or numbers[:1]
        chains.append((range(covered[0], covered[-1] + 1), bool(chain)))
        numbers = numbers[len(covered) :]
    return chains


def _advance(recordings: list[Recording], block: nn.Module, device: torch.device | None) -> None:
    block = _copies_on(device, block).get(block, block)
    for recording in recordings:
        recording.advance(block, device)


def _copies_on(device: torch.device | None, block: nn.Module) -> dict[nn.Module, nn.Module]:
    """A copy of each module of the block. The model never moves, so no error can strand it."""
    if device is None:
        return {}
    return dict(zip(block.modules(), copy.deepcopy(block).to(device).modules(), strict=True))
