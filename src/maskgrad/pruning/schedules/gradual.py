"""Magnitude pruning that proceeds during training."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.masks import mask_state, prune
from maskgrad.core.selection import ParamRef, Params, choose_params
from maskgrad.errors import MaskError
from maskgrad.pruning.arguments import checked_fraction, checked_int, density_of
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.schedules.base import Schedule, count_not_frozen, keep_best, kept_count
from maskgrad.pruning.scores import magnitude
from maskgrad.pruning.selecting import checked_pattern, select
from maskgrad.pruning.units import Units


class Gradual(Schedule):
    """Prunes the smallest weights for good, fast at first and then slowly (Zhu and Gupta, 2017).

    Args:
        model: The module to prune.
        optimizer: Taken so that all schedules are made alike; nothing is released, so it may be
            None.
        sparsity: The fraction removed at step `end`. With `pattern` it may be left out.
        end: The step of the last pruning.
        every: The steps between two prunings.
        start: The step of the first pruning.
        initial_sparsity: The fraction removed at step `start`.
        scope: As in `mg.select`; so are `block` and `per`.
        pattern: `(n, m)` ends with `n` of each `m` consecutive inputs, and on the way prunes only
            weights that the pattern would.
        units: An `mg.Units` of the model, to prune whole units. `sparsity` is then a fraction of
            those, `params` says which weights rate them, and `scope="layer"` is the safer choice.
        params: Names or patterns; by default, the weights of linear, convolution, recurrent and
            attention layers.
        exclude: Names or patterns to leave out of those.
        process_group: The ranks that train together; by default, those of DDP or FSDP2.

    >>> import torch, maskgrad as mg
    >>> schedule = mg.schedules.Gradual(torch.nn.Linear(40, 10), None, 0.9, end=10, every=5)
    >>> for _ in range(5):
    ...     schedule.step()
    >>> schedule.density
    0.2125
    """

    # For the schedules in older pickles.
    _pattern: tuple[int, int] | None = None
    _units: Units | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        sparsity: float | None = None,
        end: int | None = None,
        every: int = 100,
        *,
        start: int = 0,
        initial_sparsity: float = 0.0,
        scope: str = "global",
        block: Sequence[int] | None = None,
        per: int | None = None,
        pattern: tuple[int, int] | None = None,
        units: Units | None = None,
        params: Params = None,
        exclude: Params = None,
        process_group: Group = None,
    ) -> None:
        structures = {"block=": block, "per=": per, "pattern=": pattern, "units=": units}
        named = [name for name, given in structures.items() if given is not None]
        if len(named) > 1 and named != ["block=", "pattern="]:
            raise MaskError(f"Gradual: got {' and '.join(named)}, expected at most one of them.")
        if pattern is not None:
            sparsity = _sparsity_of(pattern, sparsity)
        self.sparsity = checked_fraction(sparsity, "sparsity")
        self.initial_sparsity = checked_fraction(initial_sparsity, "initial_sparsity")
        if self.initial_sparsity > self.sparsity:
            raise MaskError(
                f"initial_sparsity: got {initial_sparsity}, expected at most sparsity={sparsity}, "
                "since Gradual never brings a weight back."
            )
        self.start = checked_int(start, "start", 0)
        self.end = checked_int(end, "end", self.start + 1)
        self.every = checked_int(every, "every", 1)
        self._options = {"scope": scope, "block": block, "per": per}
        self._pattern, self._units = pattern, units
        if units is not None:
            if not (isinstance(units, Units) and units.params):
                raise MaskError(
                    f"units: got {reprlib.repr(units)}, expected an mg.Units with a group to prune."
                )
            self._rated = [ref.name for ref in choose_params(model, params, exclude)]
            self._excluded = [ref.name for ref in choose_params(model, exclude or [])]
            params, exclude = units.params, None
        super().__init__(model, optimizer, params, process_group, exclude)
        # Selecting now also refuses options that do not fit, before any training.
        masks = self._masks_at(0)
        self._begin(masks if self.sparsity_at(0) else {})

    def sparsity_at(self, step: int) -> float:
        """Return the target sparsity at `step`. The masks catch up with it every `every` steps."""
        if step < self.start:
            return 0.0
        left = max(self.end - step, 0) / (self.end - self.start)
        return self.sparsity + (self.initial_sparsity - self.sparsity) * left**3

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._units is not None:
            self._units.after_prune(self.model)

    def _check(self, ref: ParamRef) -> None:
        super()._check(ref)
        is_structured = self._options["block"] is not None or self._options["per"] is not None
        if ref.sparse and (is_structured or self._options["scope"] in ("erk", "row")):
            raise MaskError(
                f"{ref.name}: is in a sparse layer, which Gradual prunes by single connections "
                "with scope='global' or 'layer'. Use those, or call to_dense(prune=True)."
            )

    def _advance(self, step: int) -> None:
        is_regular = self.start <= step < self.end and (step - self.start) % self.every == 0
        if is_regular or step == self.end:
            prune(self.model, keep=self._masks_at(step))

    def _masks_at(self, step: int) -> dict[str, Tensor]:
        refs = self._refs()
        sparsity, scope = self.sparsity_at(step), self._options["scope"]
        if self._units is not None:
            return self._units.select(self._unit_scores(refs), sparsity, str(scope))
        scores = magnitude(self.model, self._names, process_group=self._group)
        if self._pattern is not None:
            return self._towards_pattern(refs, scores, sparsity)
        if not any(ref.sparse for ref in refs):
            return keep_best(refs, scores, density_of(sparsity), **self._options)
        masks: dict[str, Tensor] = {}
        for group in [refs] if scope == "global" else [[ref] for ref in refs]:
            of_stored = min(kept_count(group, sparsity) / max(count_not_frozen(group), 1), 1)
            masks |= keep_best(group, scores, of_stored, **self._options)
        return masks

    def _unit_scores(self, refs: list[ParamRef]) -> dict[str, Tensor]:
        """Score by magnitude, but frozen and excluded elements as inf, so their units stay."""
        scores = magnitude(self.model, self._rated, process_group=self._group)
        for ref in refs:
            state = mask_state(ref)
            held = (state.effectively_frozen | (ref.name in self._excluded)) & ~state.pruned
            if held.any():
                scores[ref.name] = torch.where(held, math.inf, scores.get(ref.name, 0.0))
        return scores

    def _towards_pattern(
        self, refs: list[ParamRef], scores: dict[str, Tensor], sparsity: float
    ) -> dict[str, Tensor]:
        states = {ref.name: mask_state(ref) for ref in refs}
        frozen = {name: s.effectively_frozen & ~s.pruned for name, s in states.items()}
        # Frozen elements stay in any case, so they take the pattern's places first.
        scores = {name: scores[name].masked_fill(frozen[name], math.inf) for name in frozen}
        block = cast(Sequence[int] | None, self._options["block"])
        final = select(scores, pattern=self._pattern, block=block)
        if sparsity < self.sparsity:
            scores = {name: scores[name].masked_fill(final[name], math.inf) for name in final}
            others = keep_best(refs, scores, density_of(sparsity), **self._options)
        else:
            others = frozen
        return {name: final[name] | others[name] for name in final}


def _sparsity_of(pattern: tuple[int, int], sparsity: float | None) -> float:
    count, size = checked_pattern(pattern)
    removed = 1 - count / size
    if sparsity is not None and not math.isclose(checked_fraction(sparsity, "sparsity"), removed):
        raise MaskError(
            f"sparsity: got {sparsity}, but pattern={pattern} removes {removed:g}. Leave it out."
        )
    return removed
