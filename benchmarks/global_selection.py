"""Global magnitude pruning of 100 million weights, against `prune.global_unstructured`.

Target for `mg.select`: at least 3 times as fast, in at most half the extra memory. Each run has a
process of its own, so that its peak resident memory tells what it took.
"""

import multiprocessing
import resource
import statistics
import sys
import time

import torch
from torch import nn
from torch.nn.utils import prune

import maskgrad as mg
from benchmarks.timing import THREADS, print_table

SHAPES = [(2500, 4000)] * 6 + [(8000, 4000), (500, 16_000)]
SPARSITY, ROUNDS = 0.9, 3
SPEED_TARGET, MEMORY_TARGET = 3, 0.5
STOCK, SELECT, WHOLE = "`prune.global_unstructured`", "`mg.select`", "Score, select and `mg.prune`"


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(contender):
    """Return the seconds, the extra bytes and the number of weights kept."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for outputs, inputs in SHAPES)
    scores = mg.scores.magnitude(model) if contender == SELECT else None
    before, start = peak_bytes(), time.perf_counter()
    if contender == STOCK:
        weights = [(layer, "weight") for layer in model]
        prune.global_unstructured(weights, prune.L1Unstructured, amount=SPARSITY)
        masks = dict(model.named_buffers())
    else:
        masks = mg.select(scores or mg.scores.magnitude(model), SPARSITY)
        if contender == WHOLE:
            mg.prune(model, keep=masks)
    seconds, extra = time.perf_counter() - start, peak_bytes() - before
    return seconds, extra, sum(int(mask.count_nonzero()) for mask in masks.values())


def main():
    contenders = [STOCK, SELECT, WHOLE]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(measure, contenders * ROUNDS, chunksize=1)
    assert len({kept for *_, kept in runs}) == 1
    medians = {
        name: [
            statistics.median(column) for column in zip(*runs[i :: len(contenders)], strict=True)
        ]
        for i, name in enumerate(contenders)
    }
    stock_seconds, stock_extra, _ = medians[STOCK]
    rows = [
        [
            name,
            f"{s:.2f} s",
            f"{stock_seconds / s:.1f}",
            f"{b / 2**20:,.0f} MiB",
            f"{b / stock_extra:.2f}",
        ]
        for name, (s, b, _) in medians.items()
    ]
    print_table(["", "Time", "Speed-up", "Extra memory", "Memory ratio"], rows)
    seconds, extra, _ = medians[SELECT]
    if stock_seconds / seconds < SPEED_TARGET or extra / stock_extra > MEMORY_TARGET:
        sys.exit(f"Missed the targets of {SPEED_TARGET} in speed and {MEMORY_TARGET} in memory.")


if __name__ == "__main__":
    main()
