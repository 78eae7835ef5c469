"""Prune half of a language model without training it: by magnitude, by Wanda, and with a refit."""

import copy

import language
import torch

import maskgrad as mg


def main(arguments=None):
    torch.manual_seed(0)
    dense, rows = language.load(__doc__, length=128, count=48, arguments=arguments)
    calibration, held_out = rows[:32].split(4), rows[32:]
    perplexities = {}
    for method in ("dense", "magnitude", "wanda", "admm"):
        model = copy.deepcopy(dense)
        if method == "magnitude":
            scores = mg.scores.magnitude(model, language.block_weights(model))
            mg.prune(model, keep=mg.select(scores, sparsity=0.5, scope="layer"))
        elif method != "dense":
            mg.prune_oneshot(model, model, calibration, sparsity=0.5, method=method)
        perplexities[method] = language.perplexity(model, held_out)
        print(f"{method:9}  perplexity {perplexities[method]:.1f}")
    return perplexities


if __name__ == "__main__":
    main()
