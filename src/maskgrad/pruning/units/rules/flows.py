"""What is known of each tensor while the model runs, and what a rule gets to work with."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maskgrad import _torch
from maskgrad.core.masks import mask_state, masks_of
from maskgrad.core.selection import param_refs
from maskgrad.pruning.units.graph import TensorAxis, UnitGraph
from maskgrad.pruning.units.sizes import sizes_of


class Unsupported(Exception):
    """A rule cannot follow the channels. The message, if any, says what the operation does."""


@dataclass(frozen=True)
class Flow:
    """The channels of a tensor.

    Attributes:
        axis: Where they lie, counted from the end, as broadcasting does.
        constants: The one value that a channel has everywhere and for any input, or else NaN.
        from_layer: False for a per-channel parameter, and for what is computed from such alone.
    """

    axis: int
    labels: Tensor
    constants: Tensor
    from_layer: bool = True

    def leading_to(self, output: Tensor, is_constant: Tensor | bool) -> "Flow":
        """The same channels in `output`, from which the constant ones take their values."""
        place: list[int | slice] = [0] * output.ndim
        place[self.axis] = slice(None)
        values = output[tuple(place)].detach().cpu().double()
        return replace(self, constants=values.where(torch.as_tensor(is_constant), math.nan))

    @property
    def is_constant(self) -> Tensor:
        return ~self.constants.isnan()


@dataclass
class Operation:
    """One call of a torch function.

    Attributes:
        flows: Those of its arguments before it ran, by their `id`.
        weights: The names of the arguments with several axes that a rule has accounted for.
    """

    name: str
    function: Callable[..., object]
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    flows: dict[int, Flow]
    output: Any = None
    weights: set[str] = field(default_factory=set)

    def get(self, place: int, name: str, default: object = None) -> Any:
        """An argument, whose type torch has already checked."""
        if place < len(self.arguments):
            return self.arguments[place]
        return self.keywords.get(name, default)

    @property
    def input(self) -> Tensor:
        """The first tensor among the arguments."""
        return next(tensors_in([self.arguments, self.keywords]))

    def flow(self, tensor: object) -> Flow | None:
        """The channels of one of the arguments."""
        return self.flows.get(id(tensor))


class Tracker:
    """The graph so far, and the flows of the tensors that are alive.

    Attributes:
        running: The modules whose `forward` is under way, outermost first.
        names: Of the model's parameters and buffers, by their `id`.
    """

    def __init__(self, model: nn.Module, zeros: bool) -> None:
        self.graph = UnitGraph()
        self.paths = {module: path for path, module in model.named_modules()}
        self.refs = {ref.name: ref for ref in param_refs(model)}
        self.names = {id(ref.parameter): n for n, ref in self.refs.items() if ref.storage is None}
        self.running: list[nn.Module] = []
        self._zeros = zeros
        self._flows = WeakIdKeyDictionary()

    def where(self, operation: str) -> str:
        """An operation with the module that it is in."""
        path = self.paths[self.running[-1]] if self.running else ""
        return f"{operation} in {path or 'the model'}"

    def flow(self, tensor: Tensor) -> Flow | None:
        """The channels of `tensor`, if it has any."""
        if id(tensor) in self.names:
            return self._stored_flow(tensor)
        flow, writes = self._flows.get(tensor, (None, None))
        if flow is not None and writes != _torch.write_count(tensor):
            self.graph.block(flow.labels, self.where("a write through a view"))
            return None
        return flow

    def set_flow(self, tensor: Tensor, flow: Flow) -> None:
        """Record the channels of an operation's result."""
        self._flows[tensor] = flow, _torch.write_count(tensor)

    def labels(self, tensor: Tensor, axis: int, blocks: int = 1) -> Tensor:
        """Those of an axis of a parameter or buffer, of shape (blocks, size)."""
        key = self.names[id(tensor)], axis
        if key not in self.graph.axes:
            labels = self.graph.new_labels(blocks * tensor.shape[axis]).view(blocks, -1)
            self.graph.axes[key] = TensorAxis(key[0], tuple(tensor.shape), axis, labels)
        if len(self.graph.axes[key].labels) != blocks:
            raise Unsupported("shares its weight among other groups")
        return self.graph.axes[key].labels

    def live(self, tensor: Tensor) -> Tensor | None:
        """The elements of a parameter that do not count as zero, or None for all."""
        ref = self.refs.get(self.names[id(tensor)])
        if self._zeros or ref is None:
            return (tensor != 0).cpu()
        return ~mask_state(ref).pruned.cpu() if masks_of(ref) else None

    def note_sizes(self, module: nn.Module, kind: re.Pattern[str], labels: Tensor) -> None:
        """Have the attributes of this kind that count `labels` follow them."""
        for name, size in sizes_of(module, kind).items():
            if size == labels.numel():
                full_name = f"{self.paths[module]}.{name}".removeprefix(".")
                self.graph.sizes.setdefault(full_name, labels.flatten())

    def _stored_flow(self, tensor: Tensor) -> Flow | None:
        axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
        if len(axes) != 1 or not tensor.is_floating_point() or not tensor.numel():
            return None
        values, live = tensor.detach().cpu().double().flatten(), self.live(tensor)
        # A zero that no mask holds is still meant to learn.
        is_learning = (values == 0) & (True if live is None else live.flatten())
        constants = values.masked_fill(is_learning, math.nan)
        return Flow(axes[0] - tensor.ndim, self.labels(tensor, axes[0])[0], constants, False)


Rule: TypeAlias = Callable[[Tracker, Operation], None]


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in nested arguments."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def aligned(
    tracker: Tracker, operation: Operation, tensors: list[Tensor]
) -> tuple[Flow, Tensor] | None:
    """Join the channels of tensors that broadcast. Returns them, and each tensor's constants."""
    flows = [operation.flow(tensor) for tensor in tensors]
    if not any(flows):
        return None
    lead = max(filter(None, flows), key=lambda flow: (flow.from_layer, len(flow.labels)))
    constants = lead.constants.new_full((len(tensors), len(lead.labels)), math.nan)
    for row, tensor, flow in zip(constants, tensors, flows, strict=True):
        if flow and flow.axis == lead.axis and len(flow.labels) == len(lead.labels):
            tracker.graph.join(lead.labels, flow.labels)
            row.copy_(flow.constants)
            continue
        reason = f"{tracker.where(operation.name)} ties them to channels that cannot be cut"
        if flow:
            tracker.graph.block(flow.labels, reason)
        if tensor.ndim >= -lead.axis and tensor.shape[lead.axis] > 1:
            if len(lead.labels) == 1:
                raise Unsupported("broadcasts them")
            tracker.graph.block(lead.labels, reason)
        elif tensor.numel() == 1 and id(tensor) in tracker.names:
            # Any value but zero, since only a mask on a channel makes that channel dead.
            row.fill_(1)
    return lead, constants
