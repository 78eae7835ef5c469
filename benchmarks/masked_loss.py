"""`masked_loss` against `cross_entropy` with `ignore_index`, forward plus backward.

Target: at most 1.1 times the time and the peak memory on (8, 512, 32000) logits, half kept.
"""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import maskgrad as mg
from benchmarks.timing import median_seconds, print_table

TARGET = 1.1
# Shape of the logits, axis of the classes, fraction kept. The first row has the target.
CASES = [
    ((8, 512, 32000), -1, 0.5),
    ((2, 512, 32000), -1, 0.1),
    ((2, 512, 32000), -1, 1.0),
    ((8, 21, 256, 256), 1, 0.5),
    ((64, 10), -1, 0.5),
]


def contenders(shape, class_dim, density):
    logits = torch.randn(shape, requires_grad=True)
    labels = torch.randint(shape[class_dim], logits.select(class_dim, 0).shape)
    keep = torch.rand(labels.shape) < density
    ignoring = labels.masked_fill(~keep, -100)

    def stock():
        flat = (
            (logits.flatten(0, -2), ignoring.flatten()) if class_dim == -1 else (logits, ignoring)
        )
        return torch.autograd.grad(F.cross_entropy(*flat), logits)

    def masked():
        loss = mg.masked_loss(F.cross_entropy, logits, labels, keep=keep, class_dim=class_dim)
        return torch.autograd.grad(loss, logits)

    return {"stock": stock, "masked": masked}


def peak_bytes(function):
    """The most that torch's allocator holds during the call, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def main():
    torch.manual_seed(0)
    rows, ratios = [], []
    for shape, class_dim, density in CASES:
        functions = contenders(shape, class_dim, density)
        torch.testing.assert_close(*[function() for function in functions.values()])
        seconds = median_seconds(functions, min_rounds=21, warm_up=0)
        peak = {name: peak_bytes(function) for name, function in functions.items()}
        time, memory = seconds["masked"] / seconds["stock"], peak["masked"] / peak["stock"]
        ratios.append(max(time, memory))
        stock = f"{1e3 * seconds['stock']:.3g} ms, {peak['stock'] / 2**20:,.2f} MiB"
        rows.append([shape, f"{density:.0%}", stock, f"{time:.2f}", f"{memory:.2f}"])
    print_table(["Logits", "Kept", "`ignore_index`", "Time ratio", "Peak memory ratio"], rows)
    if ratios[0] > TARGET:
        sys.exit(f"Missed the target of {TARGET}.")


if __name__ == "__main__":
    main()
