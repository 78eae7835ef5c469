"""What is known of each tensor while the model runs, and what a rule gets to work with."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maskgrad import _torch
from maskgrad.core.masks import mask_state, masks_of
from maskgrad.core.running import tensors_in
from maskgrad.core.selection import param_refs
from maskgrad.layer_types import weight_type
from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.graph import Mixer, Role, TensorAxis, UnitGraph


class Unsupported(Exception):
    """A rule cannot follow the channels. The message, if any, says what the operation does."""


@dataclass(frozen=True)
class Flow:
    """The channels of a tensor: which axis has them, and what is known of each.

    Attributes:
        axis: Where they lie, counted from the end, as broadcasting does.
        labels: For each position on that axis, its number in the `UnitGraph`. Positions whose
            labels are equal or joined there are kept or removed together.
        constants: The one value that a channel has everywhere and for any input, or else NaN.
        from_layer: False for a parameter, and for what is computed from parameters alone.
    """

    axis: int
    labels: Tensor
    constants: Tensor
    from_layer: bool = True

    @classmethod
    def varying(cls, axis: int, labels: Tensor, from_layer: bool = True) -> "Flow":
        """Channels of which none is known to be constant."""
        return cls(axis, labels, labels.double().fill_(math.nan), from_layer)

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
    """One call of a torch function, or of a module that has a rule of its own.

    Attributes:
        flows: The channels of its arguments before it ran, by their `id`.
        weights: The names of the parameters among them that a rule has labelled itself.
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
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments."""
        return tensors_in([self.arguments, self.keywords])

    @property
    def input(self) -> Tensor:
        """The first tensor among the arguments."""
        return self.tensors[0]

    def flow(self, tensor: object) -> Flow | None:
        """The channels of one of the arguments."""
        return self.flows.get(id(tensor))


@dataclass
class Frame:
    """A call of a module that is under way.

    Attributes:
        flow: The channels of its first tensor.
        blocked, summed: The lengths of the graph's lists of those names when the call began.
        is_norm: Whether it has taken statistics over the channels.
    """

    module: nn.Module
    inputs: list[Tensor] = field(default_factory=list)
    flow: Flow | None = None
    blocked: int = 0
    summed: int = 0
    is_norm: bool = False


class Tracker:
    """The graph so far, and the flows of the tensors that are alive.

    Attributes:
        frames: Outermost first.
        names: The names of the model's parameters and buffers, by their `id`.
        routers: For a tensor of indices, the call that returned it, and `len(graph.blocked)` then.
        transposed: For the transpose of a weight, that weight.
        origins: For a result without channels, the tensors that it was computed from elementwise.
        counted: The layers whose multiply-adds are counted from their inputs and outputs.
        dependents: Tensors without channels whose values would change if some labels went.
    """

    def __init__(self, model: nn.Module, zeros: bool) -> None:
        self.graph = UnitGraph()
        self.paths = {module: path for path, module in model.named_modules()}
        self.refs = {ref.name: ref for ref in param_refs(model)}
        self.names = {id(ref.parameter): n for n, ref in self.refs.items() if ref.storage is None}
        self.frames: list[Frame] = []
        self.routers = WeakIdKeyDictionary()
        self.transposed = WeakIdKeyDictionary()
        self.origins = WeakIdKeyDictionary()
        self.counted: set[nn.Module] = set()
        self.dependents = WeakIdKeyDictionary()
        self._zeros = zeros
        self._flows = WeakIdKeyDictionary()
        self._guessed: set[str] = set()
        self._sizes: dict[tuple[nn.Module, re.Pattern[str]], dict[str, int]] = {}

    @property
    def module(self) -> nn.Module:
        """The innermost module that is running."""
        return self.frames[-1].module if self.frames else next(iter(self.paths))

    def where(self, operation: str) -> str:
        """Name an operation with the module that it is in."""
        return f"{operation} in {self.paths[self.module] or 'the model'}"

    def flow(self, tensor: Tensor) -> Flow | None:
        """The channels of `tensor`, if it has any."""
        if id(tensor) in self.names:
            return self.stored_flow(tensor)
        if tensor in self.dependents:
            self.graph.block(*self.dependents[tensor])
        flow, writes = self._flows.get(tensor, (None, None))
        if flow is not None and writes != _torch.write_count(tensor):
            self.graph.block(flow.labels, self.where("a write through a view"))
            return None
        return flow

    def is_activation(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a result with channels."""
        return tensor in self._flows

    def set_flow(self, tensor: Tensor, flow: Flow) -> None:
        """Record the channels of an operation's result."""
        self._flows[tensor] = flow, _torch.write_count(tensor)

    def labels(self, tensor: Tensor, axis: int, blocks: int = 1, role: Role = "carries") -> Tensor:
        """Label an axis of a parameter or buffer. The labels have the shape (blocks, size)."""
        if id(tensor) not in self.names:
            raise Unsupported("has a computed weight or bias")
        key = self.names[id(tensor)], axis
        if key not in self.graph.axes:
            labels = self.graph.new_labels(blocks * tensor.shape[axis]).view(blocks, -1)
            self.graph.axes[key] = TensorAxis(key[0], tuple(tensor.shape), axis, labels)
        found = self.graph.axes[key]
        if len(found.labels) != blocks:
            raise Unsupported("shares its weight among other groups")
        if found.role == "carries":
            found.role = role
        return found.labels

    def live(self, tensor: Tensor) -> Tensor | None:
        """The elements of a parameter that do not count as zero, or None for all."""
        ref = self.refs.get(self.names[id(tensor)])
        if self._zeros or ref is None:
            return (tensor != 0).cpu()
        return ~mask_state(ref).pruned.cpu() if masks_of(ref) else None

    def sizes_of(self, module: nn.Module, kind: re.Pattern[str]) -> dict[str, int]:
        """The module's sizes of this kind, by their full names."""
        if (module, kind) not in self._sizes:
            found = sizes.sizes_of(module, kind).items()
            prefix = f"{self.paths[module]}.".lstrip(".")
            self._sizes[module, kind] = {prefix + key: size for key, size in found}
        return self._sizes[module, kind]

    def note_sizes(
        self, module: nn.Module, kind: re.Pattern[str], labels: Tensor, is_guess: bool = False
    ) -> None:
        """Let the attributes of this kind that count `labels` follow them.

        The first note of an attribute holds, but a guess gives way to any later note.
        """
        for name, size in self.sizes_of(module, kind).items():
            if size == labels.numel() and (name not in self.graph.sizes or name in self._guessed):
                self.graph.sizes[name] = labels.flatten()
                (self._guessed.add if is_guess else self._guessed.discard)(name)

    def note_statistics(self, flow: Flow) -> None:
        """Record that the running module normalises over these channels, or refuse.

        A masked model can skip channels only in a module that does nothing but normalise, and
        that has a parameter for each channel to show that it is pruned.
        """
        frame = self.frames[-1] if self.frames else Frame(self.module)
        own = list(frame.module.parameters(recurse=False))
        count = len(flow.labels)
        if not (
            frame.flow
            and len(frame.inputs) == 1
            and len(frame.flow.labels) == count
            and own
            and all(tensor.numel() == count and count in tensor.shape for tensor in own)
            and len(own) == len(list(frame.module.parameters()))
        ):
            raise Unsupported("mixes them, and is no norm layer with a scale for each")
        frame.is_norm = True
        self.graph.mixers[self.paths[frame.module]] = Mixer(frame.flow.axis, frame.flow.labels)
        self.graph.kinds.append((flow.labels, "width"))
        self.note_sizes(frame.module, sizes.CHANNELS, flow.labels)
        self.note_sizes(frame.module, sizes.WIDTHS, flow.labels)

    def stored_flow(self, tensor: Tensor, axis: int | None = None) -> Flow | None:
        """The channels of a parameter or buffer: by default its last axis that is longer than 1."""
        axes = [place - tensor.ndim for place, size in enumerate(tensor.shape) if size != 1]
        ref = self.refs.get(self.names[id(tensor)])
        if not (axes and tensor.is_floating_point() and tensor.numel()):
            return None
        if len(axes) > 1:
            entries = [weight_type(type(m), name) for m, name in ref.owners] if ref else []
            if any(entry and entry.product != "lookup" for entry in entries):
                return None
            axis = axes[-1] if axis is None or axis not in axes else axis
            role: Role = "makes" if any(entries) and axis == -1 else "carries"
            labels = self.labels(tensor, axis + tensor.ndim, role=role)[0]
            return Flow.varying(axis, labels, from_layer=False)
        values, live = tensor.detach().cpu().double().flatten(), self.live(tensor)
        # A zero that no mask holds is still meant to learn.
        is_learning = (values == 0) & (True if live is None else live.flatten())
        constants = values.masked_fill(is_learning, math.nan)
        return Flow(axes[0], self.labels(tensor, axes[0] + tensor.ndim)[0], constants, False)


