"""Going through the blocks in order, so that each is measured behind the pruned earlier ones."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskgrad.errors import MaskError
from maskgrad.pruning.oneshot.blocks import find_blocks
from maskgrad.pruning.oneshot.calibration import Calibration
from maskgrad.pruning.oneshot.recordings import Recording
from maskgrad.pruning.oneshot.statistics import Grams
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import Batch, BatchLoss


class MeasuredBlock(NamedTuple):
    """A block's weights, with the statistics of those whose layers were called."""

    name: str
    weights: list[ChosenWeight]
    grams: dict[ChosenWeight, Tensor]


def measured_blocks(
    model: nn.Module,
    weights: list[ChosenWeight],
    batch_loss: BatchLoss[Batch],
    batches: list[Batch],
    device: torch.device | None,
) -> Iterator[MeasuredBlock]:
    """The blocks, one by one. The caller prunes each before it asks for the next."""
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

    def measure(block: nn.Module, recordings: list[Recording]) -> MeasuredBlock:
        own = waiting.pop(block)
        # A weight that serves in several calls has inputs that this call's recordings lack.
        if any(sum(calibration.calls[b] for b in blocks_of[weight]) != 1 for weight in own):
            recordings = []
        copies = _copies_on(device, block) if recordings else {}
        grams = Grams(own, lambda: calibration.tokens, copies, device)
        with grams.watching():
            for recording in recordings:
                calibration.tokens = recording.calls[0].tokens
                recording.run(copies.get(block, block), device, grams.add)
            if not recordings:
                calibration.run_all()
        return MeasuredBlock(names[block], own, grams.sums)

    for chain, is_recorded in _chains(calibration, set(waiting)):
        recordings = calibration.recordings(chain) if is_recorded else []
        for number in chain:
            if order[number] in waiting:
                yield measure(order[number], recordings)
            if recordings and number != chain[-1]:
                _advance(recordings, order[number], device)
        recordings.clear()
    for block in list(waiting):
        yield measure(block, [])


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
