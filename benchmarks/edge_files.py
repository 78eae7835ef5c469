"""Processor time and peak memory to read named edges, beside pandas and `from_dataframe`.

Each reading runs in a process of its own, in turn with the other, so that it has its own peak.
"""

import argparse
import csv
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import maskgrad as mg
from benchmarks.timing import print_table

MILLION = 1_000_000
# The file's name, the number of names a side, and the dialect that pandas writes and reads.
FORMS = {
    "CSV": ("e.csv", 20_000, {}),
    "CSV, gzipped": ("e.csv.gz", 20_000, {"compression": {"method": "gzip", "compresslevel": 1}}),
    "Quoted names": ("quoted.csv", 20_000, {"quoting": csv.QUOTE_NONNUMERIC}),
    "Semicolons, decimal commas": ("german.csv", 20_000, {"sep": ";", "decimal": ","}),
    "Spaces": ("e.txt", 20_000, {"sep": " "}),
    "200,000 names a side": ("wide.csv", 200_000, {}),
}


def write_edges(path, count, names, dialect):
    """Distinct pairs in random order, with weights."""
    generator = np.random.default_rng(0)
    pairs = generator.choice(names * names, count, replace=False)
    genes = np.array([f"GENE{index}" for index in range(names)], object)
    pathways = np.array([f"R-HSA-{index}" for index in range(names)], object)
    columns = {
        "source": pd.Series(genes[pairs // names], dtype=object),
        "target": pd.Series(pathways[pairs % names], dtype=object),
        "weight": generator.normal(size=count).round(4),
    }
    pd.DataFrame(columns).to_csv(path, index=False, **dialect)


def read_directly(path, dialect):
    return mg.Connections.read(path)


def read_with_pandas(path, dialect):
    marks = {key: dialect[key] for key in ("sep", "decimal") if key in dialect}
    return mg.Connections.from_dataframe(pd.read_csv(path, **marks))


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / MILLION


def cost(read, path, dialect):
    """Processor seconds, and how far the peak of resident memory rose."""
    memory, start = peak_megabytes(), time.process_time()
    read(path, dialect)
    return time.process_time() - start, peak_megabytes() - memory


def in_new_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def median_costs(readings, rounds):
    runs = [[in_new_process(cost, *reading) for reading in readings] for _ in range(rounds)]
    return [map(statistics.median, zip(*costs, strict=True)) for costs in zip(*runs, strict=True)]


def compare(folder, form, count, rounds):
    name, names, dialect = FORMS[form]
    in_new_process(write_edges, path := folder / name, count, names, dialect)
    readings = [(read, path, dialect) for read in (read_directly, read_with_pandas)]
    (ours, our_peak), (theirs, their_peak) = median_costs(readings, rounds)
    return [
        form,
        f"{ours:.2f} s, {our_peak:.0f} MB",
        f"{theirs:.2f} s, {their_peak:.0f} MB",
        f"{ours / theirs:.2f}, {our_peak / their_peak:.2f}",
    ]


def growth(folder, count, rounds):
    readings = []
    for size in (count // 10, count):
        in_new_process(write_edges, path := folder / f"{size}.csv", size, 20_000, {})
        readings.append((read_directly, path, {}))
    (small, _), (large, _) = median_costs(readings, rounds)
    return [f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=5 * MILLION)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*FORMS, "growth"])
    settings = parser.parse_args()
    count, rounds, parts = settings.edges, settings.rounds, settings.only or [*FORMS, "growth"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            [f"{count:,} edges", "`Connections.read`", "pandas", "Ratios (target: at most 1)"],
            (compare(Path(folder), form, count, rounds) for form in FORMS if form in parts),
        )
        if "growth" in parts:
            print()
            header = [f"{count // 10:,} edges", f"{count:,} edges", "Ratio (target: about 10)"]
            print_table(header, [growth(Path(folder), count, rounds)])


if __name__ == "__main__":
    main()
