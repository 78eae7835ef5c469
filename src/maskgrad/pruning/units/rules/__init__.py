"""How channels pass through torch's functions. One without a rule leaves its units alone."""

from maskgrad.pruning.units.rules import elementwise, layers, rearranging
from maskgrad.pruning.units.rules.flows import (
    Flow,
    Operation,
    Rule,
    Tracker,
    Unsupported,
    tensors_in,
)
from maskgrad.pruning.units.rules.layers import linear

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | rearranging.RULES

__all__ = ["RULES", "Flow", "Operation", "Tracker", "Unsupported", "linear", "tensors_in"]
