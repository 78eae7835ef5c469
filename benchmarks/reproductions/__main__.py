"""Run the experiments, then print their tables and plot them. An interrupted call resumes."""

import argparse
import json
import multiprocessing
from functools import partial
from pathlib import Path

from rich.progress import track

from benchmarks.reproductions import data, report
from benchmarks.reproductions.jobs import EXPERIMENTS, path_of, run_job


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproductions", description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=data.DEBIAN_FOLDER, help="Fashion-MNIST folder"
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/reproductions"))
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the epochs")
    parser.add_argument("--workers", type=int, default=2, help="processes, of one thread each")
    options = parser.parse_args()
    for name in ("seeds", "scale", "workers"):
        if not 0 < getattr(options, name) <= 1000:
            parser.error(f"--{name} must be above 0 and at most 1000")
    return options


def main():
    options = parse_options()
    jobs = [
        (experiment, method, seed)
        for seed in range(options.seeds)
        for experiment in dict.fromkeys(options.only)
        for method in EXPERIMENTS[experiment].METHODS
    ]
    if missing := [job for job in jobs if not path_of(options, job).exists()]:
        # Here, so that a wrong folder is reported once.
        data.load(options.data)
        context = multiprocessing.get_context("spawn")
        with context.Pool(min(options.workers, len(missing))) as pool:
            finished = pool.imap_unordered(partial(run_job, options), missing)
            for _ in track(finished, "Training", total=len(missing)):
                pass
    results = [json.loads(path_of(options, job).read_text()) for job in jobs]
    report.show(results, options.output / "reproductions.png")


if __name__ == "__main__":
    main()
