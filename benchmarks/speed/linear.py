"""SparseLinear's speed over shapes, densities and patterns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

import maskgrad as mg
from benchmarks.speed.contenders import time_contenders


class Shape(NamedTuple):
    inputs: int
    outputs: int
    batch: int

    def __str__(self):
        return f"{self.inputs}→{self.outputs}, batch {self.batch}"


@dataclass
class Cell:
    layer: str
    density: float
    seconds: dict
    pattern: str = "uniform"


MAIN_SHAPES = (Shape(768, 3072, 512), Shape(4096, 4096, 128))
SMALL_SHAPES = (Shape(4096, 4096, 8), Shape(784, 300, 100), Shape(4096, 4096, 1))
OTHER_SHAPES = (
    Shape(3072, 768, 512),
    Shape(1024, 1024, 2048),
    Shape(2048, 8192, 64),
    Shape(10000, 1000, 256),
    Shape(1531, 2777, 333),
)
MAIN_DENSITIES = (0.2, 0.1, 0.05, 0.01)
HIGH_DENSITIES = (1.0, 0.7, 0.4)


def measure(shape, density, **options):
    mask = torch.rand(shape.outputs, shape.inputs) < density
    return Cell(str(shape), density, time_contenders(mask, shape.batch, **options))


def peers(settings):
    for shape in MAIN_SHAPES:
        yield from (measure(shape, density) for density in HIGH_DENSITIES)
        yield from (measure(shape, density, with_peers=True) for density in MAIN_DENSITIES)
    for shape in SMALL_SHAPES:
        yield from (measure(shape, density, with_peers=True) for density in (0.1, 0.01))


def other_shapes(settings):
    return [measure(shape, 0.05) for shape in OTHER_SHAPES]


def skewed_patterns(settings):
    cases = []
    for shape in MAIN_SHAPES:
        # Sorted, so that equal numbers of rows would give one thread most of the work.
        fan_in, fan_out = (torch.arange(1, size + 1) ** -0.8 for size in shape[1::-1])
        cases.append(("power law, sorted", _with_degrees(fan_in, fan_out, 0.05), shape.batch))
    if settings.gene_sets:
        pathways = mg.Connections.read(settings.gene_sets, outputs=1)
        real = mg.SparseLinear.from_connections(pathways).dense_weight() != 0
        cases.append(("Reactome's degrees", _with_degrees(real.sum(1), real.sum(0), 0.05), 128))
        cases.append(("Reactome", real, 128))
    return [
        Cell(
            str(Shape(*mask.t().shape, batch)),
            mask.count_nonzero().item() / mask.numel(),
            time_contenders(mask, batch),
            name,
        )
        for name, mask, batch in cases
    ]


def _with_degrees(fan_in, fan_out, density):
    """A mask in which each element's chance follows the product of its two units' degrees."""
    keys = torch.rand(len(fan_in), len(fan_out)) / torch.outer(fan_in, fan_out)
    sample = keys.flatten()[torch.randint(keys.numel(), (1_000_000,))]
    return keys < sample.quantile(density)
