"""Pickled units and shrunk models of earlier releases."""

from typing import Any

from maskgrad.migrations.unpickling import Attributes, Upgrade
from maskgrad.pruning import Units


def _restore_units(units: Units, attributes: Attributes) -> None:
    """0.2.0 kept its groups as bare tensors, and did not record which axes make or read units."""
    vars(units).update(attributes)
    if "_members" in attributes:
        return
    old: Any = attributes["_grouping"]
    graph = type(old.graph)(**vars(old.graph))
    for name, connection in graph.connections.items():
        graph.axes[name, int(connection.is_transposed)].role = "makes"
        graph.axes[name, int(not connection.is_transposed)].role = "reads"
    graph.blocked[:0] = [pair for pair in zip(old.groups, old.reasons, strict=True) if pair[1]]
    units._describe(type(old)(graph), set())


# Not among `UPGRADES`, since a pickle of the class itself has to give `mg.Units`.
Units.__setstate__ = _restore_units  # type: ignore[attr-defined]

MOVED: dict[str, str] = {
    "pruning.units.units:UnitGroup": "pruning:UnitGroup",
    "pruning.units.units:Units": "pruning:Units",
}
UPGRADES: dict[str, Upgrade] = {}
