"""Perplexity after pruning by each method: `python -m benchmarks.language_models`.

Finished cells are kept in `--results` and not run again. Needs `pip install gensim`, for its text.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import torch

import maskgrad as mg
from benchmarks.language_models.corpus import MODELS, Corpus, load_model

METHODS = ["magnitude", "wanda", "sparsegpt", "admm"]
AMOUNTS = {"50%": {"sparsity": 0.5}, "70%": {"sparsity": 0.7}, "2:4": {"pattern": (2, 4)}}


def prune(model, corpus, method, amount, damping=None):
    if method == "magnitude":
        scores = mg.scores.magnitude(model, exclude="lm_head.weight")
        scope = "layer" if "sparsity" in AMOUNTS[amount] else "global"
        mg.prune(model, keep=mg.select(scores, scope=scope, **AMOUNTS[amount]))
    elif method != "dense":
        options = {"method": method, "damping": damping, **AMOUNTS[amount]}
        mg.prune_oneshot(model, model, corpus.calibration, **options)


def measure(name, corpus, method, amount, damping, folder):
    model = load_model(name)
    start = time.perf_counter()
    prune(model, corpus, method, amount, damping)
    times = {"seconds": time.perf_counter() - start}
    if folder:
        mg.save(
            model, folder / f"{name}-{method}-{amount}-{damping}.safetensors".replace(":", "of")
        )
    return times | {"threads": torch.get_num_threads()} | corpus.perplexities(model)


def print_table(name, cells):
    def shown(cell):
        return f"{cell['reference']:,.1f} / {cell['news']:,.1f}" if cell else ""

    print(f"\n| {name} | {' | '.join(AMOUNTS)} | Seconds |\n|---|---|---|---|---|")
    print(f"| dense | {shown(cells.get((name, 'dense', '')))} | | | |")
    for method in dict.fromkeys([*METHODS, *(m for _, m, amount in cells if amount)]):
        row = [cells.get((name, method, amount)) for amount in AMOUNTS]
        if times := [cell["seconds"] for cell in row if cell]:
            span = f"{min(times):.0f}-{max(times):.0f}"
            print(f"| {method} | {' | '.join(map(shown, row))} | {span} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=["dense", *METHODS])
    parser.add_argument("--amounts", nargs="+", choices=AMOUNTS, default=list(AMOUNTS))
    parser.add_argument("--damping", type=float, help="instead of each method's default")
    parser.add_argument("--results", type=Path, default=Path("outputs/language_models.jsonl"))
    parser.add_argument("--save", type=Path, help="a folder for the pruned models")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()

    def finished():
        cells = map(json.loads, options.results.read_text().splitlines())
        return {(cell["model"], cell["method"], cell["amount"]): cell for cell in cells}

    for name in options.models:
        corpus = Corpus(name)
        for method, amount in itertools.product(
            options.methods or ["dense", *METHODS], options.amounts
        ):
            label = method if options.damping is None else f"{method}, damping {options.damping}"
            key = {"model": name, "method": label, "amount": "" if method == "dense" else amount}
            if tuple(key.values()) not in finished():
                cell = measure(name, corpus, method, amount, options.damping, options.save)
                with options.results.open("a") as file:
                    print(json.dumps(key | cell), file=file)
        print_table(name, finished())


if __name__ == "__main__":
    main()
