"""Differentiable masks: given for a block, or learned as gates."""

from maskgrad.gating import gates
from maskgrad.gating.attaching import add_gates, fixed_draw, penalty, remove_gates
from maskgrad.gating.masking import mask_grad, masked

__all__ = ["add_gates", "fixed_draw", "gates", "mask_grad", "masked", "penalty", "remove_gates"]
