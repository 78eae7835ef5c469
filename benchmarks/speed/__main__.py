"""Measures the tables of docs/benchmarks.md. With no arguments, it prints the first."""

import argparse
import json
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.speed import linear, models, page, sparse_layers
from benchmarks.speed.comparing import Settings
from benchmarks.timing import THREADS

TABLES = {
    "models": [
        *(models.convolutions, models.other_convolutions, models.resnet18_training),
        *(models.resnet18, models.resnet50, models.distilbert, models.encoder, models.lstm),
        *(models.linear, models.one_token, models.any_density, models.first_calls),
    ],
    "peers": [linear.peers],
    "shapes": [linear.other_shapes, linear.skewed_patterns],
    "others": [
        *(sparse_layers.sparse_embedding, sparse_layers.memory),
        *(sparse_layers.first_linear_call, sparse_layers.frozen_weights),
    ],
}
GROUPS = {group.__name__: group for groups in TABLES.values() for group in groups}
DOWNLOADING = {"resnet50", "distilbert", "frozen_weights"}
RESULTS = Path("outputs/speed.json")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="*",
        choices=["all", *GROUPS],
        metavar="ROWS",
        help=", ".join(GROUPS) + " or all",
    )
    add("--device", default="cpu", help="for the first table; the others are for the CPU")
    add("--no-downloads", action="store_true", help="skip the rows that need pretrained weights")
    add("--no-compile", action="store_true", help="skip torch.compile, which needs a C++ compiler")
    add("--gene-sets", metavar="FILE", help="ReactomePathways.gmt.gz, for two skewed patterns")
    add("--write", action="store_true", help=f"rewrite the page from all that {RESULTS} holds")
    return parser.parse_args()


def chosen_groups(arguments):
    names = (
        [group.__name__ for group in TABLES["models"]] if arguments.only is None else arguments.only
    )
    names = list(GROUPS) if "all" in names else names
    if arguments.device != "cpu":
        names = [n for n in names if GROUPS[n] in TABLES["models"] and n != "first_calls"]
    return [name for name in names if not (arguments.no_downloads and name in DOWNLOADING)]


def main():
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.set_num_threads(THREADS)
    settings = Settings(arguments.device, not arguments.no_compile, arguments.gene_sets)
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results, measured = stored.setdefault(arguments.device, {}), {}
    RESULTS.parent.mkdir(exist_ok=True)
    for name in chosen_groups(arguments):
        print(f"Measuring {name}", flush=True)
        torch.manual_seed(0)
        results[name] = measured[name] = json.loads(
            json.dumps(list(GROUPS[name](settings)), default=asdict)
        )
        RESULTS.write_text(json.dumps(stored))
    for title, rows in _by_table(measured).items():
        if rows:
            print(f"\n{page.table(title, rows)}")
    if arguments.write:
        if missing := GROUPS.keys() - stored.get("cpu", {}).keys():
            raise SystemExit(f"The page also needs: --only {' '.join(sorted(missing))}")
        page.write(_by_table(stored["cpu"]))


def _by_table(results):
    return {
        title: [row for group in groups for row in results.get(group.__name__, ())]
        for title, groups in TABLES.items()
    }


if __name__ == "__main__":
    main()
