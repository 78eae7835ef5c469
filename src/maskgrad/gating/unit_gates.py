"""One gate for each unit of a group, such as a head, spread over the weights that read it."""

import fnmatch
from collections.abc import Mapping
from typing import Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor, nn

from maskgrad.core.selection import Params, broadcasts
from maskgrad.errors import MaskError, listed

Sites: TypeAlias = Mapping[str, tuple[int, Mapping[str, Tensor]]]
"""By group: its size, and for each weight that reads it, the unit of each element or -1."""


@runtime_checkable
class HasUnits(Protocol):
    """What `add_gates` needs of `mg.Units`."""

    def gate_sites(self) -> Sites:
        """Where the gates of each group apply."""


class UnitGates(nn.Module):
    """The mask of one weight, from the gates of all groups that it reads. Pickles name this class.

    It is no part of the model. Each of its gates is, once, however many weights share it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.ModuleList()
        self.sites: list[tuple[int, Tensor]] = []

    def add(self, gate: nn.Module, size: int, units: Tensor) -> None:
        """Apply a gate of `size` units, where `units` has the unit of each element."""
        self.gates.append(gate)
        self.sites.append((size, units))

    def forward(self, weight: Tensor) -> Tensor:
        mask = weight.new_ones(())
        for gate, (size, units) in zip(self.gates, self.sites, strict=True):
            values = gate(weight.new_ones(size))
            if not (isinstance(values, Tensor) and broadcasts(values.shape, (size,))):
                raise MaskError(
                    f"gate: {type(gate).__name__} did not return one value for each of {size} "
                    "units. Make the gate from the 1-D tensor that its factory is given."
                )
            # The index -1 finds the 1 at the end.
            values = torch.cat([values.expand(size), values.new_ones(1)])
            mask = mask * values[units.to(values.device)]
        return mask


def choose_groups(units: object, params: Params, exclude: Params) -> Sites:
    """The sites of the groups whose names match `params` and not `exclude`."""
    if not isinstance(units, HasUnits):
        raise MaskError(f"units: got a {type(units).__name__}, expected an mg.Units or None.")
    sites = {name: site for name, site in units.gate_sites().items() if site[1]}
    chosen = set(sites) if params is None else _matching(sites, params, "params")
    chosen -= set() if exclude is None else _matching(sites, exclude, "exclude")
    if not chosen:
        raise MaskError("units: no group is left to gate. print(units) lists the groups.")
    return {name: site for name, site in sites.items() if name in chosen}


def _matching(sites: Sites, patterns: Params, argument: str) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        names = {name for name in sites if fnmatch.fnmatchcase(name, str(pattern))}
        if not names:
            raise MaskError(
                f"{argument}: got {pattern!r}, expected a name or pattern for groups of units, "
                f"which are {listed(list(sites))}."
            )
        found |= names
    return found
