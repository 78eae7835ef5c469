"""ADMM: choosing the mask and refitting the weights in turns (Boza, 2024; Meng et al., 2024)."""

from collections.abc import Callable

import torch
from torch import Tensor

from maskgrad.pruning.oneshot.algebra import flushed, times_transposed
from maskgrad.pruning.oneshot.budget import Budget

# The penalty on leaving the sparse weights starts low, so that the mask can move. Once past the
# mean eigenvalue, 1, further rounds gain only about a hundredth of the error. It grows in levels of
# a few rounds, since their Cholesky factors take a fraction of the time of one eigendecomposition.
_LEVELS, _ROUNDS, _GROWTH = 5, 4, 1.8
_STEPS_WITHOUT_SEARCH = 100


class Admm:
    """Prunes matrices whose inputs have the Gram matrix `gram`, which has a positive diagonal."""

    _first_penalty, _steps_after_search = 0.1, 10

    def __init__(self, gram: Tensor, damping: float) -> None:
        squares = gram.diagonal()
        # Without a floor, an input that was barely excited could get a huge weight.
        self.scale = squares.clamp(min=1e-4 * squares.median()).sqrt()
        self.gram = flushed((gram / self.scale).div_(self.scale[:, None]))
        self.gram.diagonal().add_(damping)

    def __call__(self, weight: Tensor, budget: Budget) -> tuple[Tensor, Tensor]:
        """Return the new weights and their mask."""
        target = weight * self.scale
        if budget.is_decided:
            keep, steps = ~budget.pruned, _STEPS_WITHOUT_SEARCH
            sparse = target * keep
            if (
                not budget.frozen.any()
                and (solved := self._without_inputs(target, keep)) is not None
            ):
                return solved.div_(self.scale), keep
        else:
            (sparse, keep), steps = self._search(target, budget), self._steps_after_search
        return self._refit(sparse, target, keep & ~budget.frozen, steps).div_(self.scale), keep

    def _without_inputs(self, target: Tensor, keep: Tensor) -> Tensor | None:
        """Solve directly if all rows that lose anything lose the same inputs. Otherwise None."""
        inputs, is_whole = keep.all(0), keep.all(1, keepdim=True)
        if not keep.equal(inputs | is_whole):
            return None
        rows = self.gram[inputs]
        factor, failed = torch.linalg.cholesky_ex(rows[:, inputs])
        if failed:
            return None
        solved = torch.zeros_like(target)
        solved[:, inputs] = torch.cholesky_solve(times_transposed(rows, target), factor).T
        return torch.where(is_whole, target, solved)

    def _times_hessian(self, change: Tensor) -> Tensor:
        return times_transposed(change, self.gram)

    def _solver(self, penalty: float) -> Callable[[Tensor], Tensor]:
        """Return the function that divides by `hessian / penalty + 1`."""
        matrix = self.gram / penalty
        matrix.diagonal().add_(1)
        factor = flushed(torch.linalg.cholesky(matrix))
        return lambda gap: torch.cholesky_solve(gap.T, factor).T

    def _dots(self, left: Tensor, right: Tensor) -> Tensor:
        """Return a dot product for each problem to solve, which here is each row."""
        return (left * right).sum(1, keepdim=True)

    def _search(self, target: Tensor, budget: Budget) -> tuple[Tensor, Tensor]:
        sparse, dual, scratch = target.clone(), torch.zeros_like(target), torch.empty_like(target)
        for level in range(_LEVELS):
            solve = self._solver(self._first_penalty * _GROWTH**level)
            for count in range(_ROUNDS):
                # The best dense weights near the sparse ones, then the sparse ones nearest to them.
                gap = torch.sub(sparse, dual, out=scratch).sub_(target)
                dense = solve(gap) if level or count else gap
                dual.add_(dense).add_(target)
                keep = budget.best(torch.abs(dual, out=scratch))
                sparse.copy_(keep.view(torch.uint8)).mul_(dual)
                if budget.has_held:
                    sparse = torch.where(budget.frozen, target, sparse)
                dual.sub_(sparse)
            dual.div_(_GROWTH)
        return sparse, keep

    def _refit(self, sparse: Tensor, target: Tensor, is_free: Tensor, steps: int) -> Tensor:
        """Conjugate gradients over the free elements, for all rows at once."""
        free, precision = is_free.to(target.dtype), torch.finfo(target.dtype)
        residual = self._times_hessian(target - sparse).mul_(free)
        direction, size = residual.clone(), self._dots(residual, residual)
        solved = (self._dots(target, target) * (8 * precision.eps) ** 2).clamp_(min=precision.tiny)
        for _ in range(steps):
            if not (is_unsolved := size > solved).any():
                break
            product = self._times_hessian(direction).mul_(free)
            curvature = self._dots(direction, product)
            step = torch.where(is_unsolved & (curvature > 0), size / curvature, 0)
            sparse.addcmul_(direction, step)
            residual.addcmul_(product, step, value=-1)
            earlier, size = size, self._dots(residual, residual)
            direction.mul_(torch.where(is_unsolved, size / earlier, 0)).add_(residual)
        return sparse


class CoupledAdmm(Admm):
    """Lowers `trace(correlations @ D @ gram @ D.T)`, where `D` is the change of the matrix.

    So an error may go where later layers do not look, and one row makes up for what another loses.
    `correlations` is a positive definite matrix over the outputs, with a unit diagonal.
    """

    # Products of two sets of eigenvalues reach lower, so the penalty has to start lower too.
    _first_penalty, _steps_after_search = 0.04, 5

    def __init__(self, gram: Tensor, damping: float, correlations: Tensor) -> None:
        super().__init__(gram, damping)
        self._correlations = correlations.to(gram)
        inputs, self._right = torch.linalg.eigh(self.gram)
        outputs, self._left = torch.linalg.eigh(self._correlations)
        self._eigenvalues = torch.outer(outputs, inputs).clamp_(min=0)

    def _times_hessian(self, change: Tensor) -> Tensor:
        return _between(self._correlations, change, self.gram)

    def _solver(self, penalty: float) -> Callable[[Tensor], Tensor]:
        shares = penalty / (self._eigenvalues + penalty)
        left, right = self._left, self._right
        return lambda gap: _between(left, _between(left.T, gap, right.T).mul_(shares), right)

    def _dots(self, left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum()


def _between(left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
    """`left @ middle @ right.T`."""
    return times_transposed(left, times_transposed(right, middle))
