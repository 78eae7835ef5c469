"""`requires_grad` for single elements of PyTorch tensors."""

import torch

from maskgrad import migrations, ops
from maskgrad import typing as typing
from maskgrad.compression import compress, recover
from maskgrad.connections import Connections
from maskgrad.core.computed import bake
from maskgrad.core.masks import (
    bound,
    bounds,
    freeze,
    masks,
    prune,
    set_masks,
    train_only,
    trainable,
    unfreeze,
    unprune,
)
from maskgrad.core.selection import Masks, at
from maskgrad.diagnostics import audit, plot, responds, summary
from maskgrad.errors import MaskError, MaskWarning
from maskgrad.gating import add_gates, fixed_draw, gates, mask_grad, masked, penalty, remove_gates
from maskgrad.inference import fuse
from maskgrad.layer_types import register_layer
from maskgrad.layers import SparseEmbedding, SparseLinear, pack, unpack
from maskgrad.losses import group_loss, masked_loss, stop_grad
from maskgrad.pruning import Units, prune_oneshot, schedules, scores, select, shrink
from maskgrad.storage import load, rewind, save

migrations.install()
# So that `torch.load` takes what `mg.masks` returns, also under the path that 0.1 gave it.
torch.serialization.add_safe_globals([Masks, (Masks, "maskgrad.core.protocol.Masks")])

__version__ = "0.3.0"

__all__ = [
    "Connections",
    "MaskError",
    "MaskWarning",
    "Masks",
    "SparseEmbedding",
    "SparseLinear",
    "Units",
    "add_gates",
    "at",
    "audit",
    "bake",
    "bound",
    "bounds",
    "compress",
    "fixed_draw",
    "freeze",
    "fuse",
    "gates",
    "group_loss",
    "load",
    "mask_grad",
    "masked",
    "masked_loss",
    "masks",
    "ops",
    "pack",
    "penalty",
    "plot",
    "prune",
    "prune_oneshot",
    "recover",
    "register_layer",
    "remove_gates",
    "responds",
    "rewind",
    "save",
    "schedules",
    "scores",
    "select",
    "set_masks",
    "shrink",
    "stop_grad",
    "summary",
    "train_only",
    "trainable",
    "unfreeze",
    "unpack",
    "unprune",
]
