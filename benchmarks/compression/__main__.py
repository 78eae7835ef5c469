"""Run some rows of the table, append each result to a file, and print the table of that file.

    python -m benchmarks.compression DATA --rows sst2-2x resnet-sparse

The ResNet rows need timm, and the `torch-pruning` rows also Torch-Pruning and the row before them.
Each result has the process's peak memory, so run the `memory` row alone.
"""

import argparse
import contextlib
import copy
import json
import resource
import time
from pathlib import Path

import torch

import maskgrad as mg
from benchmarks.compression import baselines, stages, tasks
from benchmarks.timing import THREADS, print_table

# Each row's task, its arguments, and the baseline that runs in place of `mg.compress`, if any.
ROWS = {
    "sst2-2x": ("sst2", {"speedup": 2}, None),
    "sst2-macs": ("sst2", {"keep_macs": 0.33}, None),
    "sst2-sparse": ("sst2", {"speedup": 3, "how": "sparse"}, None),
    "resnet-sparse": ("resnet18", {"sparsity": 0.75, "how": "sparse"}, None),
    "resnet-0.7": ("resnet18", {"keep_macs": 0.7}, None),
    "resnet-0.7-torch-pruning": ("resnet18", {"keep_macs": 0.7}, baselines.torch_pruning),
    "resnet-0.5": ("resnet18", {"keep_macs": 0.5}, None),
    "resnet-0.5-torch-pruning": ("resnet18", {"keep_macs": 0.5}, baselines.torch_pruning),
    "vit-1.5x": ("vit", {"speedup": 1.5}, None),
    "vit-sparse": ("vit", {"speedup": 1.5, "how": "sparse"}, None),
    "gpt2": ("distilgpt2", {"sparsity": 0.7, "how": "sparse"}, None),
    "gpt2-oneshot": ("distilgpt2", {"sparsity": 0.7}, baselines.oneshot),
    "ner": ("bert_ner", {"speedup": 1.5}, None),
    "embeddings": ("minilm", {"speedup": 1.5}, None),
    "memory": ("smollm2", {"keep_macs": 0.7, "steps": 4}, None),
}
TITLES = {
    "sst2": "distilbert, SST-2",
    "vit": "ViT-base, ImageNet",
    "resnet18": "ResNet-18, ImageNet",
}


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["row"]: result for result in map(json.loads, lines)}


def append(path, **result):
    with path.open("a") as file:
        print(json.dumps(result), file=file)


def run(row, data, path, keep, minutes, by_stage):
    name, asked, baseline = ROWS[row]
    asked = asked if minutes is None else asked | {"minutes": minutes}
    if baseline is baselines.torch_pruning:
        # The same recovery means as many steps, whatever the load on the machine.
        asked = ROWS[row][1] | {"steps": read(path)[row.removesuffix("-torch-pruning")]["steps"]}
    task = getattr(tasks, name)(data)
    quality = torch.no_grad()(task.quality)
    if name not in read(path):
        append(path, row=name, quality=quality(task.model))
    torch.manual_seed(0)
    model, start, start_cpu = copy.deepcopy(task.model), time.perf_counter(), time.process_time()
    earlier = {}
    if baseline:
        details = baseline(model, task, **asked)
    else:
        with stages.keeping(earlier) if by_stage else contextlib.nullcontext():
            report = mg.compress(model, task.inputs, **asked)
        details = vars(report)
    spent = (time.perf_counter() - start) / 60, (time.process_time() - start_cpu) / 60
    if keep and not baseline:
        mg.save(model, keep / f"{row}.safetensors")
    threads = torch.get_num_threads()
    result = {"quality": quality(model), "unit": task.unit, "minutes": spent, "threads": threads}
    result |= {stage: quality(twin) for stage, twin in earlier.items()}
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    append(path, row=row, asked=asked, gigabytes=gigabytes, **result, **details)


def table(results):
    for row, (name, asked, _) in ROWS.items():
        found = results.get(row)
        asked = (found or {}).get("asked", asked)
        cells = [row, ", ".join(f"{key}={value!r}" for key, value in asked.items())]
        if found is None:
            yield [*cells, "", "not run", "", "", ""]
            continue
        qualities = [f"{each['quality']:.1f}{found['unit']}" for each in (results[name], found)]
        speedup = f"{found['speedup']:.2f}" if "speedup" in found else ""
        minutes = "{:.1f} ({:.1f})".format(*found["minutes"])
        yield [*cells, *qualities, speedup, minutes, found["threads"]]


def draw(results, path):
    """One line for each model, from the dense one to each compressed one."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    for number, (task, title) in enumerate(TITLES.items()):
        rows = [r for r in ROWS if ROWS[r][0] == task and "speedup" in results.get(r, {})]
        for row in rows:
            found, style = results[row], {"color": f"C{number}"}
            points = [1, found["speedup"]], [results[task]["quality"], found["quality"]]
            axes.plot(*points, linewidth=0.8, label=title if row == rows[0] else None, **style)
            axes.scatter(*points, s=[12, 30], **style)
            place = points[0][1], points[1][1]
            label = f"{found['how']}\n{place[1]:.1f}%"
            axes.annotate(label, place, (0, -26), textcoords="offset points", ha="center", **style)
    axes.set(xlabel="measured speed-up", ylabel="accuracy, %")
    axes.margins(0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that tasks.py describes")
    parser.add_argument("--rows", nargs="*", choices=ROWS, help="by default, those not run yet")
    parser.add_argument("--results", type=Path, default=Path("compression.jsonl"))
    parser.add_argument("--keep", type=Path, help="a folder for the compressed models")
    parser.add_argument("--minutes", type=float, help="of recovery; by default, as in the call")
    parser.add_argument("--picture", type=Path, help="where to draw quality against speed-up")
    parser.add_argument("--stages", action="store_true", help="also test before two of the stages")
    parser.add_argument("--threads", type=int, default=THREADS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    waiting = [row for row in ROWS if row not in read(options.results)]
    for row in waiting if options.rows is None else options.rows:
        run(row, options.data, options.results, options.keep, options.minutes, options.stages)
    header = ["Row", "Asked", "Dense", "After", "Speed-up", "Minutes (of processor)", "Threads"]
    print_table(header, list(table(read(options.results))))
    if options.stages:
        print_table(stages.HEADER, list(stages.table(read(options.results))))
    if options.picture:
        draw(read(options.results), options.picture)


if __name__ == "__main__":
    main()
