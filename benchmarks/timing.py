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
        # One fixed cycle, so that no contender runs twice in a row and finds its data cached.
        for name in names:
            start = time.perf_counter()
            contenders[name]()
            samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def adamw_step(model, forward, *, lr=1e-3, gradient=None):
    """A function that takes one training step from the output of `forward()`."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)

    def step():
        optimizer.zero_grad()
        forward().backward(gradient)
        optimizer.step()

    return step


def print_table(header, rows):
    """Print rows as a Markdown table, ready for the manual."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(str(cell) for cell in row) + " |")
