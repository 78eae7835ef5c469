"""Pruning without retraining.

`verb` takes the weights and their `amounts`, and `walk` visits the model's `blocks`, which
`calibration` runs one at a time from `recordings` of their inputs. `statistics` sums each layer's
inputs, and `fitting` hands each matrix with its `budget` to a method: `admm`, `sparsegpt` or Wanda.
`matching` takes the same walk through a model and its original side by side, for `mg.compress`.
It fits each layer by the `regression` of its errors on its inputs, and sees through `residuals`.
"""

from maskgrad.pruning.oneshot.blocks import find_blocks
from maskgrad.pruning.oneshot.matching import Importance, refit_to_original
from maskgrad.pruning.oneshot.moments import Moments, damped_factor, joined, sampled_rows
from maskgrad.pruning.oneshot.sparsegpt import quickly_pruned
from maskgrad.pruning.oneshot.verb import prune_oneshot
from maskgrad.pruning.oneshot.weights import check_writable, heads_and_routers

__all__ = [
    "Importance",
    "Moments",
    "check_writable",
    "damped_factor",
    "find_blocks",
    "heads_and_routers",
    "joined",
    "prune_oneshot",
    "quickly_pruned",
    "refit_to_original",
    "sampled_rows",
]
