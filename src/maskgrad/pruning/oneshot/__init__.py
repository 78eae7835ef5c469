"""Pruning without retraining.

`verb` goes through a model's `blocks`, which `calibration` runs one at a time from `recordings` of
their inputs. `statistics` sums each layer's inputs, and `fitting` hands each matrix with its
`budget` to a method: `admm`, `sparsegpt` or Wanda. `weights` chooses and checks what is pruned.
"""

from maskgrad.pruning.oneshot.verb import prune_oneshot

__all__ = ["prune_oneshot"]
