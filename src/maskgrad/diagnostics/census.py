"""Counts each parameter's trainable, frozen and pruned elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import compute, evaluating
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks import bounds_of, mask_state, masks_of
from maskgrad.core.running import fork_rng
from maskgrad.core.selection import ParamRef
from maskgrad.gating import gate_of


@dataclass(frozen=True)
class SummaryRow:
    """One parameter. Each of its `total` elements is trainable, frozen or pruned.

    Attributes:
        shape: For a packed or sparse weight, the dense shape.
        kind: Those of "sparse", "packed", "gated", "bounded" and "tied" that apply, or "gate".
        pruned: Includes the connections that a sparse layer lacks.
        closed: How many of the other elements a gate sets to zero in `eval()`. Not counted on a
            sharded or meta model.
        macs: The multiply-adds of the dense weight on the example inputs; None without those.
        live_macs: The same for its elements that are neither pruned nor closed.
        dead_units: How many of the units that it makes `mg.shrink` would remove.
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    total: int
    trainable: int
    frozen: int
    pruned: int
    closed: int
    macs: int | None = None
    live_macs: int | None = None
    dead_units: int | None = None

    @property
    def density(self) -> float:
        """The fraction that is neither pruned nor closed."""
        return overall_density([self])


def overall_density(rows: Sequence[SummaryRow]) -> float:
    """Compute the fraction of these rows' elements that is neither pruned nor closed."""
    total = sum(row.total for row in rows)
    return sum(row.total - row.pruned - row.closed for row in rows) / total if total else 1.0


def count_elements(ref: ParamRef, helpers: set[nn.Module]) -> SummaryRow:
    """Count the elements of one parameter. `helpers` are the model's gates."""
    if nn.parameter.is_lazy(ref.parameter):
        return SummaryRow(ref.name, (), "lazy", 0, 0, 0, 0, 0)
    shape, gate = ref.shape, gate_of(ref)
    kinds = {
        **{storage.kind: True for storage in (ref.sparse, ref.storage) if storage},
        "gated": gate,
        "bounded": bounds_of(ref),
        "tied": len(ref.owners) > 1,
        "gate": ref.owners[0][0] in helpers,
    }
    if ref.has_fixed_masks or gate or masks_of(ref):
        trainable, frozen, is_closed = classify_elements(ref)
        counts = [int(mask.count_nonzero()) for mask in (trainable, frozen, is_closed)]
    else:
        size = ref.parameter.numel()
        counts = [size, 0, 0] if ref.parameter.requires_grad else [0, size, 0]
    total, kind = math.prod(shape), ", ".join(name for name in kinds if kinds[name])
    pruned = total - counts[0] - counts[1]
    return SummaryRow(ref.name, shape, kind, total, counts[0], counts[1], pruned, counts[2])


def classify_elements(ref: ParamRef) -> tuple[Tensor, Tensor, Tensor]:
    """Return masks of the stored elements that are trainable, frozen, and closed by a gate."""
    state = mask_state(ref)
    closed = torch.zeros_like(state.pruned)
    gate, parameter = gate_of(ref), ref.parameter
    if gate and not is_sharded(parameter) and _torch.has_values(parameter):
        modules = gate.gate.modules()
        with torch.no_grad(), evaluating(modules), fork_rng([parameter.device]):
            closed = (gate.draw(compute(*ref.readers[0], until=gate)) == 0) & ~state.pruned
    return state.trainable, state.effectively_frozen & ~state.pruned, closed


def printable(name: str) -> str:
    """Escape the control characters in `name`, which a terminal would act on."""
    return name if name.isprintable() else repr(name)


def percent(fraction: float) -> str:
    """Format a fraction as a percentage, without rounding it to 0% or 100%."""
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return f"{100 * fraction:.3g}%"
