"""A supermask: learn which untrained weights to keep (edge-popup, Ramanujan et al., 2020)."""

import digits
import torch
from matplotlib.figure import Figure

import maskgrad as mg


def main(epochs=30):
    torch.manual_seed(0)
    train, held_out = digits.load()
    model = digits.lenet(bias=False)
    for weight in model.parameters():
        torch.nn.init.kaiming_normal_(weight)
    initial = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    mg.freeze(model)
    gates = mg.add_gates(model, lambda weight: mg.gates.TopK(weight, density=0.5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    accuracies = [digits.accuracy(model, held_out)]
    for _ in digits.fit(model, optimizer, train, epochs, "Learn the mask"):
        schedule.step()
        accuracies.append(digits.accuracy(model, held_out))

    stored = model.state_dict()
    unchanged = all(torch.equal(stored[name], weight) for name, weight in initial.items())
    print(f"Held-out accuracy: {accuracies[0]:.1f}% before, {accuracies[-1]:.1f}% after")
    print(f"Weights bit-identical to their initial values: {unchanged}")

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    curve, picture = figure.subplots(1, 2)
    curve.plot(accuracies)
    curve.set(xlabel="epoch", ylabel="held-out accuracy (%)", title="Only the mask is trained")
    kept = gates["0.weight"](initial["0.weight"]).detach().mean(0).view(28, 28)
    figure.colorbar(picture.imshow(kept.numpy()))
    picture.set(title="Fraction of each pixel's weights kept", xticks=[], yticks=[])
    digits.save_plot(figure, "supermask")
    return accuracies, unchanged


if __name__ == "__main__":
    main()
