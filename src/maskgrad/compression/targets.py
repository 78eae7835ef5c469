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
from maskgrad.errors import MaskError
from maskgrad.pruning import Usage, checked_fraction, uses_of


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

    def check_in_reach(self, form: Form, model: nn.Module, example: ExampleInputs) -> None:
        """Raise if even the smallest model would miss the target."""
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
        cuts = Cuts(form.choices(self._costs(model, example, usage), is_time))
        if is_time:
            return cuts.plan_for_speedup(1 / self.fraction, 1 / self._least, lambda p: 1 / share(p))
        return cuts.first_plan(lambda plan: share(plan) <= self.fraction + 1e-12)

    def _share(self, plan: Plan, form: Form, model: nn.Module, example: ExampleInputs) -> float:
        if self._name == "speedup":
            after, before = seconds_of(form.for_timing(model, plan), model, example)
            return after / before
        if self._name == "keep_macs":
            return form.macs(plan) / max(form.macs({}), 1)
        kept = form.kept(plan)
        sizes = {name: model.get_parameter(name).numel() for name in kept}
        return sum(kept[name] * size for name, size in sizes.items()) / sum(sizes.values())

    def _costs(self, model: nn.Module, example: ExampleInputs, usage: Usage) -> dict[str, float]:
        """Return what each whole weight costs, in the target's terms."""
        refs = choose_params(model, None)
        sizes = {ref.name: float(ref.parameter.numel()) for ref in refs}
        if self._name == "sparsity":
            return sizes
        macs = {name: size * usage.uses.get(name, 0) for name, size in sizes.items()}
        if self._name == "keep_macs":
            return macs
        names: dict[nn.Module, list[str]] = {}
        for ref, uses in uses_of(model, refs).items():
            for use in uses:
                names.setdefault(use.module, []).append(ref.name)
        costs = dict.fromkeys(macs, 0.0)
        # The weights of one module, such as an attention layer, share its time by their work.
        for module, seconds in layer_seconds(model, names, example).items():
            for name in names[module]:
                costs[name] += seconds * macs[name] / max(sum(map(macs.get, names[module])), 1)
        return costs
