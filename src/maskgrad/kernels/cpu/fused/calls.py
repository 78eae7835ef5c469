"""Plans a fused product for each shape of its input, and launches it.

No choice depends on a timing, and each output is summed by one thread in one order. So a result
depends neither on the number of threads nor on the other samples in the batch.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from maskgrad.kernels.activations import Activation
from maskgrad.kernels.cpu.fused.accumulate import accumulate_kernel
from maskgrad.kernels.cpu.fused.activate import ACTIVATIONS, activate_kernel
from maskgrad.kernels.cpu.fused.panels import describe_axes
from maskgrad.kernels.cpu.fused.tasks import FusedPlan, fused_kernel
from maskgrad.kernels.cpu.fused.weights import sort_weight
from maskgrad.kernels.cpu.jit import Job, host, launch, scratch_memory
from maskgrad.kernels.window import Window

_MAX_VECTORS = 10  # In a tile.
_PANEL_BYTES = 28 << 10  # The level 1 cache has at least 32 KiB, and the sums pass through it too.
_SUMS_CACHE_SHARE = 0.4  # Of the level 2 cache.
_LINE_FLOATS = 16
_TASKS_PER_THREAD = 8
_KEPT_JOBS = 256
# In multiply-adds of one vector: packing a vector, and waking the other threads.
_PACK_COST, _LAUNCH_COST = 4, 20_000


class TiledProduct:
    """Computes `activation(product(x) + bias + residual)` with a constant float32 weight.

    A linear product is a pointwise convolution of one image that is one line of tokens.
    """

    def __init__(
        self,
        rows: Tensor,
        columns: Tensor,
        values: Tensor,
        bias: Tensor,
        width: int,
        window: Window,
        activation: Activation,
    ) -> None:
        """Take the entries of a matrix with `width` columns, in row-major order."""
        self._window, self._activation, self._bias = window, activation, bias
        self._limits = torch.tensor(activation[1:], dtype=torch.float32, device="cpu")
        # A grouped convolution is a block-diagonal matrix over the channels of all groups.
        if window.groups > 1:
            columns = columns + rows // (len(bias) // window.groups) * width
        self._weight = sort_weight(
            rows.numpy(),
            columns.numpy(),
            values.numpy(),
            (len(bias), width * window.groups),
            _PANEL_BYTES // (4 * host().lanes * _MAX_VECTORS),
        )
        self._jobs: dict[tuple[int, ...], Job[FusedPlan]] = {}

    def run(
        self,
        x: Tensor,
        residual: Tensor | None,
        y: Tensor,
        size: tuple[int, int, int],
        reads_tokens: bool = False,
        writes_tokens: bool = False,
    ) -> None:
        """Fill `y`, for an input of `size`: its samples, height and width.

        The caller has checked all shapes. Each tensor is dense in memory, with the channels before
        the pixels or, for tokens, after them. The residual is laid out as `y`.
        """
        key = (*size, reads_tokens, writes_tokens, torch.get_num_threads())
        if (job := self._jobs.get(key)) is None:
            if len(self._jobs) >= _KEPT_JOBS:
                self._jobs.clear()
            job = self._jobs[key] = self._plan(*key)
        plan = job.fields
        launch(job, (x, residual, y, scratch_memory(plan.threads * plan.scratch_floats)))

    def _plan(
        self, samples: int, height: int, width: int, reads: int, writes: int, threads: int
    ) -> Job[FusedPlan]:
        window, weight, lanes = self._window, self._weight, host().lanes
        down, across = describe_axes(window, height, width)
        vectors = -(-down.outputs * across.outputs // lanes)
        tiles, ranges, threads = self._split(samples, vectors, threads)
        starts = np.arange(tiles + 1) * vectors // tiles
        widths = set(np.diff(starts).tolist())
        addresses = [
            accumulate_kernel(count, lanes).address if count in widths else 0
            for count in range(max(widths) + 1)
        ]
        tile = max(widths) * lanes
        range_rows = -(-weight.chunks // ranges) * weight.chunk_rows
        tables = (2 * window.taps + 2) * tile + window.taps
        buffers = (lanes, weight.block_columns * tile, range_rows * tile, tables)
        offsets = itertools.accumulate(-(-size // _LINE_FLOATS) * _LINE_FLOATS for size in buffers)
        tasks = 1 if threads == 1 else min(samples * tiles * ranges, threads * _TASKS_PER_THREAD)
        plan = FusedPlan(
            0,
            threads,
            tasks,
            samples,
            tiles,
            torch.from_numpy(starts.astype(np.int32)),
            ranges,
            down,
            across,
            reads,
            writes,
            weight,
            self._bias,
            torch.tensor(addresses, dtype=torch.int64, device="cpu"),
            activate_kernel(ACTIVATIONS.index(self._activation.kind), lanes).address,
            self._activation != Activation(),
            self._limits,
            *offsets,
        )
        return Job(fused_kernel(lanes), plan, tasks)

    def _split(self, samples: int, vectors: int, threads: int) -> tuple[int, int, int]:
        """Choose the tiles of a sample, the ranges of rows, and the threads to use."""
        weight, machine = self._weight, host()
        tiles = -(-vectors // _MAX_VECTORS)
        chunk_bytes = 4 * machine.lanes * -(-vectors // tiles) * weight.chunk_rows
        max_chunks = max(int(machine.cache_bytes * _SUMS_CACHE_SHARE) // chunk_bytes, 1)
        min_ranges, entries = -(-weight.chunks // max_chunks), len(weight.values)
        if samples * vectors * (entries + _PACK_COST * weight.columns) < 2 * _LAUNCH_COST:
            threads = 1

        def cost(ranges: int) -> float:
            # Each range packs the columns again, unless groups give it columns of its own.
            columns = weight.columns / min(ranges, self._window.groups)
            share = -(-weight.chunks // ranges) / weight.chunks
            if threads == 1:
                return entries + ranges * _PACK_COST * columns
            return -(-samples * tiles * ranges // threads) * (
                entries * share + _PACK_COST * columns
            )

        return tiles, min(range(min_ranges, weight.chunks + 1), key=cost), threads
