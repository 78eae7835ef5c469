"""Losses over some of a model's outputs, whatever lies in the others."""

from maskgrad.losses.grouped import group_loss
from maskgrad.losses.masks import fits, read_mask
from maskgrad.losses.reduced import masked_loss
from maskgrad.losses.stopping import stop_grad

__all__ = ["fits", "group_loss", "masked_loss", "read_mask", "stop_grad"]
