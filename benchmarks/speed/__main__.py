"""Runs every speed and memory benchmark of the sparse layers, and writes docs/benchmarks.md."""

import importlib
import importlib.util
import warnings
from statistics import geometric_mean

import torch

from benchmarks.speed import embedding, footprint, linear, page
from benchmarks.timing import THREADS

MAIN_TARGETS = {0.2: 2.4, 0.1: 4.2, 0.05: 7.5, 0.01: 22}


def linear_rows(peers, others, skewed, filled):
    rows = []
    for density, target in MAIN_TARGETS.items():
        cells = [c for c in peers if c.shape in linear.MAIN_SHAPES and c.density == density]
        mean = geometric_mean(cell.speed_up() for cell in cells)
        case = f"Against dense at {density:.0%} density, mean of the first two shapes"
        rows.append((case, f"{mean:.1f}x", f"at least {target}x"))
    leads = [cell.lead for cell in peers]
    skewed = [cell for cell in skewed if cell.density > 0.04]
    return [
        *rows,
        (
            "Against the better peer, mean of all cells",
            f"{geometric_mean(leads):.2f}x",
            "at least 2x",
        ),
        ("Against the better peer, worst cell", f"{min(leads):.2f}x", "above 1x"),
        ("Other large shapes at 5%, worst", _worst(others), "at least 5.5x"),
        ("Skewed patterns at 5%, worst", _worst(skewed), "at least 5x"),
        ("Densities from 40% to 100%, worst", _worst(filled), "at least 0.8x"),
    ]


def embedding_rows():
    speed_up, size = embedding.measure()
    rows = f"{embedding.ROWS} rows of {embedding.SHAPE}"
    case = f"SparseEmbedding, {rows}, {embedding.LIVE} live in each"
    return [
        (
            f"{case}: AdamW step at batch {embedding.BATCH}, against `(embed * mask)[ids]`",
            f"{speed_up:.0f}x",
            "at least 400x",
        ),
        ("Its values, gradient, pattern and optimizer state", f"{size / 1e6:.2f} MB", "under 1 MB"),
    ]


def footprint_rows():
    peak, tenths = footprint.memory(1_000_000, steps=1000)
    tenfold_peak, _ = footprint.memory(10_000_000, steps=3)
    tenfold_time = footprint.time_ratio(footprint.SIZE, 1_000_000)
    cold, cached = footprint.first_call()
    case = f"{footprint.SIZE:,} x {footprint.SIZE:,}, a million connections"
    return [
        (
            f"{case}: peak memory to build it and train 1,000 steps at batch {footprint.BATCH}",
            f"{peak:.0f} MB",
            "at most 300 MB",
        ),
        (
            "Its memory in the first, fifth and last hundred steps",
            f"{tenths[0]:.0f}, {tenths[4]:.0f} and {tenths[-1]:.0f} MB",
            "flat",
        ),
        (
            "Ten times its connections: time and peak memory",
            f"{tenfold_time:.1f}x and {tenfold_peak / peak:.1f}x",
            "at most 12x",
        ),
        ("First forward and backward pass, compiling", f"{cold:.1f} s", "under 10 s"),
        ("The same from the cache", f"{cached:.2f} s", "under 1 s"),
    ]


def packing_rows():
    name = "benchmarks.packing"
    return importlib.import_module(name).rows() if importlib.util.find_spec(name) else []


def _worst(cells):
    return f"{min(cell.speed_up() for cell in cells):.2f}x"


def main():
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    tables = []
    for part in (
        linear.against_peers,
        linear.other_shapes,
        linear.skewed_patterns,
        linear.high_densities,
    ):
        print(f"Measuring {part.__name__}", flush=True)
        tables.append(part())
    summary = linear_rows(*tables)
    for part in (embedding_rows, footprint_rows, packing_rows):
        print(f"Measuring {part.__name__}", flush=True)
        summary += part()
    print(page.write(summary, *tables))


if __name__ == "__main__":
    main()
