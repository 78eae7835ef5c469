"""What a trace finds: a label for each position of each layer's axes, and which belong together."""

import math
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from maskgrad.core.selection import Shape

Kind: TypeAlias = Literal["channels", "width", "recurrent", "heads", "experts"]
Role: TypeAlias = Literal["makes", "reads", "carries", "shares"]


@dataclass
class TensorAxis:
    """An axis of a parameter or buffer.

    Attributes:
        labels: Of shape (blocks, size). A grouped convolution's inputs and the neurons of stacked
            experts have several blocks, each for its part of axis 0.
        saves_work: False for the axis of experts, since each token still visits as many.
    """

    name: str
    shape: Shape
    axis: int
    labels: Tensor
    role: Role = "carries"
    saves_work: bool = True

    def spread(self, by_label: Tensor) -> Tensor:
        """Look up each element in `by_label`. The result broadcasts to the tensor's shape."""
        values, shape = by_label[self.labels], [1] * len(self.shape)
        shape[self.axis] = self.shape[self.axis]
        if len(values) > 1:
            values = values.repeat_interleave(self.shape[0] // len(values), 0)
            shape[0] = self.shape[0]
        return values.view(shape)

    def kept_rows(self, kept: Tensor) -> Tensor:
        """The kept positions of each block. A depthwise layer loses whole blocks: one row."""
        rows = kept[self.labels]
        return rows if len(rows) == 1 or rows.any(1).all() else rows[rows.any(1)][:1]

    def sums(self, tensor: Tensor) -> Tensor:
        """Sum each slice of `tensor`. The result is shaped like `labels`."""
        if len(self.labels) > 1:
            tensor = tensor.unflatten(0, (len(self.labels), -1)).movedim(self.axis + 1, 1)
        else:
            tensor = tensor.movedim(self.axis, 0)[None]
        return tensor[..., None].sum(tuple(range(2, tensor.ndim + 1))).cpu()


@dataclass
class Connection:
    """A weight that turns input channels into output channels.

    Attributes:
        bias: The bias that can take up a constant input, if there is one.
        outputs: Labels, of shape (groups, outputs of a group); `inputs` likewise.
        links: Of shape (groups, outputs, inputs): where the weight is not zero. None if everywhere.
        constants: The value of each input if it never varies, and NaN otherwise.
    """

    weight: str
    bias: str | None
    is_transposed: bool
    outputs: Tensor
    inputs: Tensor
    links: Tensor | None
    constants: Tensor


def by_group(weight: Tensor, groups: int, is_transposed: bool) -> Tensor:
    """View `weight` with the axes (groups, outputs, inputs, kernel)."""
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return grouped.transpose(1, 2) if is_transposed else grouped


@dataclass
class Mixer:
    """A norm or a router: a module whose output for one unit depends on all the others.

    Attributes:
        axis: Where a norm's input has the channels, from the end. None for a router.
        least: How many units the module needs.
    """

    axis: int | None
    labels: Tensor
    least: int = 1


@dataclass
class TracedCall:
    """What a module returned whose output is shaped like its input, apart from the channels.

    Attributes:
        constants: The value of each channel if it never varies, and NaN otherwise.
        outputs: The length of the tuple that it returned, or 0 for a bare tensor.
        is_block: Whether it is an item of a list of modules, and keeps the number of channels.
        is_identity: Whether such a block returned its input.
    """

    axis: int
    labels: Tensor
    constants: Tensor
    outputs: int
    is_block: bool
    is_identity: bool


@dataclass
class UnitGraph:
    """After `settle()`, labels that belong together are one number: that of their unit.

    Attributes:
        balances: Labels of shape (parts, size). All parts have to keep equally many.
        multiples: Labels of shape (parts, size), and a number. Each part keeps a multiple of it.
        shared_keys: Pairs of key heads, of shape (k,), and their query heads, of shape (k, r).
        blocked: Labels that have to stay, with the reason.
        kinds: Labels that are something other than plain channels.
        summed: Labels that take part in a sum of two activations, as a residual stream does.
        mixers, calls: By the name of the module.
        attention: The names of the modules that compute attention, in the order of their calls.
        sizes: The labels that an attribute such as `out_channels` counts, by its full name.
        ratios: The same for attributes that hold the query heads of one key head.
        uses: In how many multiply-adds each element of a weight takes part.
        other_macs: Those of products without a weight, each with the labels that share them.
        untraced: The weights that make no units, with the reason.
        unused: The shapes of the parameters that took part in nothing.
        buffers: The names among those of `axes` that are no parameters.
    """

    count: int = 0
    axes: dict[tuple[str, int], TensorAxis] = field(default_factory=dict)
    connections: dict[str, Connection] = field(default_factory=dict)
    balances: list[Tensor] = field(default_factory=list)
    multiples: list[tuple[Tensor, int]] = field(default_factory=list)
    shared_keys: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    blocked: list[tuple[Tensor, str]] = field(default_factory=list)
    kinds: list[tuple[Tensor, Kind]] = field(default_factory=list)
    summed: list[Tensor] = field(default_factory=list)
    mixers: dict[str, Mixer] = field(default_factory=dict)
    calls: dict[str, TracedCall] = field(default_factory=dict)
    attention: list[str] = field(default_factory=list)
    sizes: dict[str, Tensor] = field(default_factory=dict)
    ratios: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    uses: dict[str, float] = field(default_factory=dict)
    other_macs: list[tuple[int, Tensor | None]] = field(default_factory=list)
    untraced: dict[str, str] = field(default_factory=dict)
    unused: dict[str, Shape] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    _pairs: list[Tensor] = field(default_factory=list)

    def new_labels(self, count: int) -> Tensor:
        """Make labels that nothing has yet."""
        self.count += count
        return torch.arange(self.count - count, self.count, device="cpu")

    def join(self, first: Tensor, second: Tensor) -> None:
        """Record that these labels, which broadcast, stay or go together in pairs."""
        self._pairs.append(torch.stack(torch.broadcast_tensors(first, second)).flatten(1))

    def block(self, labels: Tensor, reason: str) -> None:
        """Record that these labels have to stay."""
        self.blocked.append((labels.flatten(), reason))

    def settle(self) -> None:
        """Replace each label by its unit."""
        unit = components(self.count, self._pairs)
        for holder in (*self.axes.values(), *self.mixers.values(), *self.calls.values()):
            holder.labels = unit[holder.labels]  # type: ignore[attr-defined]
        for each in self.connections.values():
            each.outputs, each.inputs = unit[each.outputs], unit[each.inputs]
        self.balances = [unit[parts] for parts in self.balances]
        self.multiples = [(unit[parts], number) for parts, number in self.multiples]
        self.shared_keys = [(unit[keys], unit[queries]) for keys, queries in self.shared_keys]
        self.blocked = [(unit[labels], reason) for labels, reason in self.blocked]
        self.kinds = [(unit[labels], kind) for labels, kind in self.kinds]
        self.summed = [unit[labels] for labels in self.summed]
        self.sizes = {name: unit[labels] for name, labels in self.sizes.items()}
        self.ratios = {name: (unit[a], unit[b]) for name, (a, b) in self.ratios.items()}
        self.other_macs = [(n, at if at is None else unit[at]) for n, at in self.other_macs]
        self._pairs = []

    def filled(self, value: float) -> Tensor:
        """A tensor with `value` for each unit."""
        dtype = torch.float64 if isinstance(value, float) else None
        return torch.full((self.count,), value, dtype=dtype, device="cpu")

    def among(self, labels: list[Tensor]) -> Tensor:
        """For each unit, whether it is in one of these tensors."""
        found = self.filled(False)
        for part in labels:
            found[part] = True
        return found

    def axes_by_name(self) -> dict[str, list[TensorAxis]]:
        """The labelled axes of each tensor."""
        found: dict[str, list[TensorAxis]] = {}
        for axis in self.axes.values():
            found.setdefault(axis.name, []).append(axis)
        return found

    def macs(self, shapes: dict[str, Shape], kept: Tensor) -> int:
        """The multiply-adds of the model if it had only the `kept` units."""
        total, axes = float(self.macs_without_weights(kept)), self.axes_by_name()
        for name, uses in self.uses.items():
            rows = [axis.kept_rows(kept) for axis in axes.get(name, ()) if axis.saves_work]
            share = math.prod(int(row.sum()) / max(row.numel(), 1) for row in rows)
            total += uses * math.prod(shapes[name]) * share
        return round(total)

    def macs_without_weights(self, kept: Tensor) -> int:
        """The part of `macs` that is attention and other products of activations."""
        return sum(
            count if labels is None else count * int(kept[labels].sum()) // len(labels)
            for count, labels in self.other_macs
        )


def components(count: int, pairs: list[Tensor]) -> Tensor:
    """For each number below `count`, the least that `pairs`, each of shape (2, n), lead it to."""
    roots = torch.arange(count, device="cpu")
    edges = torch.cat(pairs, 1) if pairs else roots.new_empty(2, 0)
    while (edges := edges[:, edges[0] != edges[1]]).numel():
        roots.scatter_reduce_(0, edges.amax(0), edges.amin(0), "amin")
        while not (jumped := roots[roots]).equal(roots):
            roots = jumped
        edges = roots[edges]
    return roots


def parents_of(name: str) -> list[str]:
    """The names of the modules around a tensor or module, outermost first, without the model."""
    return [name[:end] for end, letter in enumerate(name) if letter == "."]
