"""Holding elements through `optimizer.step()`, and keeping its state in line with the masks."""

from maskgrad.core.masks.optimizers import releasing, stepping
from maskgrad.core.masks.optimizers.optimizer_state import (
    align_weight_copies,
    check_optimizer,
    move_elements,
    parameters_of,
    reset_elements,
    reset_parameters,
)
from maskgrad.core.masks.optimizers.stepping import before_step, require_new_masks, retire

__all__ = [
    "align_weight_copies",
    "before_step",
    "check_optimizer",
    "move_elements",
    "parameters_of",
    "releasing",
    "require_new_masks",
    "reset_elements",
    "reset_parameters",
    "retire",
    "stepping",
]
