"""Pruning one weight, matrix by matrix, given the statistics of its inputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from maskgrad.core.masks import MaskChange, mask_state
from maskgrad.errors import MaskError
from maskgrad.kernels import working_dtype
from maskgrad.pruning.oneshot.admm import Admm
from maskgrad.pruning.oneshot.algebra import are_same, mirrored, times_transposed
from maskgrad.pruning.oneshot.budget import Budget
from maskgrad.pruning.oneshot.sparsegpt import SparseGpt
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import wanda_scores

Solver: TypeAlias = Callable[[Tensor, Budget], tuple[Tensor, Tensor]]
Method: TypeAlias = Callable[[Tensor, float], Solver]


def _wanda(gram: Tensor, damping: float) -> Solver:
    squares = gram.diagonal()
    return lambda weight, budget: (weight, budget.best_in_rows(wanda_scores(weight, squares)))


# Each with its default damping.
METHODS: dict[str, tuple[Method, float]] = {
    "admm": (Admm, 0.01),
    "sparsegpt": (SparseGpt, 0.01),
    "wanda": (_wanda, 0.0),
}


class Fit(NamedTuple):
    """The outcome for one weight, which is not yet written.

    Attributes:
        error: The norm of the change in the layer's outputs, over the norm of those outputs.
        unreached: The numbers of its matrices that had no inputs.
    """

    change: MaskChange
    error: float
    unreached: list[int]


class Fitter:
    """Applies a method. Neighbours that read the same input share its factorisation."""

    def __init__(self, method: Method, damping: float, device: torch.device | None) -> None:
        self.method, self.damping, self.device = method, damping, device
        self._last: tuple[Tensor, Solver] | None = None

    def fit(
        self,
        chosen: ChosenWeight,
        grams: Tensor | None,
        target: Tensor | None = None,
        importance: Tensor | None = None,
    ) -> Fit:
        """Choose the mask and the values of one weight.

        Args:
            chosen: The weight.
            grams: An upper triangle for each matrix, or None if the layer was not called.
            target: The matrices to imitate, if they are not the weight's own.
            importance: The cost of a squared error in each output, as (matrices, outputs).
        """
        ref, layout, whole = chosen.ref, chosen.layout, chosen.budget()
        stored = layout.as_matrices(ref.parameter.detach()) if target is None else target
        values, keep = stored.clone(), torch.empty_like(stored, dtype=torch.bool)
        device = self.device or stored.device
        lost, total, unreached = 0.0, 0.0, []
        for number, part in enumerate(whole.split(1, axis=0)):
            weight = stored[number].to(device, working_dtype(stored.dtype)).contiguous()
            frozen, pruned = (mask[0].to(device) for mask in (part.frozen, part.pruned))
            budget = replace(part, frozen=frozen, pruned=pruned)
            gram = None if grams is None else mirrored(grams[number].to(weight))
            if gram is None or not gram.diagonal().any():
                unreached.append(number)
                keep[number] = budget.best(weight.abs())
                continue
            _check_finite(ref.name, gram, "its inputs on the batches are")
            gram.div_(gram.diagonal().mean())
            if importance is None:
                new, kept = self._solve(weight, gram, budget)
            else:
                scales = (importance[number] / importance[number].mean()).sqrt_()[:, None]
                new, kept = self._solve(weight * scales, gram, budget)
                new = new / scales
            values[number], keep[number] = new, kept
            _check_finite(ref.name, values[number], "its refitted values would be")
            # Of the values as they are stored, and weighted by how much this matrix was used.
            usage = float(grams[number].diagonal().mean()) if grams is not None else 0.0
            lost += usage * _output_squares(values[number].to(weight) - weight, gram)
            total += usage * _output_squares(weight, gram)
        state, kept = mask_state(ref), layout.as_weight(keep)
        written = (kept & state.trainable, layout.as_weight(values))
        change = MaskChange(ref, replace(state, pruned=~kept), written)
        return Fit(change, math.sqrt(lost / total) if total else 0.0, unreached)

    def _solve(self, weight: Tensor, gram: Tensor, budget: Budget) -> tuple[Tensor, Tensor]:
        if budget.is_decided and not (weight * budget.pruned).any():
            return weight, ~budget.pruned
        # For refitting, an input that was always zero counts as a typical one that is unrelated to
        # the others. So its weights compete by magnitude, and nothing makes them change.
        squares = gram.diagonal()
        is_dead = squares < 1e-20
        if self._last is None or not are_same(self._last[0], gram):
            self._last = None
            filled = gram.clone()
            if self.method is not _wanda:
                filled.diagonal().copy_(torch.where(is_dead, squares[~is_dead].median(), squares))
            self._last = gram, self.method(filled, self.damping)
        new, keep = self._last[1](weight, budget)
        return torch.where(budget.frozen | is_dead, weight, new) * keep, keep


def _output_squares(weight: Tensor, gram: Tensor) -> float:
    return max(float(times_transposed(weight, gram).mul_(weight).sum()), 0.0)


def _check_finite(name: str, tensor: Tensor, what: str) -> None:
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise MaskError(
            f"{name}: {what} infinite or NaN in places. Check the batches, and use bfloat16 or "
            "float32 for a model that overflows float16."
        )
