"""SNIP (Lee et al., 2019): prune 98% of a network before it has trained, from one pass."""

import copy
from functools import partial

import digits
import torch

import maskgrad as mg


def main(epochs=10):
    torch.manual_seed(0)
    train, held_out = digits.load()
    start = digits.lenet()
    candidates = {
        "SNIP": mg.scores.snip(start, partial(digits.batch_loss, start), digits.batches(train)),
        "random": mg.scores.random(start),
    }
    accuracies = {}
    for name, scores in candidates.items():
        model = mg.prune(copy.deepcopy(start), keep=mg.select(scores, sparsity=0.98))
        accuracies[name] = digits.accuracy(digits.trained(model, train, epochs), held_out)
        print(f"{name:6}  {accuracies[name]:.1f}%")
    return accuracies


if __name__ == "__main__":
    main()
