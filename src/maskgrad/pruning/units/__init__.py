"""Whole channels, neurons, heads, experts and blocks: finding, masking and cutting them out.

`tracing` runs the model once, and the `rules` follow each channel through each operation into a
`UnitGraph`. `grouping` sorts its units into groups, `probing` tries each out, and `selecting` makes
masks for them. `shrinking` finds the units that are `dead` and the modules that can go (`depth`),
`resizing` puts the smaller tensors into the model, and `pretrained` gives it a config to match.
"""

from maskgrad.pruning.units.dead import Usage, usage_of
from maskgrad.pruning.units.files import resize_to, shrunk_sizes
from maskgrad.pruning.units.handles import UnitGroup, UnitSlice
from maskgrad.pruning.units.resizing import Resize, resize
from maskgrad.pruning.units.selecting import Units
from maskgrad.pruning.units.shrinking import shrink

__all__ = [
    "Resize",
    "UnitGroup",
    "UnitSlice",
    "Units",
    "Usage",
    "resize",
    "resize_to",
    "shrink",
    "shrunk_sizes",
    "usage_of",
]
