"""The calls of consecutive blocks on one batch, kept so that they can be made one at a time."""

import copy
from collections import Counter, deque
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from maskgrad.core.running import leaves, map_leaves, tensors_in
from maskgrad.pruning.scores import TokenMasks


class Slot:
    """Stands for an output of an earlier call. It is no dataclass, so that it counts as a leaf.

    Attributes:
        key: The number of that call, and the output's place among its leaves.
    """

    def __init__(self, call: int, place: int) -> None:
        self.key = call, place


class BlockCall(NamedTuple):
    """One call of a block.

    Attributes:
        inputs: Its arguments and keywords, with a `Slot` for each that another block makes.
        masks: The padding masks that applied to it.
        autocast: The dtype of the autocast that it ran under, if any.
    """

    inputs: object
    masks: TokenMasks
    autocast: torch.dtype | None


class Recording:
    """The calls that remain to be made for one batch, and the outputs that they need."""

    def __init__(self, calls: list[BlockCall]) -> None:
        self.calls = deque(calls)
        self._needs = Counter(slot for call in calls for slot in _slots(call))
        self._outputs: dict[tuple[int, int], object] = {}
        self._made = 0

    def run(self, block: nn.Module, device: torch.device | None = None) -> object:
        """Make the next call without consuming it."""
        call, copies = self.calls[0], {}

        def fill(leaf: object) -> object:
            leaf = self._outputs[leaf.key] if isinstance(leaf, Slot) else leaf
            # A block may write to its input, or add to a key-value cache.
            if id(leaf) not in copies:
                copies[id(leaf)] = _copied(leaf, device)
            return copies[id(leaf)]

        arguments, keywords = cast(tuple[tuple, dict], map_leaves(fill, call.inputs))
        kind = (device or first_device((arguments, keywords))).type
        with torch.autocast(kind, call.autocast, enabled=call.autocast is not None):
            # The block's own hooks ran when the call was recorded.
            return block.forward(*arguments, **keywords)

    def advance(self, block: nn.Module, device: torch.device | None = None) -> object:
        """Make the next call and consume it. Outputs are kept on the device of its inputs."""
        outputs = self.run(block, device)
        call = self.calls.popleft()
        home = first_device([self._outputs[slot] for slot in _slots(call)] or call.inputs)
        for slot in _slots(call):
            self._needs[slot] -= 1
            if not self._needs[slot]:
                del self._outputs[slot]
        for place, leaf in enumerate(leaves(outputs)):
            if self._needs[slot := (self._made, place)]:
                self._outputs[slot] = leaf.to(home) if device and isinstance(leaf, Tensor) else leaf
        self._made += 1
        return outputs


def first_device(tree: object) -> torch.device:
    """Return the device of the first tensor in `tree`, or the CPU."""
    return next((tensor.device for tensor in tensors_in(tree)), torch.device("cpu"))


def _slots(call: BlockCall) -> list[tuple[int, int]]:
    return [leaf.key for leaf in leaves(call.inputs) if isinstance(leaf, Slot)]


def _copied(leaf: object, device: torch.device | None) -> object:
    if isinstance(leaf, Tensor):
        return leaf.to(device or leaf.device, copy=True)
    return leaf if callable(leaf) else copy.deepcopy(leaf)
