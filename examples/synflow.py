"""SynFlow (Tanaka et al., 2020): prune 99.5% without data. Rescoring keeps every path connected."""

import copy

import digits
import torch

import maskgrad as mg

DENSITY = 0.005


def main(most_rounds=100, epochs=10):
    torch.manual_seed(0)
    train, held_out = digits.load()
    start = digits.lenet()
    results = []
    for rounds in (1, most_rounds):
        model = copy.deepcopy(start)
        for k in range(1, rounds + 1):
            scores = mg.scores.synflow(model, torch.empty(1, 784))
            # As in the paper, nothing but the scores keeps a layer from being emptied.
            masks = mg.select(scores, density=DENSITY ** (k / rounds), min_density=0)
            mg.prune(model, keep=masks)
        kept = [int(mask.sum()) for mask in masks.values()]
        accuracy = digits.accuracy(digits.trained(model, train, epochs, lr=0.02), held_out)
        print(f"rounds: {rounds:3}  weights per layer: {kept}  accuracy: {accuracy:.1f}%")
        results.append((kept, accuracy))
    return results


if __name__ == "__main__":
    main()
