"""Writes the manual's page of benchmarks and its plot."""

import itertools
from pathlib import Path

import numba
import torch
from matplotlib.figure import Figure

from benchmarks.speed.contenders import PEERS
from benchmarks.speed.linear import MAIN_SHAPES
from benchmarks.timing import THREADS
from maskgrad.kernels.cpu.host import host

DOCS = Path(__file__).parents[2] / "docs"
CONTENDERS = ("SparseLinear", *PEERS)

PAGE = """\
# Benchmarks

`python -m benchmarks.speed` measures everything here and rewrites this page, in about five minutes.
It ran on {threads} threads ({processor}, {bits}-bit vectors), with torch {torch} and
Numba {numba}.

Speeds are ratios of interleaved medians in float32, and means are geometric. A SparseLinear figure
covers the output and the gradients of input, weight and bias, each checked against dense float64
first. On a shared machine, ratios often vary by a third between runs. The dense layer reached
{dense_rate:.0f} GFLOP/s at best; where it does better, expect smaller speed-ups
([why](kernels.md#dense-fall-back)).

## Summary

{summary}

Memory is counted above that of an interpreter with the kernels loaded.

## SparseLinear against its peers

![Speed-up over a dense layer against density](benchmarks.png)

Times faster than `nn.Linear`. Each peer is a custom autograd Function with a cached transposed
pattern and `sampled_addmm` for the weight gradient; its time includes the transposes from and to
`nn.Linear`'s layout.

{peers}

## Other shapes and skewed patterns

{others}

The power law gives unit `k` a degree in proportion to `k ** -0.8`. The [Reactome](https://reactome.org)
pattern (CC0) links genes to pathways, and is included where its file is present; "degrees" fills
it up to 5% with the same imbalance.

## High densities

Times faster than `nn.Linear`.

{filled}
"""


def write(summary, peers, others, skewed, filled):
    """Write the page and the plot, and return the page's text."""
    rates = (6 * torch.Size(c.shape).numel() / c.seconds["dense"] for c in peers + others + filled)
    text = PAGE.format(
        threads=THREADS,
        processor=_escape(torch.cpu.get_capabilities().get("cpu_name", "unknown processor")),
        bits=32 * host().lanes,
        torch=torch.__version__,
        numba=numba.__version__,
        dense_rate=max(rates) / 1e9,
        summary=_table(("Case", "Measured", "Target"), summary),
        peers=_table(("Layer", "Density", "Dense, ms", *CONTENDERS), map(_peer_row, peers)),
        others=_table(
            ("Layer", "Pattern", "Density", "Times faster than `nn.Linear`"),
            [
                (c.shape, c.pattern, f"{c.density:.1%}", f"{c.speed_up():.1f}")
                for c in others + skewed
            ],
        ),
        filled=_density_table(filled),
    )
    (DOCS / "benchmarks.md").write_text(text, encoding="utf-8")
    _plot(peers, filled).savefig(DOCS / "benchmarks.png", dpi=110)
    return text


def _peer_row(cell):
    speed_ups = (f"{cell.speed_up(name):.1f}" for name in CONTENDERS)
    return cell.shape, f"{cell.density:.0%}", f"{cell.seconds['dense'] * 1e3:.1f}", *speed_ups


def _density_table(cells):
    densities = sorted({cell.density for cell in cells})
    rows = [
        (shape, *(f"{cell.speed_up():.2f}" for cell in group))
        for shape, group in itertools.groupby(cells, lambda cell: cell.shape)
    ]
    return _table(("Layer", *(f"{density:.0%}" for density in densities)), rows)


def _table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(_escape, line))} |" for line in lines)


def _escape(text):
    return " ".join(str(text).split()).replace("|", "\\|").replace("<", "&lt;")


def _plot(peers, filled):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(MAIN_SHAPES), sharey=True)
    for axes, shape in zip(panels, MAIN_SHAPES, strict=True):
        cells = sorted((c for c in peers + filled if c.shape == shape), key=lambda c: c.density)
        for name, marker in zip(CONTENDERS, "os^", strict=True):
            points = [(100 * c.density, c.speed_up(name)) for c in cells if name in c.seconds]
            axes.loglog(*zip(*points, strict=True), marker=marker, label=name)
        axes.axhline(1, color="gray", linestyle="--", label="nn.Linear")
        axes.set(title=str(shape), xlabel="Density, %")
        for set_ticks, ticks in (
            (axes.set_xticks, (1, 2, 5, 10, 20, 50, 100)),
            (axes.set_yticks, (0.5, 1, 2, 5, 10, 20, 50)),
        ):
            set_ticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Speed-up, forward plus backward")
    panels[0].legend()
    return figure
