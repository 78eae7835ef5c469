"""Opens what earlier releases stored. Each file holds the migrations for one part of the library.

A file's `MOVED` maps the path that a pickle names to today's. Its `UPGRADES` maps such a path to
a function that turns the pickled attributes into today's.
"""

from maskgrad.migrations import (
    calibration,
    connections,
    kernels,
    masks,
    sparse_weights,
    training,
    units,
)
from maskgrad.migrations.unpickling import redirect


def install() -> None:
    """Make each path that a released pickle names importable."""
    for part in (calibration, connections, kernels, masks, sparse_weights, training, units):
        for old, new in part.MOVED.items():
            redirect(old, new, part.UPGRADES.get(old))
