"""Whole channels, neurons and heads: finding them, masking them and cutting them out.

`tracing` runs the model once, and the `rules` follow each channel through each operation into a
`UnitGraph`. `grouping` sorts its units into groups, from which `Units` selects. `shrink` finds
those that are `dead`, and `resizing` puts the smaller tensors into the model.
"""

from maskgrad.pruning.units.configs import matching_configs
from maskgrad.pruning.units.dead import Usage, usage_of
from maskgrad.pruning.units.resizing import Resize, resize, shrunk_sizes
from maskgrad.pruning.units.running import ExampleInputs
from maskgrad.pruning.units.shrinking import shrink
from maskgrad.pruning.units.sizes import is_size_name
from maskgrad.pruning.units.units import UnitGroup, Units

__all__ = [
    "ExampleInputs",
    "Resize",
    "UnitGroup",
    "Units",
    "Usage",
    "is_size_name",
    "matching_configs",
    "resize",
    "shrink",
    "shrunk_sizes",
    "usage_of",
]
