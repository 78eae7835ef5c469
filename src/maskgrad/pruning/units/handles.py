"""What a user sees of a group of units, and the masks that drop some of them."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from maskgrad.core.selection import Shape, unwrapped
from maskgrad.pruning.units.graph import Kind, Role, TensorAxis
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.pretrained import guard_masked_models
from maskgrad.pruning.units.skipping import Skip, set_skip


@dataclass(frozen=True, eq=False)
class UnitSlice:
    """Where the units of a group lie in one parameter.

    Attributes:
        param: The parameter's name.
        axis: The axis along which they lie.
        units: For each of `indices`, the number of its unit in the group, in rising order.
        indices: Positions on that axis.
        role: `"makes"` for a weight's outputs and `"reads"` for its inputs; `"carries"` for a bias,
            a norm or a table; `"shares"` for keys and values, which go with their last query head.
        blocks: More than 1 if equal parts of axis 0 each have their own units on this axis, as in
            a grouped convolution. `indices` then count on from one part to the next.
    """

    param: str
    axis: int
    units: Tensor = field(repr=False)
    indices: Tensor = field(repr=False)
    role: Role
    blocks: int = 1


@dataclass(frozen=True)
class UnitGroup:
    """Units that run through the same layers.

    Attributes:
        weights: The names of the weights that make them.
        size: How many they are.
        width: How many outputs of the first weight make one of them: more than 1 for heads.
        reason: Why they are left alone, or None if they can go.
        name: Their key in dicts by group: the first weight, numbered if it makes several groups.
        kind: `"channels"`, which includes neurons; `"heads"`; `"width"` for channels under a layer,
            RMS or group norm; `"recurrent"` or `"experts"`.
        macs: The multiply-adds that one unit saves on average, while all other groups are whole.
        counts: How many may stay, in rising order. 0 removes a residual branch.
        slices: Where they lie in each parameter.
    """

    weights: tuple[str, ...]
    size: int
    width: int
    reason: str | None
    name: str = ""
    kind: Kind = "channels"
    macs: float = 0.0
    counts: tuple[int, ...] = field(default=(), repr=False, compare=False)
    slices: tuple[UnitSlice, ...] = field(default=(), repr=False, compare=False)


class UnitMasks(dict[str, Tensor]):
    """Masks by name. `mg.prune(keep=...)` also tells the model's norms and routers what is gone."""

    def __init__(self, masks: Mapping[str, Tensor], skips: Mapping[str, Skip]) -> None:
        super().__init__(masks)
        self._skips = {unwrapped(f"{path}."): skip for path, skip in skips.items()}

    def __reduce__(self) -> tuple[object, ...]:
        # Without skips it pickles as an `OrderedDict`, which `weights_only=True` accepts.
        skips = {path[:-1]: skip for path, skip in self._skips.items()}
        return (
            (UnitMasks, (dict(self), skips))
            if skips
            else (OrderedDict, (), None, None, iter(self.items()))
        )

    def copy(self) -> "UnitMasks":
        return UnitMasks(self, {path[:-1]: skip for path, skip in self._skips.items()})

    def after_prune(self, model: object) -> None:
        """Hook the modules that have to skip units."""
        if self._skips and isinstance(model, nn.Module):
            for path, module in model.named_modules():
                if skip := self._skips.get(unwrapped(f"{path}.")):
                    set_skip(module, skip.added_to(module))
            guard_masked_models(model)


def describe(grouping: Grouping, shapes: dict[str, Shape]) -> list[UnitGroup]:
    """Describe each group of `grouping`."""
    graph, numbers = grouping.graph, grouping.numbers()
    places, saved = graph.filled(-1), graph.filled(0.0)
    for group in grouping.groups:
        places[group.units] = torch.arange(len(group.units), device="cpu")
    for count, labels in graph.other_macs:
        if labels is not None:
            saved.index_add_(0, labels, saved.new_full(labels.shape, count / len(labels)))
    queries = {
        int(k): row for keys, grid in graph.shared_keys for k, row in zip(keys, grid, strict=True)
    }
    is_key = graph.among([keys for keys, _ in graph.shared_keys])
    described, names = [], set()
    for number, (group, axes) in enumerate(
        zip(grouping.groups, grouping.axes_of_groups(), strict=True)
    ):
        slices: list[UnitSlice] = []
        shares: dict[str, float] = {}
        for axis in (axis for axis in axes if axis.name in shapes):
            labels = axis.labels.flatten()
            is_member = numbers[labels] == number
            if axis.saves_work:
                shares[axis.name] = max(shares.get(axis.name, 0), float(is_member.double().mean()))
            if len(own := (is_member & ~is_key[labels]).nonzero()[:, 0]):
                slices.append(_slice(axis, places[labels[own]], own, axis.role))
            if len(shared := (is_member & is_key[labels]).nonzero()[:, 0]):
                readers = torch.stack([queries[key] for key in labels[shared].tolist()])
                indices = shared.repeat_interleave(readers.shape[1])
                slices.append(_slice(axis, places[readers.flatten()], indices, "shares"))
        macs = float(saved[group.units].sum()) + sum(
            graph.uses.get(name, 0) * torch.Size(shapes[name]).numel() * share
            for name, share in shares.items()
        )
        weights = tuple(dict.fromkeys(axis.name for axis in axes if axis.role == "makes"))
        first = next((part for part in slices if part.role == "makes"), None)
        name, repeats = weights[0], 1
        while name in names:
            name = f"{weights[0]}:{(repeats := repeats + 1)}"
        names.add(name)
        described.append(
            UnitGroup(
                weights,
                len(group.units),
                1 if first is None else int((first.units == first.units[0]).sum()),
                group.reason,
                name,
                group.kind,
                macs / len(group.units),
                (len(group.units),) if group.reason else tuple(group.counts()),
                tuple(slices),
            )
        )
    return described


def channels_in_unit(group: UnitGroup) -> int:
    """How many channels one unit is, which leaves out the gates of a fused or recurrent weight."""
    return min(
        int((part.units == part.units[0]).sum()) for part in group.slices if part.role != "shares"
    )


def _slice(axis: TensorAxis, units: Tensor, indices: Tensor, role: Role) -> UnitSlice:
    order = units.argsort(stable=True)
    return UnitSlice(axis.name, axis.axis, units[order], indices[order], role, len(axis.labels))
