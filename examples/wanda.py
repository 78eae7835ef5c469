"""Wanda (Sun et al., 2024): prune half of a language model without training, beside magnitude."""

import copy

import language
import torch

import maskgrad as mg

AMOUNTS = {"50%": {"sparsity": 0.5, "scope": "row"}, "2:4": {"pattern": (2, 4)}}


def main(arguments=None):
    torch.manual_seed(0)
    dense, rows = language.load(__doc__, length=128, count=24, arguments=arguments)
    calibration, held_out = rows[:8], rows[8:]
    perplexities = {"dense": language.perplexity(dense, held_out)}
    print(f"dense              perplexity {perplexities['dense']:.1f}")

    for label, amount in AMOUNTS.items():
        for method in ("magnitude", "Wanda"):
            model = copy.deepcopy(dense)
            # Block by block, so that each is calibrated on what the pruned ones before it give.
            for names in language.block_weights(model):
                if method == "Wanda":
                    scores = mg.scores.wanda(model, model.base_model, calibration.split(4), names)
                else:
                    scores = mg.scores.magnitude(model, names)
                mg.prune(model, keep=mg.select(scores, **amount))
            perplexities[method, label] = language.perplexity(model, held_out)
            print(f"{method:9} at {label}   perplexity {perplexities[method, label]:.1f}")
    return perplexities


if __name__ == "__main__":
    main()
