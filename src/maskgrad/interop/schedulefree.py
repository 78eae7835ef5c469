"""Schedule-free optimizers, whose `eval()` and `train()` move the weights outside any step.

An optimizer is noticed at its first step after the first mask in the process. One that is switched
before that has to be found among the garbage collector's objects, once.
"""

import sys

from torch.optim import Optimizer

from maskgrad.core import state
from maskgrad.interop.instances import live_instances


def find_schedule_free() -> None:
    """Register the existing optimizers, so that new masks reach their copies of the weights."""
    if "schedulefree" in sys.modules:
        for optimizer in live_instances(Optimizer):
            state.step_of(optimizer)
