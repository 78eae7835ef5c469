"""Operations on the kept elements of a tensor alone, whatever lies in the others."""

from maskgrad.losses import (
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
