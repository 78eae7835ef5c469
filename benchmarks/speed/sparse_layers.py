"""The second table: the sparse layers at scale, and packed weights that are mostly frozen."""

from benchmarks.speed import embedding, footprint


def sparse_embedding(settings):
    speed_up, size = embedding.measure()
    rows = f"{embedding.ROWS} rows of {embedding.SHAPE}"
    case = f"SparseEmbedding, {rows}, {embedding.LIVE} live in each"
    yield (
        f"{case}: AdamW step at batch {embedding.BATCH}, against `(embed * mask)[ids]`",
        f"{speed_up:.0f}x",
        "at least 400x",
    )
    yield "Its values, gradient, pattern and optimizer state", f"{size / 1e6:.2f} MB", "under 1 MB"


def memory(settings):
    peak, tenths = footprint.memory(1_000_000, steps=300)
    tenfold_peak, _ = footprint.memory(10_000_000, steps=3)
    tenfold_time = footprint.time_ratio(footprint.SIZE, 1_000_000)
    case = f"SparseLinear of {footprint.SIZE:,} x {footprint.SIZE:,}, a million connections"
    yield (
        f"{case}: peak memory to build it and train 300 steps at batch {footprint.BATCH}",
        f"{peak:.0f} MB",
        "at most 300 MB",
    )
    yield (
        "Its memory in the first, fifth and last tenth of them",
        f"{tenths[0]:.0f}, {tenths[4]:.0f} and {tenths[-1]:.0f} MB",
        "flat",
    )
    yield (
        "Ten times its connections: time and peak memory",
        f"{tenfold_time:.1f}x and {tenfold_peak / peak:.1f}x",
        "at most 12x",
    )


def first_linear_call(settings):
    cold, cached = footprint.first_call("linear")
    yield "A SparseLinear's first forward and backward pass", f"{cold:.1f} s", "under 10 s"
    yield "The same in a later process", f"{cached:.2f} s", "under 1 s"


def frozen_weights(settings):
    from benchmarks import packing

    yield from packing.rows()
