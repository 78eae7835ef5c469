"""What `compress` needs to know about a form of model: shrunk, or sparse."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from maskgrad.compression.allocation import Choices, Plan
from maskgrad.compression.measuring import LayerStatistics
from maskgrad.compression.trials import Trial
from maskgrad.core.masks import prune
from maskgrad.core.running import ExampleInputs


class Form(ABC):
    """Turns a plan into masks, and a masked model into a fast one.

    Attributes:
        refitted: The names of the weights that are measured and then refitted.
        measuring_work: How much data measuring gets, relative to the usual amount.
        refitting_work: The same for refitting.
        tries_blocks: Whether a trial prunes a whole block, and not one weight.
    """

    refitted: list[str]
    measuring_work = refitting_work = 1.0
    tries_blocks = False

    @abstractmethod
    def leave_whole(self, costs: Mapping[str, float], allowance: float) -> None:
        """Give up the cheapest parts, up to this cost in all, given what each weight costs."""

    @abstractmethod
    def add(self, statistics: LayerStatistics) -> Trial:
        """Predict the errors of one of the `refitted` weights, and return a trial to check them."""

    @abstractmethod
    def scale_errors(self, factors: Mapping[str, float]) -> None:
        """End the measuring: multiply what was predicted for each weight by its factor."""

    @abstractmethod
    def choices(self, costs: Mapping[str, float], is_time: bool) -> dict[str, Choices]:
        """Return the choices for each part, given what each whole weight costs."""

    @abstractmethod
    def smallest(self) -> Plan:
        """Return the plan that keeps least."""

    @abstractmethod
    def macs(self, plan: Plan) -> int:
        """Count the multiply-adds on the example under `plan`. The empty plan keeps everything."""

    @abstractmethod
    def kept(self, plan: Plan) -> dict[str, float]:
        """Return the fraction of each weight's elements that stays."""

    @abstractmethod
    def masks(self, plan: Plan) -> tuple[Mapping[str, Tensor], dict[str, float]]:
        """Return the masks to apply before refitting, and the density to refit each weight to."""

    @abstractmethod
    def finish(self, model: nn.Module, example: ExampleInputs) -> None:
        """Make a masked model fast, in place."""

    @abstractmethod
    def for_timing(self, model: nn.Module, plan: Plan | None) -> nn.Module:
        """Return what would be deployed: for a finished `model`, or for a plan of the original."""


def cheapest(costs: Mapping[str, float], allowance: float) -> list[str]:
    """List the cheapest names, as many as cost less than `allowance` together."""
    names = sorted(costs, key=costs.__getitem__)
    totals = itertools.accumulate(costs[name] for name in names)
    return [name for name, total in zip(names[:-1], totals, strict=False) if total < allowance]


def pruned(model: nn.Module, masks: Mapping[str, Tensor]) -> nn.Module:
    """Apply the masks, if there are any."""
    return prune(model, keep=masks) if masks else model
