"""Losses and operations over some elements of a tensor, whatever lies in the others."""

from maskgrad.losses.grouped import group_loss
from maskgrad.losses.masks import fits, read_mask
from maskgrad.losses.ops import (
    amax,
    amin,
    batch_norm,
    dice,
    log_softmax,
    logsumexp,
    mean,
    softmax,
    sum,
    var,
)
from maskgrad.losses.reduced import masked_loss
from maskgrad.losses.stopping import stop_grad

__all__ = [
    "amax",
    "amin",
    "batch_norm",
    "dice",
    "fits",
    "group_loss",
    "log_softmax",
    "logsumexp",
    "masked_loss",
    "mean",
    "read_mask",
    "softmax",
    "stop_grad",
    "sum",
    "var",
]
