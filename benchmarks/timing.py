"""Interleaved timing, so that a slow spell of the machine hits every contender alike."""

import statistics
import time

import torch

THREADS = 2


def median_seconds(contenders, *, seconds=2.0, min_rounds=7, warm_up=2):
    """Time `{name: function}` in rotation and return `{name: median seconds per call}`."""
    torch.set_num_threads(THREADS)
    names = list(contenders)
    for name in names * warm_up:
        contenders[name]()
    samples = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        # Reversing the order varies whose data each contender finds in the cache.
        for name in names if rounds % 2 else reversed(names):
            start = time.perf_counter()
            contenders[name]()
            samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(header, rows):
    """Print rows as a Markdown table, ready for the manual."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(str(cell) for cell in row) + " |")
