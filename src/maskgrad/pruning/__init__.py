"""Choosing masks: scores rate elements, `select` keeps the best, schedules do so in training."""

from maskgrad.pruning import schedules, scores
from maskgrad.pruning.selecting import select

__all__ = ["schedules", "scores", "select"]
