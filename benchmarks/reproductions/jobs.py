"""One job is one method of one experiment with one seed. Its result is kept in a file."""

import json
import time

import torch

from benchmarks.reproductions import evolution, lenet, lottery

EXPERIMENTS = {"lenet": lenet, "lottery": lottery, "set": evolution}


def path_of(options, job):
    experiment, method, seed = job
    name = "-".join(method.replace(",", "").lower().split())
    return options.output / f"scale-{options.scale:g}" / f"{experiment}-{name}-{seed}.json"


def run_job(options, job):
    experiment, method, seed = job
    torch.set_num_threads(1)
    # The momentum of a dead unit decays into denormal numbers, which are slow.
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    start = time.process_time()
    points = list(EXPERIMENTS[experiment].run(options.data, method, options.scale))
    result = {"experiment": experiment, "points": points, "seconds": time.process_time() - start}
    unfinished = path_of(options, job).with_suffix(".part")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    unfinished.write_text(json.dumps(result))
    unfinished.replace(path_of(options, job))
