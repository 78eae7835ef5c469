"""SNIP (Lee et al., 2019): prune 98% of a network before it has trained, from one pass."""

import copy
from functools import partial

import digits
import lenet
import torch

import maskgrad as mg

torch.manual_seed(0)
train, held_out = digits.load()
start = lenet.make()
candidates = {
    "SNIP": mg.scores.snip(start, partial(lenet.loss, start), digits.batches(train)),
    "random": mg.scores.random(start),
}
for name, scores in candidates.items():
    model = mg.prune(copy.deepcopy(start), keep=mg.select(scores, sparsity=0.98))
    print(f"{name:6}  {digits.accuracy(lenet.train(model, train, epochs=10), held_out):.1f}%")
