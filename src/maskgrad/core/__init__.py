"""Selections, freezing and pruning, and the protocol that gated and packed weights implement."""

from maskgrad.core.baking import bake
from maskgrad.core.indexing import at
from maskgrad.core.protocol import Masks
from maskgrad.core.transfer import masks, rewind, set_masks, trainable
from maskgrad.core.verbs import freeze, prune, train_only, unfreeze, unprune

__all__ = [
    "Masks",
    "at",
    "bake",
    "freeze",
    "masks",
    "prune",
    "rewind",
    "set_masks",
    "train_only",
    "trainable",
    "unfreeze",
    "unprune",
]
