"""L0 gates that remove whole units from an MLP (Louizos et al., 2018): accuracy against size."""

import digits
import torch
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy

import maskgrad as mg


def run(strength, train, held_out, epochs):
    """Held-out accuracy and the fraction of weights left, with this strength of penalty."""
    torch.manual_seed(0)
    model = digits.lenet()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    if strength:
        # One gate for each input of each layer. Logits have much further to go than weights.
        mg.add_gates(
            model, lambda weight: mg.gates.HardConcrete(weight, per=1), optimizer=optimizer
        )
        optimizer.param_groups[-1]["lr"] = 0.03

    def loss(images, labels):
        return cross_entropy(model(images), labels) + strength * mg.penalty(model)

    digits.train(model, optimizer, train, epochs, f"Penalty {strength:g}", loss)
    weights = [layer.weight for layer in mg.bake(model)[::2]]
    left = sum(int(w.count_nonzero()) for w in weights) / sum(w.numel() for w in weights)
    return digits.accuracy(model, held_out), 100 * left


def main(strengths=(0, 1e-6, 3e-6, 1e-5, 3e-5), epochs=30):
    train, held_out = digits.load()
    results = {strength: run(strength, train, held_out, epochs) for strength in strengths}
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for strength, (accuracy, left) in results.items():
        label = f"penalty {strength:g}" if strength else "dense"
        print(f"{label:<14} {left:5.1f}% of the weights, held-out accuracy {accuracy:.1f}%")
        axes.plot(left, accuracy, "o", label=label)
    axes.set(xlabel="weights left (%)", ylabel="held-out accuracy (%)", xlim=(0, 105))
    axes.legend()
    digits.save_plot(figure, "l0_gates")
    return results


if __name__ == "__main__":
    main()
