"""A pattern's entries in the order that a walk takes them."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskgrad.kernels.cpu.tiled.stencil import LINE_FLOATS, Integers, as_indices, divide_up
from maskgrad.kernels.cpu.tiled.tasks import Segments
from maskgrad.kernels.cpu.tiled.walk import LOOK_AHEAD
from maskgrad.kernels.formats import CompressedRows


class Entries(NamedTuple):
    """Compressed rows whose columns count the gathered channels of all groups, then the taps."""

    starts: Tensor
    columns: Tensor
    width: int
    order: Tensor | None = None  # Of a transposed pattern: where each entry's value is.

    def find_rows(self) -> Integers:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts.numpy()))


def list_entries(matrix: CompressedRows, groups: int) -> Entries:
    """List the entries by output channel."""
    if groups == 1:
        return Entries(matrix.starts, matrix.narrow_columns, matrix.columns)
    if (key := ("entries", groups)) not in matrix.cache:
        entries = Entries(matrix.starts, matrix.read_columns(torch.int32), matrix.columns * groups)
        first_columns = entries.find_rows() // (matrix.rows // groups) * matrix.columns
        columns = _narrow(entries.columns.numpy() + first_columns, entries.width)
        matrix.cache[key] = entries._replace(columns=columns)
    return matrix.cache[key]


def transpose_entries(matrix: CompressedRows, groups: int, tap_planes: tuple[int, ...]) -> Entries:
    """List the entries by plane of an input channel, given the plane that each tap reads."""
    if (key := ("transposed", groups, tap_planes)) not in matrix.cache:
        entries, taps, planes = list_entries(matrix, groups), len(tap_planes), max(tap_planes) + 1
        channels, tap = np.divmod(np.arange(entries.width), taps)
        columns, count = entries.columns.numpy(), entries.width // taps * planes
        # NumPy sorts 16-bit keys in linear time.
        rows = _narrow(channels * planes + np.array(tap_planes)[tap], count).numpy()[columns]
        order = rows.argsort(kind="stable")
        matrix.cache[key] = Entries(
            as_indices(np.append(0, np.bincount(rows, minlength=count).cumsum())),
            _narrow((entries.find_rows() * taps + tap[columns])[order], matrix.rows * taps),
            matrix.rows * taps,
            as_indices(order),
        )
    return matrix.cache[key]


def _narrow(indices: Integers, size: int) -> Tensor:
    return torch.from_numpy(indices.astype(np.int16 if size <= 1 << 15 else np.int32))


class Blocking(NamedTuple):
    """How to cut up a pattern."""

    ranges: int
    channel_rows: int
    chunk_channels: int
    block_columns: int


def cut_segments(entries: Entries, blocking: Blocking) -> Segments:
    """Cut each row into one segment for each block of columns, and order the segments."""
    starts = entries.starts.numpy().astype(np.int64)
    cuts = balance_channels(starts[:: blocking.channel_rows], blocking.ranges)
    chunks = [_cut_evenly(*pair, blocking.chunk_channels) for pair in itertools.pairwise(cuts)]
    chunk_channels = np.concatenate([*chunks, cuts[-1:]])
    chunk_rows = chunk_channels * blocking.channel_rows

    blocks = divide_up(entries.width, blocking.block_columns)
    counts = np.diff(starts)
    if blocks > 1:
        owners = entries.find_rows() * blocks
        owners += entries.columns.numpy().astype(np.int32) // blocking.block_columns
        counts = np.bincount(owners, minlength=len(counts) * blocks)
    # The first block begins every row's sums, and so visits empty segments too.
    segments = np.flatnonzero((counts.reshape(-1, blocks) > 0) | (np.arange(blocks) == 0))
    ends, counts = counts.cumsum()[segments], counts[segments]
    rows, block = np.divmod(segments, blocks)
    chunk = chunk_rows.searchsorted(rows, side="right") - 1
    visit = chunk * blocks + block
    order = visit.argsort(kind="stable")
    table = np.stack([rows - chunk_rows[chunk], ends - counts, ends], axis=1)[order]
    block_segments = visit[order].searchsorted(np.arange((len(chunk_rows) - 1) * blocks + 1))
    return Segments(
        ranges=blocking.ranges,
        range_entries=int(np.diff(starts[cuts * blocking.channel_rows]).max()),
        range_chunks=as_indices(np.cumsum([0, *map(len, chunks)])),
        chunk_channels=as_indices(chunk_channels),
        blocks=blocks,
        block_segments=as_indices(block_segments),
        block_entries=as_indices(np.append(0, counts[order].cumsum())[block_segments]),
        segments=as_indices(np.append(table, [0] * 3 * LOOK_AHEAD)),
        is_in_order=blocks == 1 and entries.order is None,
    )


def balance_channels(starts: Integers, ranges: int, channel_cost: int = 8) -> Integers:
    """Cut the channels into ranges of equal work, at cache lines if there are many."""
    channels = len(starts) - 1
    step = LINE_FLOATS if channels >= 8 * LINE_FLOATS * ranges else 1
    cuts = np.arange(0, channels + step, step).clip(max=channels)
    work = starts[cuts] + channel_cost * cuts
    return cuts[((work[1:] + work[:-1]) / 2).searchsorted(np.linspace(0, work[-1], ranges + 1))]


def _cut_evenly(first: int, end: int, most: int) -> Integers:
    size = divide_up(end - first, max(divide_up(end - first, most), 1))
    return np.arange(first, end, max(min(divide_up(size, LINE_FLOATS) * LINE_FLOATS, most), 1))
