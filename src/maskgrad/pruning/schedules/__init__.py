"""Masks that change during training. Call `schedule.step()` after each optimizer step.

A schedule leaves frozen elements alone, and its sparsity is a fraction of the others.
"""

from maskgrad.pruning.schedules.base import Schedule
from maskgrad.pruning.schedules.dynamic import SET, RigL
from maskgrad.pruning.schedules.gradual import Gradual

__all__ = ["SET", "Gradual", "RigL", "Schedule"]
