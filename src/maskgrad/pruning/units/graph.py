"""What a trace finds: a label for each position of each layer's axes, and which belong together."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from maskgrad.core.selection import Shape


@dataclass
class TensorAxis:
    """An axis of a parameter or buffer.

    Attributes:
        labels: Of shape (blocks, size). Only axis 1 of a grouped convolution has several blocks,
            each for its part of axis 0.
    """

    name: str
    shape: Shape
    axis: int
    labels: Tensor

    def spread(self, by_label: Tensor) -> Tensor:
        """Each element's entry of `by_label`, in a shape that broadcasts to the tensor's."""
        values, shape = by_label[self.labels], [1] * len(self.shape)
        shape[self.axis] = self.shape[self.axis]
        if len(values) > 1:
            values = values.repeat_interleave(self.shape[0] // len(values), 0)
            shape[0] = self.shape[0]
        return values.view(shape)

    def kept_rows(self, kept: Tensor) -> Tensor:
        """The kept positions of each block. A depthwise layer's go whole, and give one row."""
        rows = kept[self.labels]
        return rows if len(rows) == 1 or rows.any(1).all() else rows[rows.any(1)][:1]

    def sums(self, tensor: Tensor) -> Tensor:
        """The sum of each slice of `tensor`, shaped like `labels`."""
        if len(self.labels) > 1:
            tensor = tensor.unflatten(0, (len(self.labels), -1)).movedim(2, 1)
        else:
            tensor = tensor.movedim(self.axis, 0)[None]
        return tensor[..., None].sum(tuple(range(2, tensor.ndim + 1))).cpu()


@dataclass
class Connection:
    """A weight that turns input channels into output channels.

    Attributes:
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
    """`weight` with the axes (groups, outputs, inputs, kernel)."""
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return grouped.transpose(1, 2) if is_transposed else grouped


@dataclass
class UnitGraph:
    """After `settle()`, labels that belong together are one number: that of their unit.

    Attributes:
        balances: Labels of shape (parts, size). All parts have to keep equally many.
        blocked: Labels that have to stay, with the reason.
        sizes: The labels that an attribute such as `out_channels` counts, by its full name.
        uses: In how many multiply-adds each element of a weight takes part.
        other_macs: Those of products without a weight, each with the labels that share them.
        untraced: The weights that make no units, with the reason.
    """

    count: int = 0
    axes: dict[tuple[str, int], TensorAxis] = field(default_factory=dict)
    connections: dict[str, Connection] = field(default_factory=dict)
    balances: list[Tensor] = field(default_factory=list)
    blocked: list[tuple[Tensor, str]] = field(default_factory=list)
    sizes: dict[str, Tensor] = field(default_factory=dict)
    uses: dict[str, float] = field(default_factory=dict)
    other_macs: list[tuple[int, Tensor | None]] = field(default_factory=list)
    untraced: dict[str, str] = field(default_factory=dict)
    _pairs: list[Tensor] = field(default_factory=list)

    def new_labels(self, count: int) -> Tensor:
        """Labels that nothing has yet."""
        self.count += count
        return torch.arange(self.count - count, self.count, device="cpu")

    def join(self, first: Tensor, second: Tensor) -> None:
        """Say that these labels, which broadcast, stand or fall together in pairs."""
        self._pairs.append(torch.stack(torch.broadcast_tensors(first, second)).flatten(1))

    def block(self, labels: Tensor, reason: str) -> None:
        """Say that these labels have to stay."""
        self.blocked.append((labels.flatten(), reason))

    def settle(self) -> None:
        """Replace each label by its unit."""
        unit = components(self.count, self._pairs)
        for axis in self.axes.values():
            axis.labels = unit[axis.labels]
        for connection in self.connections.values():
            connection.outputs, connection.inputs = (
                unit[connection.outputs],
                unit[connection.inputs],
            )
        self.balances = [unit[parts] for parts in self.balances]
        self.blocked = [(unit[labels], reason) for labels, reason in self.blocked]
        self.sizes = {name: unit[labels] for name, labels in self.sizes.items()}
        self.other_macs = [(n, at if at is None else unit[at]) for n, at in self.other_macs]
        self._pairs = []

    def filled(self, value: float) -> Tensor:
        """A tensor with `value` for each unit."""
        dtype = torch.float64 if isinstance(value, float) else None
        return torch.full((self.count,), value, dtype=dtype, device="cpu")

    def axes_by_name(self) -> dict[str, list[TensorAxis]]:
        """The labelled axes of each tensor."""
        found: dict[str, list[TensorAxis]] = {}
        for axis in self.axes.values():
            found.setdefault(axis.name, []).append(axis)
        return found

    def macs(self, shapes: dict[str, Shape], kept: Tensor) -> int:
        """The multiply-adds of the model if it had only the `kept` units."""
        total = float(self.macs_without_weights(kept))
        for name, uses in self.uses.items():
            axes = [self.axes[name, axis] for axis in (0, 1) if (name, axis) in self.axes]
            share = math.prod(float(axis.kept_rows(kept).double().mean()) for axis in axes)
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
