"""Moves a tile of samples between torch's layout and the kernels' own.

Torch keeps a sample's features together. A packed tile keeps a feature's samples together, so that
one connection costs one contiguous load whatever its column.
"""

from typing import Any

from maskgrad.kernels.cpu.compiler import helper
from maskgrad.kernels.cpu.pointers import advance
from maskgrad.kernels.cpu.vectors import broadcast, store, transpose_square


@helper
def pack(
    matrix: Any, stride: int, samples: int, features: int, packed: Any, tile: int, lanes: int
) -> None:
    """`packed[feature, sample] = matrix[sample, feature]`, with zeros up to `tile` samples."""
    whole = features - features % lanes
    for first in range(0, tile, lanes):
        source, target = advance(matrix, first * stride), advance(packed, first)
        present = min(samples - first, lanes)
        done = whole if present > 0 else 0
        for feature in range(0, done, lanes):
            square = advance(target, feature * tile)
            transpose_square(advance(source, feature), stride, present, square, tile, lanes, lanes)
        for feature in range(done, features):
            store(target, feature * tile, broadcast(0.0, lanes))
            for sample in range(present):
                target[feature * tile + sample] = source[sample * stride + feature]


@helper
def unpack(
    matrix: Any, stride: int, samples: int, features: int, packed: Any, tile: int, lanes: int
) -> None:
    """`matrix[sample, feature] = packed[feature, sample]`."""
    whole = features - features % lanes
    for first in range(0, samples, lanes):
        source, target = advance(packed, first), advance(matrix, first * stride)
        present = min(samples - first, lanes)
        for feature in range(0, whole, lanes):
            square = advance(source, feature * tile)
            transpose_square(square, tile, lanes, advance(target, feature), stride, present, lanes)
        for feature in range(whole, features):
            for sample in range(present):
                target[sample * stride + feature] = source[feature * tile + sample]
