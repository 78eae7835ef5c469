"""Differentiable masks: given for a block, or learned as gates."""

from maskgrad.gating import gates
from maskgrad.gating.attaching import Gates, add_gates, fixed_draw, penalty, remove_gates
from maskgrad.gating.blocks import Block
from maskgrad.gating.gate_transform import gate_of
from maskgrad.gating.masking import mask_grad, masked

__all__ = [
    "Block",
    "Gates",
    "add_gates",
    "fixed_draw",
    "gate_of",
    "gates",
    "mask_grad",
    "masked",
    "penalty",
    "remove_gates",
]
