"""Scales a mask of any size down to a small picture."""

import math

import torch
from torch import Tensor

from maskgrad.core.selection import ParamRef
from maskgrad.diagnostics.census import classify_elements

# From Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = {
    "trainable": (0.0, 0.447, 0.698),
    "frozen": (0.902, 0.624, 0.0),
    "closed by a gate": (0.8, 0.475, 0.655),
}
# The least opacity of a pixel that covers an unpruned element, so that a single one shows.
_FAINTEST = 0.15
# If fewer of the pixels than this have trainable elements, as for new token rows, those pixels
# are drawn as wholly trainable, so that they show.
_RARE = 0.1


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Flatten a shape to rows and columns. The first axis runs down; a vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def shares(ref: ParamRef, side: int) -> Tensor:
    """Compute each colour's share of the elements in each of at most `side` by `side` pixels."""
    rows, columns = as_matrix(ref.shape)
    height, width = min(rows, side), min(columns, side)
    tops, lefts = _edges(rows, height), _edges(columns, width)
    trainable, frozen, closed = (mask.cpu() for mask in classify_elements(ref))
    masks = (trainable & ~closed, frozen & ~closed, closed)
    if ref.sparse:
        positions = ref.sparse.pattern.positions
        down = torch.searchsorted(tops, positions // columns, right=True) - 1
        across = torch.searchsorted(lefts, positions % columns, right=True) - 1
        pixels = down * width + across
        counts = [pixels[m].bincount(minlength=height * width).view(height, width) for m in masks]
    else:
        counts = [_pooled(mask.reshape(rows, columns), tops, lefts) for mask in masks]
    return torch.stack(counts).double() / torch.outer(tops.diff(), lefts.diff())


def picture(ref: ParamRef, side: int) -> Tensor:
    """Render the masks as RGB on white, with the densest pixel fully opaque."""
    parts = shares(ref, side)
    filled = parts.sum(0).unsqueeze(-1)
    colours = torch.tensor(list(COLOURS.values()), dtype=parts.dtype)
    hue = (parts.permute(1, 2, 0) @ colours) / filled
    trains = parts[0] > 0
    if trains.sum() < _RARE * filled.count_nonzero():
        hue[trains] = colours[0]
    strength = _FAINTEST + (1 - _FAINTEST) * filled / filled.max()
    return torch.where(filled > 0, 1 - strength * (1 - hue), 1.0).clamp(0, 1)


def _edges(size: int, parts: int) -> Tensor:
    return torch.tensor([size * part // parts for part in range(parts + 1)])


def _pooled(mask: Tensor, tops: Tensor, lefts: Tensor) -> Tensor:
    lines = []
    # A band at a time, since a sum widens its whole input to int64.
    for band in mask.split(tops.diff().tolist()):
        running = torch.cat([lefts[:1], band.sum(0).cumsum(0)])
        lines.append(running[lefts].diff())
    return torch.stack(lines)
