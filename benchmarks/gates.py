"""An AdamW step with a gate, against the same gate under `torch.nn.utils.parametrize`.

The control times parametrize against itself, to show the noise.
"""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrize

import maskgrad as mg
from benchmarks.timing import adamw_step, median_seconds, print_table

GATES = [mg.gates.HardConcrete, mg.gates.Bernoulli, mg.gates.TopK, mg.gates.Threshold]
CASES = [(768, 3072, 512, None), (768, 3072, 512, 0), (784, 300, 100, None), (64, 64, 32, None)]


class Parametrization(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def forward(self, weight):
        return weight * self.gate(weight)


def ratio(make, inputs, outputs, batch, per, control=False):
    ours, x = nn.Linear(inputs, outputs), torch.randn(batch, inputs, requires_grad=True)
    theirs, gate = copy.deepcopy(ours), make(ours.weight, per=per)
    parametrize.register_parametrization(theirs, "weight", Parametrization(copy.deepcopy(gate)))
    if control:
        parametrize.register_parametrization(ours, "weight", Parametrization(gate))
    else:
        mg.add_gates(ours, gate)
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))
    steps = {m: adamw_step(m.train(), lambda m=m: m(x).sum(), lr=1e-7) for m in (ours, theirs)}
    times = median_seconds(steps, seconds=6 if inputs * outputs > 10**6 else 1.5)
    return f"{times[ours] / times[theirs]:.2f}"


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = [
        (
            f"{case[0]}→{case[1]}, batch {case[2]}, per {'element' if case[3] is None else 'unit'}",
            *(ratio(make, *case) for make in GATES),
            ratio(GATES[-1], *case, control=True),
        )
        for case in CASES
    ]
    print_table(("Step time / parametrize", *(make.__name__ for make in GATES), "Control"), rows)
