"""Softmax, reductions, batch normalisation and Dice over the kept elements alone."""

from maskgrad.losses.ops.normalization import batch_norm
from maskgrad.losses.ops.overlap import dice
from maskgrad.losses.ops.reductions import amax, amin, mean, sum, var
from maskgrad.losses.ops.softmaxes import log_softmax, logsumexp, softmax

__all__ = [
    "amax",
    "amin",
    "batch_norm",
    "dice",
    "log_softmax",
    "logsumexp",
    "mean",
    "softmax",
    "sum",
    "var",
]
