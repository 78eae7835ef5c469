"""Memory, scaling and start-up. Whatever a process's past would distort runs in a new one.

Memory is read from Linux's `/proc`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import maskgrad as mg
from benchmarks.speed.comparing import drawn_masks
from benchmarks.timing import THREADS, median_seconds

SIZE, BATCH = 100_000, 32


def training_step(size, connections):
    """Builds a square layer, and returns its AdamW step."""
    layer = mg.SparseLinear(size, size, mg.at[tuple(torch.randint(size, (2, connections)))])
    optimizer = torch.optim.AdamW(layer.parameters())
    x, grad = torch.randn(BATCH, size, requires_grad=True), torch.randn(BATCH, size)

    def step():
        optimizer.zero_grad()
        x.grad = None
        layer(x).backward(grad)
        optimizer.step()

    return step


def time_ratio(size, connections):
    """The time of a step with ten times the connections, over that with `connections`."""
    steps = {factor: training_step(size, factor * connections) for factor in (1, 10)}
    seconds = median_seconds(steps, seconds=1.0, warm_up=1)
    return seconds[10] / seconds[1]


def memory(connections, steps):
    """Megabytes above the baseline: the peak, and the most after a step in each tenth of them."""
    return _in_new_process("_memory", connections, steps)


def first_call(model):
    """Seconds for the first call of "linear" or "resnet50", with an empty and a filled cache."""
    with tempfile.TemporaryDirectory() as cache:
        return [_in_new_process(f"_first_{model}", NUMBA_CACHE_DIR=cache) for _ in range(2)]


def _memory(connections, steps):
    # The baseline has Numba, the kernels and whatever the optimizer imports.
    training_step(1000, 10_000)()
    baseline = _megabytes("VmRSS")
    step = training_step(SIZE, connections)
    resident = []
    for _ in range(steps):
        step()
        resident.append(_megabytes("VmRSS") - baseline)
    tenths = [part.max().item() for part in torch.tensor(resident).chunk(10)]
    return _megabytes("VmHWM") - baseline, tenths


@torch.no_grad()
def _first_resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    mg.pack(mg.prune(model, keep=drawn_masks(0.1)(model)))
    start = time.perf_counter()
    model(torch.randn(1, 3, 224, 224))
    return time.perf_counter() - start


def _first_linear():
    layer = mg.SparseLinear(768, 3072, torch.rand(3072, 768) < 0.05)
    x = torch.randn(512, 768, requires_grad=True)
    start = time.perf_counter()
    layer(x).sum().backward()
    return time.perf_counter() - start


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


def _in_new_process(function, *arguments, **environment):
    command = [sys.executable, "-m", __name__, function, *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | environment)
    return json.loads(output)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
