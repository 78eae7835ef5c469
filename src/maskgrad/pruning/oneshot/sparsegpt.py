"""SparseGPT: each column's error is made up by those to its right (Frantar and Alistarh, 2023)."""

import torch
from torch import Tensor

from maskgrad.pruning.oneshot.algebra import flushed, times_transposed
from maskgrad.pruning.oneshot.budget import Budget

_WIDTH = 128


class SparseGpt:
    """Prunes matrices whose inputs have the Gram matrix `gram`, which has a positive diagonal."""

    def __init__(self, gram: Tensor, damping: float) -> None:
        # The upper Cholesky factor of the inverse is the inverse of the reversed matrix's factor.
        reverse = flushed(gram.flip(0, 1).div_(gram.diagonal().mean()))
        reverse.diagonal().add_(damping)
        while (result := torch.linalg.cholesky_ex(reverse)).info:
            damping = max(10 * damping, 1e-6)
            reverse.diagonal().add_(damping)
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        inverse = torch.linalg.solve_triangular(result.L, identity, upper=False)
        self.factor = flushed(inverse.flip(0, 1))

    def __call__(self, weight: Tensor, budget: Budget) -> tuple[Tensor, Tensor]:
        """The new weights and their mask."""
        # Masks are chosen for this many columns at a time, once the earlier ones are done.
        group = budget.pattern[1] if budget.pattern else _WIDTH
        width, budgets = max(_WIDTH // group, 1) * group, budget.split(group, axis=1)
        columns, pivots = weight.T.clone(memory_format=torch.contiguous_format), self.factor.diag()
        keep = torch.empty_like(columns, dtype=torch.bool)
        for start in range(0, len(columns), width):
            stop = min(start + width, len(columns))
            errors = torch.empty_like(columns[start:stop])
            for j in range(start, stop):
                if j % group == 0:
                    scores = (columns[j : j + group].T / pivots[j : j + group]).abs_()
                    keep[j : j + group] = budgets[j // group].best(scores).T
                final = columns[j] * keep[j]
                if budget.has_held:
                    final = torch.where(budget.frozen[:, j], weight[:, j], final)
                error = torch.sub(columns[j], final, out=errors[j - start]).div_(pivots[j])
                columns[j] = final
                columns[j + 1 : stop].addr_(self.factor[j, j + 1 : stop], error, alpha=-1)
            columns[stop:] -= times_transposed(self.factor[start:stop, stop:].T, errors.T)
        return columns.T, keep.T


def quickly_pruned(weight: Tensor, gram: Tensor, density: float, damping: float) -> Tensor:
    """Return a pruned and refitted copy of a matrix, or the matrix itself if it had no inputs."""
    if not gram.diagonal().any():
        return weight
    none = torch.zeros_like(weight, dtype=torch.bool)
    budget = Budget(none, none, round(density * weight.numel()), None)
    return SparseGpt(gram, damping)(weight, budget)[0]
