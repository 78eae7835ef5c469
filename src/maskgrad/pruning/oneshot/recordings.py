"""The calls of consecutive blocks on one batch, kept so that they can be made one at a time."""

import copy
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Slot:
    """Stands for an output of an earlier call: the call's number, and its place among them."""

    call: int
    place: int


class BlockCall(NamedTuple):
    """One call of a block.

    Attributes:
        inputs: Its arguments and keywords, with a `Slot` for each that another block makes.
        tokens: False at padding, if that is known.
        autocast: The dtype of the autocast that it ran under, if any.
    """

    inputs: object
    tokens: Tensor | None
    autocast: torch.dtype | None


class Recording:
    """The calls that remain to be made for one batch, and the outputs that they need."""

    def __init__(self, calls: list[BlockCall]) -> None:
        self.calls = deque(calls)
        self._needs = Counter(slot for call in calls for slot in _slots(call))
        self._outputs: dict[Slot, object] = {}
        self._made = 0

    def run(
        self,
        block: nn.Module,
        device: torch.device | None = None,
        hook: Callable[..., None] | None = None,
    ) -> object:
        """Make the next call, and stay before it. `hook` serves as the block's forward pre-hook."""
        call, copies = self.calls[0], {}

        def fill(leaf: object) -> object:
            leaf = self._outputs[leaf] if isinstance(leaf, Slot) else leaf
            # A block may write to its input, or add to a key-value cache.
            if id(leaf) not in copies:
                copies[id(leaf)] = _copied(leaf, device)
            return copies[id(leaf)]

        arguments, keywords = cast(tuple[tuple, dict], map_leaves(fill, call.inputs))
        kind = (device or first_device((arguments, keywords))).type
        with torch.autocast(kind, call.autocast, enabled=call.autocast is not None):
            if hook:
                hook(block, arguments, keywords)
            # The block's own hooks ran when the call was recorded.
            return block.forward(*arguments, **keywords)

    def advance(self, block: nn.Module, device: torch.device | None = None) -> object:
        """Make the next call and go past it. What later ones need returns to its old device."""
        outputs = self.run(block, device)
        call = self.calls.popleft()
        home = first_device([self._outputs[slot] for slot in _slots(call)] or call.inputs)
        for slot in _slots(call):
            self._needs[slot] -= 1
            if not self._needs[slot]:
                del self._outputs[slot]
        for place, leaf in enumerate(leaves(outputs)):
            if self._needs[slot := Slot(self._made, place)]:
                self._outputs[slot] = leaf.to(home) if device and isinstance(leaf, Tensor) else leaf
        self._made += 1
        return outputs


def map_leaves(function: Callable[[object], object], tree: object) -> object:
    """A copy of nested tuples, lists and dicts, with `function` applied to all else but None."""
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    return None if tree is None else function(tree)


def leaves(tree: object) -> list[object]:
    """What `map_leaves` visits, in its order."""
    if isinstance(tree, tuple | list | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [leaf for item in items for leaf in leaves(item)]
    return [] if tree is None else [tree]


def first_device(tree: object) -> torch.device:
    """That of the first tensor in `tree`, or the CPU."""
    tensors = (leaf for leaf in leaves(tree) if isinstance(leaf, Tensor))
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _slots(call: BlockCall) -> list[Slot]:
    return [leaf for leaf in leaves(call.inputs) if isinstance(leaf, Slot)]


def _copied(leaf: object, device: torch.device | None) -> object:
    if isinstance(leaf, Tensor):
        return leaf.to(device or leaf.device, copy=True)
    return leaf if callable(leaf) else copy.deepcopy(leaf)
