"""Counting each parameter's trainable, frozen and pruned elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.anchor import hold_of
from maskgrad.core.changes import state_of
from maskgrad.core.distributed import is_sharded
from maskgrad.core.protocol import Layout, SparseModule
from maskgrad.core.scratch import evaluating
from maskgrad.core.slots import Slot
from maskgrad.core.stages import compute, stages_of
from maskgrad.gating.gate_stage import GateStage, keeping_random_state


@dataclass(frozen=True)
class Row:
    """One parameter. Each of its `total` elements is trainable, frozen or pruned.

    Attributes:
        shape: For a packed or sparse weight, the dense shape.
        kind: Those of "sparse", "packed", "gated" and "tied" that apply, or "gate".
        pruned: Includes the connections that a sparse layer lacks.
        closed: How many of the other elements a gate sets to zero in `eval()`.
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    total: int
    trainable: int
    frozen: int
    pruned: int
    closed: int

    @property
    def density(self) -> float:
        """The fraction that is neither pruned nor closed."""
        return density_of([self])


def density_of(rows: Sequence[Row]) -> float:
    total = sum(row.total for row in rows)
    return sum(row.total - row.pruned - row.closed for row in rows) / total if total else 1.0


def count(slot: Slot, helpers: set[nn.Module]) -> Row:
    if nn.parameter.is_lazy(slot.parameter):
        return Row(slot.name, (), "lazy", 0, 0, 0, 0, 0)
    layout, gate = sparse_layout(slot), _gate(slot)
    shape = layout.shape if layout else slot.shape
    kinds = {
        "sparse": layout,
        "packed": slot.is_packed,
        "gated": gate,
        "tied": len(slot.owners) > 1,
        "gate": slot.owners[0][0] in helpers,
    }
    if slot.is_packed or gate or hold_of(slot.parameter):
        trainable, frozen, is_closed = classes_of(slot)
        counts = [int(mask.count_nonzero()) for mask in (trainable, frozen, is_closed)]
    else:
        size = slot.parameter.numel()
        counts = [size, 0, 0] if slot.parameter.requires_grad else [0, size, 0]
    total, kind = math.prod(shape), ", ".join(name for name in kinds if kinds[name])
    pruned = total - counts[0] - counts[1]
    return Row(slot.name, shape, kind, total, counts[0], counts[1], pruned, counts[2])


def classes_of(slot: Slot) -> tuple[Tensor, Tensor, Tensor]:
    """Which stored elements are trainable and frozen, and which of those a gate has closed."""
    state = state_of(slot)
    closed = torch.zeros_like(state.pruned)
    gate, parameter = _gate(slot), slot.parameter
    if gate and not is_sharded(parameter) and _torch.has_values(parameter):
        modules = gate.gate.modules()
        with torch.no_grad(), evaluating(modules), keeping_random_state(parameter.device):
            closed = (gate.draw(compute(*slot.readers[0], until=gate)) == 0) & ~state.pruned
    return state.trainable, state.effectively_frozen & ~state.pruned, closed


def sparse_layout(slot: Slot) -> Layout | None:
    """Where a sparse layer's values lie, whether or not they are packed as well."""
    module, name = slot.readers[0]
    layout = module.layout() if isinstance(module, SparseModule) else None
    return layout if layout and layout.parameter == name else None


def printable(name: str) -> str:
    """`name` without characters that a terminal would obey."""
    return name if name.isprintable() else repr(name)


def percent(fraction: float) -> str:
    """Rounded, but never to 0% or 100%."""
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return f"{100 * fraction:.3g}%"


def _gate(slot: Slot) -> GateStage | None:
    module, name = slot.readers[0]
    stages = stages_of(module).get(name, ())
    return next((stage for stage in stages if isinstance(stage, GateStage)), None)
