"""Magnitude pruning that proceeds during training."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.masks import prune
from maskgrad.core.selection import ParamRef, Params
from maskgrad.errors import MaskError
from maskgrad.pruning.arguments import checked_fraction, checked_int, density_of
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.schedules.base import Schedule, budget, keep_best, not_frozen
from maskgrad.pruning.scores import magnitude


class Gradual(Schedule):
    """Prunes the smallest weights for good, fast at first and then slowly (Zhu and Gupta, 2017).

    Args:
        model: The module to prune.
        optimizer: Taken so that all schedules are made alike; nothing is released, so it may be
            None.
        sparsity: The fraction removed at step `end`.
        end: The step of the last pruning.
        every: The steps between two prunings.
        start: The step of the first pruning.
        initial_sparsity: The fraction removed at step `start`.
        scope: As in `mg.select`; so are `block` and `per`.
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

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        sparsity: float,
        end: int,
        every: int = 100,
        *,
        start: int = 0,
        initial_sparsity: float = 0.0,
        scope: str = "global",
        block: Sequence[int] | None = None,
        per: int | None = None,
        params: Params = None,
        exclude: Params = None,
        process_group: Group = None,
    ) -> None:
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
        super().__init__(model, optimizer, params, process_group, exclude)
        # Selecting now also refuses options that do not fit, before any training.
        masks = self._masks_at(0)
        self._begin(masks if self.sparsity_at(0) else {})

    def sparsity_at(self, step: int) -> float:
        """The value of the cubic, which the masks follow every `every` steps."""
        if step < self.start:
            return 0.0
        left = max(self.end - step, 0) / (self.end - self.start)
        return self.sparsity + (self.initial_sparsity - self.sparsity) * left**3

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
        scores = magnitude(self.model, self._names, process_group=self._group)
        sparsity, scope = self.sparsity_at(step), self._options["scope"]
        if not any(ref.sparse for ref in refs):
            return keep_best(refs, scores, density_of(sparsity), **self._options)
        masks: dict[str, Tensor] = {}
        for group in [refs] if scope == "global" else [[ref] for ref in refs]:
            of_stored = min(budget(group, sparsity) / max(not_frozen(group), 1), 1)
            masks |= keep_best(group, scores, of_stored, **self._options)
        return masks
