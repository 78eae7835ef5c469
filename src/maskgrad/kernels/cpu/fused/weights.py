"""Sorts a constant weight's entries into the order in which the kernel reads them.

Columns are cut into *blocks*, whose inputs fit the level 1 cache, and rows into *chunks*, which
threads can share out. A *segment* is one row's entries in one block. Within a block and a chunk,
segments are sorted by length, so that the processor predicts where the loop over each one ends.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from maskgrad.kernels.cpu.jit import Bytes, Floats, Indices

LENGTH_BITS = 9
"""A segment is stored as `row << LENGTH_BITS | length`."""
MAX_BLOCK_COLUMNS = 256  # An entry's column in its block is one byte.
_MAX_CHUNK_ROWS, _MIN_CHUNKS, _ROW_MULTIPLE = 256, 2, 16


class SortedWeight(NamedTuple):
    """A weight as the kernel reads it: by block, then by chunk, then by the segments' length."""

    rows: int
    columns: int
    chunks: int
    chunk_rows: int
    blocks: int
    block_columns: int
    first_segments: Indices  # For each (block, chunk), and one more for the end.
    first_entries: Indices
    segments: Indices
    entry_columns: Bytes
    values: Floats


def sort_weight(
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    values: NDArray[np.float32],
    shape: tuple[int, int],
    max_block_columns: int,
) -> SortedWeight:
    """Lay out the entries at `(rows, columns)`, which are in row-major order."""
    blocks = -(-shape[1] // min(max_block_columns, MAX_BLOCK_COLUMNS))
    block_columns = _share(shape[1], blocks, 8)
    chunk_rows = _share(shape[0], max(-(-shape[0] // _MAX_CHUNK_ROWS), _MIN_CHUNKS), _ROW_MULTIPLE)
    blocks, chunks = -(-shape[1] // block_columns), -(-shape[0] // chunk_rows)

    entry_blocks = columns // block_columns
    starts = np.flatnonzero(np.diff(rows * blocks + entry_blocks, prepend=-1))
    lengths = np.diff(starts, append=len(rows))
    parts = entry_blocks[starts] * chunks + rows[starts] // chunk_rows
    order = ((parts << LENGTH_BITS) + lengths).argsort(kind="stable")
    starts, lengths = starts[order], lengths[order]
    new_starts = np.append(0, lengths.cumsum())
    entries = np.repeat(starts - new_starts[:-1], lengths) + np.arange(len(rows))
    first_segments = parts[order].searchsorted(np.arange(blocks * chunks + 1))
    return SortedWeight(
        *shape,
        chunks,
        chunk_rows,
        blocks,
        block_columns,
        first_segments=torch.from_numpy(first_segments.astype(np.int32)),
        first_entries=torch.from_numpy(new_starts[first_segments].astype(np.int32)),
        segments=torch.from_numpy((rows[starts] << LENGTH_BITS | lengths).astype(np.int32)),
        entry_columns=torch.from_numpy(
            (columns - entry_blocks * block_columns).astype(np.uint8)[entries]
        ),
        values=torch.from_numpy(values[entries]),
    )


def _share(count: int, parts: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` of which `parts` cover `count`."""
    return -(-count // (parts * multiple)) * multiple
