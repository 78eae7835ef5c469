"""Which units have no effect on the outputs."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskgrad.core.masks import bounds_of, mask_state
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import param_refs
from maskgrad.pruning.units.graph import UnitGraph
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.probing import Prober
from maskgrad.pruning.units.skipping import active_skip
from maskgrad.pruning.units.tracing import trace


def units_to_keep(
    model: nn.Module, grouping: Grouping, may_be_empty: Tensor | None = None
) -> Tensor:
    """The units that reach an output, and the fewest others that keep each tensor's shape valid.

    Args:
        may_be_empty: The units of which none has to stay, since their tensors go altogether.
    """
    graph, kept = grouping.graph, ~grouping.is_free
    foldable = _foldable_outputs(model, graph)
    mixed = []
    for path, mixer in graph.mixers.items():
        skip = active_skip(model.get_submodule(path))
        mixed.append(mixer.labels if not skip or skip.gone is None else mixer.labels[~skip.gone])
        kept[mixed[-1]] |= mixer.axis is None
    while True:
        before = int(kept.sum())
        for connection in reversed(graph.connections.values()):
            rows, constants = kept[connection.outputs], connection.constants
            needed = constants.isnan() & _reached(connection.links, rows)
            if (constants.nan_to_num() != 0).any():
                rows = rows & ~foldable[connection.weight]
                needed |= (constants != 0) & _reached(connection.links, rows)
            kept[connection.inputs[needed]] = True
        for labels in mixed:
            kept[labels] = kept[labels].any()
        grouping.with_keys(kept)
        if int(kept.sum()) == before:
            _fill_up(grouping, kept, may_be_empty)
        if int(kept.sum()) == before:
            return kept


def _reached(links: Tensor | None, rows: Tensor) -> Tensor:
    """The inputs that have a link to one of these outputs."""
    return rows.any(1, keepdim=True) if links is None else (links & rows[..., None]).any(1)


def _foldable_outputs(model: nn.Module, graph: UnitGraph) -> dict[str, Tensor]:
    """For each weight, the outputs whose bias can take up a constant."""
    refs = {ref.name: ref for ref in param_refs(model)}
    users = Counter(connection.bias for connection in graph.connections.values())
    found = {}
    for name, connection in graph.connections.items():
        ref = refs.get(connection.bias or "")
        if ref and users[ref.name] == len(ref.owners) == 1 and bounds_of(ref) is None:
            found[name] = mask_state(ref).trainable.cpu().view(connection.outputs.shape)
        else:
            found[name] = torch.zeros_like(connection.outputs, dtype=torch.bool)
    return found


def _fill_up(grouping: Grouping, kept: Tensor, may_be_empty: Tensor | None) -> None:
    """Keep one unit of a family that has none, or else make the parts of each balance equal."""
    is_missing = ~torch.isin(grouping.family, grouping.family[kept])
    is_missing &= ~grouping.graph.among([keys for keys, _ in grouping.shared_keys])
    if may_be_empty is not None:
        is_missing &= ~may_be_empty
    # The last family first, since what its unit reads may be all that an earlier one needs.
    if is_missing.any():
        kept[is_missing.nonzero()[-1]] = True
        return
    grids = [queries[kept[queries].any(1)] for _, queries in grouping.shared_keys]
    for parts in filter(len, (*grouping.balances, *grids)):
        is_gone = ~kept[parts]
        kept[parts[is_gone & (is_gone.cumsum(1) > is_gone.sum(1).min())]] = True
    for parts, multiple in grouping.graph.multiples:
        is_gone = ~kept[parts]
        kept[parts[is_gone & (is_gone.cumsum(1) <= is_gone.sum(1, keepdim=True) % multiple)]] = True


@dataclass(frozen=True)
class Usage:
    """What one forward pass makes of a model's weights.

    Attributes:
        uses: In how many multiply-adds each element of a weight takes part.
        dead_units: For each weight, how many of the units that it makes `shrink` would remove.
        all_dead_units: The same for the model, in which a unit of several weights counts once.
        other_macs: The multiply-adds that involve no weight: all, and those of live units.
    """

    uses: dict[str, float]
    dead_units: dict[str, int]
    all_dead_units: int
    other_macs: tuple[int, int]


def usage_of(model: nn.Module, example: ExampleInputs) -> Usage:
    """Trace the model to count its work and its dead units."""
    graph, outputs = trace(model, example)
    grouping = Grouping(graph)
    in_branch = graph.among([group.units for group in grouping.groups if not group.least])
    kept = units_to_keep(model, grouping, in_branch)
    shrinking = [group for group in grouping.groups if not kept[group.units].all()]
    if Prober(model, example, outputs, grouping, by_value=False).leave_fixed_alone(shrinking):
        kept = units_to_keep(model, grouping, in_branch)
    dead = {name: int((~kept[c.outputs.unique()]).sum()) for name, c in graph.connections.items()}
    in_all = sum(int((~kept[group.units]).sum()) for group in grouping.groups)
    others = graph.macs_without_weights(graph.filled(True)), graph.macs_without_weights(kept)
    return Usage(graph.uses, dead, in_all, others)