Rule: TypeAlias = Callable[[Tracker, Operation], None]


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
        if flow and flow.axis != lead.axis and id(tensor) in tracker.names:
            flow = tracker.stored_flow(tensor, lead.axis)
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
            adopt(tracker, tensor, lead, reason)
        elif tensor.numel() == 1 and id(tensor) in tracker.names:
            # Any value but zero, since only a mask on a channel makes that channel dead.
            row.fill_(1)
    return lead, constants


def adopt(tracker: Tracker, tensor: Tensor, lead: Flow, reason: str) -> None:
    """Give the channels of `lead` to a tensor without any, or else leave them alone.

    That works if it is the same in each channel, as a tensor of zeros or an expanded mask is.
    """
    first = tensor.narrow(lead.axis, 0, 1).expand_as(tensor)
    if id(tensor) in tracker.names or not tensor.equal(first):
        tracker.graph.block(lead.labels, reason)
    elif tensor.shape[lead.axis] == len(lead.labels):
        tracker.set_flow(tensor, Flow.varying(lead.axis, lead.labels, from_layer=False))
        # Other layers may use the same origin, and then have to keep equally many.
        for origin in tracker.origins.pop(tensor, ()):
            if origin.ndim >= -lead.axis and origin.shape[lead.axis] > 1:
                adopt(tracker, origin, lead, reason)
