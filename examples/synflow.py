"""SynFlow (Tanaka et al., 2020): prune 99.5% without data. Rescoring keeps every path connected."""

import copy

import digits
import lenet
import torch

import maskgrad as mg

DENSITY = 0.005

torch.manual_seed(0)
train, held_out = digits.load()
start = lenet.make()
for rounds in (1, 100):
    model = copy.deepcopy(start)
    for k in range(1, rounds + 1):
        scores = mg.scores.synflow(model, torch.empty(1, 784))
        masks = mg.select(scores, density=DENSITY ** (k / rounds))
        mg.prune(model, keep=masks)
    kept = [int(mask.sum()) for mask in masks.values()]
    accuracy = digits.accuracy(lenet.train(model, train, epochs=10, lr=0.02), held_out)
    print(f"rounds: {rounds:3}  weights per layer: {kept}  accuracy: {accuracy:.1f}%")
