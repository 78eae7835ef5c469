"""Measures how the peak memory of `mg.compress` grows with a model's depth.

    python -m benchmarks.compression.memory

The blocks are narrow and the batches large, so activations are nearly all of the memory. Each
figure comes from a process of its own. One plain training step is there to compare with.

glibc's allocator keeps freed tensors of under 32 MB in a heap that fragments, in any torch program.
To measure what is in use, set `MALLOC_MMAP_THRESHOLD_=65536`.
"""

import multiprocessing
import resource

import torch
from torch import nn

import maskgrad as mg
from benchmarks.timing import THREADS, print_table

DEPTHS, WIDTH, ROWS = (8, 24), 32, 65_536


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def compress(model, inputs):
    mg.compress(model, inputs, keep_macs=0.7, steps=1, progress=False)


def training_step(model, inputs):
    model(inputs[0]).sum().backward()


def added_gigabytes(work, depth):
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(depth)))
    inputs = [torch.randn(ROWS // 128, 128, WIDTH) for _ in range(3)]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work(model, inputs)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [
            [work.__name__, *(f"{pool.apply(added_gigabytes, (work, n)):.1f}" for n in DEPTHS)]
            for work in (compress, training_step)
        ]
    print_table(["Peak, GB", *(f"{depth} blocks" for depth in DEPTHS)], rows)


if __name__ == "__main__":
    main()
