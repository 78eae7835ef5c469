"""A recurrent network under Dale's law, on a given sparse wiring, learns to integrate its input."""

import torch
from torch import nn

import maskgrad as mg


class Circuit(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        size = len(wiring)
        self.sense = nn.Linear(1, size)
        self.recur = mg.SparseLinear(size, size, wiring)
        self.read = nn.Linear(size, 1)

    def forward(self, signal):
        rates, outputs = torch.zeros(signal.shape[1], self.read.in_features), []
        for drive in self.sense(signal):
            rates = 0.7 * rates + 0.3 * torch.relu(drive + self.recur(rates))
            outputs.append(self.read(rates))
        return torch.stack(outputs)


def main(neurons=100, steps=300):
    torch.manual_seed(0)
    wiring = torch.rand(neurons, neurons) < 0.1
    excitatory = torch.arange(neurons) < 0.8 * neurons

    model = Circuit(wiring)
    # A neuron's outgoing weights are one column, and all have its sign.
    mg.bound(model.recur, where=excitatory, min=0)
    mg.bound(model.recur, where=~excitatory, max=0)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    errors = []
    for _ in range(steps):
        signal = torch.randn(20, 32, 1)
        target = signal.cumsum(0)
        loss = (model(signal) - target).square().mean() / target.var()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        errors.append(loss.item())

    weight = model.recur.dense_weight()
    flipped = int((weight[:, excitatory] < 0).sum() + (weight[:, ~excitatory] > 0).sum())
    appeared = int(weight[~wiring].count_nonzero())
    print(f"Unexplained variance: {errors[0]:.1%} at first, {errors[-1]:.1%} at the end")
    print(f"{flipped} signs flipped and {appeared} connections appeared")
    assert flipped == appeared == 0
    return errors


if __name__ == "__main__":
    main()
