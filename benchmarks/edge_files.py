"""Time to read named edges, beside `pandas.read_csv`, and how that time grows with the file."""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import maskgrad as mg
from benchmarks.timing import median_seconds, print_table

MILLION = 1_000_000
MOST_TIMES_PANDAS = 3
MOST_GROWTH = 12

# The file's name, what it changes in the edges, and the dialect that pandas writes and reads.
FORMS = {
    "CSV": ("e.csv", {}, {}),
    "CSV, gzipped": ("e.csv.gz", {}, {}),
    "CSV, quoted names": ("quoted.csv", {}, {"quoting": csv.QUOTE_NONNUMERIC}),
    "semicolons, decimal commas": ("german.csv", {}, {"sep": ";", "decimal": ","}),
    "spaces": ("e.txt", {}, {"sep": " "}),
    "CSV, 200,000 names a side": ("wide.csv", {"names": 200_000}, {}),
}


def write_edges(path, count, names=20_000, **dialect):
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
    return path


def beside_pandas(folder):
    rows = []
    for form, (name, edges, dialect) in FORMS.items():
        path = write_edges(folder / name, MILLION, **edges, **dialect)
        # Pandas reads quotes unasked, and this option would only slow it down.
        dialect = {key: value for key, value in dialect.items() if key != "quoting"}
        contenders = {
            "ours": partial(mg.Connections.read, path),
            "pandas": partial(pd.read_csv, path, **dialect),
        }
        ours, pandas = median_seconds(contenders, min_rounds=5, warm_up=1).values()
        rows.append([form, f"{ours:.2f} s", f"{pandas:.2f} s", f"{ours / pandas:.1f}"])
    ratio = f"ratio (target: at most {MOST_TIMES_PANDAS})"
    print_table(["a million edges", "`Connections.read`", "`pandas.read_csv`", ratio], rows)


def growth(folder):
    contenders = {
        count: partial(mg.Connections.read, write_edges(folder / f"{count}.csv", count))
        for count in (MILLION, 10 * MILLION)
    }
    one, ten = median_seconds(contenders, min_rounds=5, warm_up=0).values()
    print_table(
        ["a million edges", "ten million", f"ratio (target: at most {MOST_GROWTH})"],
        [[f"{one:.2f} s", f"{ten:.2f} s", f"{ten / one:.1f}"]],
    )


def main():
    parts = {"pandas": beside_pandas, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            if only in (None, name):
                part(Path(folder))
                print()


if __name__ == "__main__":
    main()
