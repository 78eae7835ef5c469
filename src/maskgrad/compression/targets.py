"""What the user asked for: a speed-up, a share of the multiply-adds, or a sparsity."""

import math
from collections.abc import Callable
from numbers import Real

from torch import nn

from maskgrad.compression.allocation import Cuts, Plan
from maskgrad.compression.form import Form
from maskgrad.compression.timing import layer_seconds, seconds_of
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import choose_params
from maskgrad.errors import MaskError, warn
from maskgrad.pruning import Usage, checked_fraction, uses_of

# Such parts are mostly a classifier's last layers, whose refit takes extra passes of the model.
_NEGLIGIBLE = 0.005


class Target:
    """One of the three targets.

    Attributes:
        fraction: How much of the time, of the multiply-adds or of the weights may stay.
    """

    def __init__(self, speedup: object, keep_macs: object, sparsity: object) -> None:
        options = {"speedup": speedup, "keep_macs": keep_macs, "sparsity": sparsity}
        if len(given := [name for name, value in options.items() if value is not None]) != 1:
            raise MaskError(
                f"compress: got {' and '.join(name + '=' for name in given) or 'no target'}, "
                "expected exactly one of speedup=, keep_macs= and sparsity=."
            )
        (self._name,) = given
        self._value = value = options[self._name]
        if self._name != "speedup":
            share = checked_fraction(value, self._name)
            self.fraction = share if self._name == "keep_macs" else 1 - share
        elif isinstance(value, Real) and 1 < float(value) < math.inf:
            self.fraction = 1 / float(value)
        else:
            raise MaskError(f"speedup: got {value!r}, expected a number above 1, such as 2.")
        self._least = 0.0

    def prepare(self, form: Form, model: nn.Module, example: ExampleInputs, usage: Usage) -> None:
        """Spare the parts that could save next to nothing, and raise if the target is too far."""
        costs = self._counts(model, usage)
        form.leave_whole(costs, _NEGLIGIBLE * self.fraction * sum(costs.values()))
        self._least = self._share(form.smallest(), form, model, example)
        if self._least > self.fraction:
            limits = {
                "speedup": f"at most {1 / self._least:.3g}",
                "keep_macs": f"at least {self._least:.3g}",
                "sparsity": f"at most {1 - self._least:.3g}",
            }
            raise MaskError(
                f"{self._name}: got {self._value}, expected {limits[self._name]}, which is reached "
                "here with every layer at its smallest. Ask for less, exclude less or try the "
                "other how=." + " A small batch leaves little to gain." * (self._name == "speedup")
            )

    def find_plan(
        self,
        form: Form,
        model: nn.Module,
        example: ExampleInputs,
        usage: Usage,
        show: Callable[[float], None],
    ) -> Plan:
        """Return the plan with the least predicted error that meets the target."""
        trials = 0

        def share(plan: Plan) -> float:
            nonlocal trials
            show(1 - 0.7 ** (trials := trials + 1))
            return self._share(plan, form, model, example)

        is_time = self._name == "speedup"
        costs = self._counts(model, usage)
        cuts = Cuts(form.choices(_seconds(model, example, costs) if is_time else costs, is_time))
        if is_time:
            return cuts.plan_for_speedup(1 / self.fraction, 1 / self._least, lambda p: 1 / share(p))
        return cuts.first_plan(lambda plan: share(plan) <= self.fraction + 1e-12)

    def check_met(self, speedup: float) -> None:
        """Warn if the finished model, timed again, is slower than its trial by more than noise."""
        if self._name == "speedup" and speedup * self.fraction < 0.95:
            warn(
                f"speedup: the finished model measures {speedup:.3g}, though its sizes were timed "
                f"at {self._value} or more. The machine's load may have changed: time it again."
            )

    def _share(self, plan: Plan, form: Form, model: nn.Module, example: ExampleInputs) -> float:
        if self._name == "speedup":
            after, before = seconds_of(form.for_timing(model, plan), model, example)
            return after / before
        if self._name == "keep_macs":
            return form.macs(plan) / max(form.macs({}), 1)
        kept = form.kept(plan)
        sizes = {name: model.get_parameter(name).numel() for name in kept}
        return sum(kept[name] * size for name, size in sizes.items()) / sum(sizes.values())

    def _counts(self, model: nn.Module, usage: Usage) -> dict[str, float]:
        """Count each weight's elements for a sparsity, and otherwise its multiply-adds."""
        return {
            ref.name: ref.parameter.numel()
            * (1.0 if self._name == "sparsity" else usage.uses.get(ref.name, 0))
            for ref in choose_params(model, None)
        }


def _seconds(model: nn.Module, example: ExampleInputs, macs: dict[str, float]) -> dict[str, float]:
    """Time each weight. Those of one module, such as an attention layer, share its time by work."""
    names: dict[nn.Module, list[str]] = {}
    for ref, uses in uses_of(model, choose_params(model, None)).items():
        for use in uses:
            names.setdefault(use.module, []).append(ref.name)
    costs = dict.fromkeys(macs, 0.0)
    for module, seconds in layer_seconds(model, names, example).items():
        total = max(sum(macs[name] for name in names[module]), 1)
        for name in names[module]:
            costs[name] += seconds * macs[name] / total
    return costs
