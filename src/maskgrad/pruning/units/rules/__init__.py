"""How channels pass through torch's functions. One without a rule leaves its units alone.

To add a rule, write a function of a `Tracker` and an `Operation` that joins the labels which have
to go together and sets the flow of the output. Enter it in its file's `RULES`, under the name of
the torch function. `modules` has the rules for layers that are traced as a whole.
"""

from maskgrad.pruning.units.rules import elementwise, layers, products, rearranging
from maskgrad.pruning.units.rules.flows import Flow, Frame, Operation, Rule, Tracker, Unsupported
from maskgrad.pruning.units.rules.modules import is_routed, rule_for_module

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | products.RULES | rearranging.RULES

__all__ = [
    "RULES",
    "Flow",
    "Frame",
    "Operation",
    "Rule",
    "Tracker",
    "Unsupported",
    "is_routed",
    "rule_for_module",
]
