"""The ridge regression that changes a layer so that it gives the outputs that are wanted."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from maskgrad.pruning.oneshot.algebra import times_transposed
from maskgrad.pruning.oneshot.moments import Moments, damped_factor
from maskgrad.pruning.scores import MatrixLayout

# An output that the inputs hardly predict would be stretched into noise.
_MOST_STRETCH = 2.0


class Regression(Moments):
    """The moments of a layer's inputs, and their products with what its outputs are short of.

    Least squares gives outputs that vary less than the wanted ones. After a ReLU they are then also
    smaller on average, and that compounds with the depth. With `keeps_variance`, each output is
    stretched around its mean until it varies as much as it should (Jordan et al., 2023).
    """

    def __init__(
        self,
        layout: MatrixLayout,
        like: Tensor,
        is_centered: bool,
        columns: Tensor | None,
        keeps_variance: bool,
    ) -> None:
        super().__init__(layout, like, is_centered, columns)
        self._keeps_variance, self._has_errors = keeps_variance, False
        # The second axis has the errors, and for `keeps_variance` also the present outputs.
        shape = layout.count, 1 + keeps_variance, layout.outputs
        self._products = like.new_zeros(*shape, self._upper.shape[1])
        self._output_sums = like.new_zeros(*shape, 1)
        # Those of the present outputs and of the wanted ones.
        self._output_squares = like.new_zeros(layout.count, 2, layout.outputs, 1)

    def add_outputs(
        self, first: int, x: Tensor, weights: Tensor | None, found: Tensor, wanted: Tensor
    ) -> None:
        """Add what the layer made of inputs that `add` gets too, and what it should have made."""
        self._has_errors, which = True, slice(first, first + len(x))
        weights = x.new_ones(x.shape[1]) if weights is None else weights
        x = x if self.columns is None else x.index_select(2, self.columns)
        for kind, values in enumerate([wanted - found, found][: self._products.shape[1]]):
            weighted = values.mT * weights
            self._products[which, kind] += weighted @ x
            self._output_sums[which, kind] += weighted.sum(2, keepdim=True)
        for kind, values in enumerate((found, wanted)):
            self._output_squares[which, kind] += values.square().mT @ weights[:, None]

    def absorb(self, other: "Regression") -> None:
        """Add the sums of other rows of the same layer."""
        self._has_errors |= other._has_errors
        self._rows = [own + more for own, more in zip(self._rows, other._rows, strict=True)]
        for name, sums in vars(self).items():
            if isinstance(sums, Tensor) and sums.is_floating_point():
                sums += getattr(other, name)

    @property
    def has_few_rows(self) -> bool:
        """Whether the layer has more outputs than rows, as a classifier of many classes may."""
        return max(self._rows) < self._products.shape[2]

    def mean_error(self, index: int) -> Tensor:
        """Return what each output of a matrix is short of, on average."""
        return self._output_sums[index, 0, :, 0] / self._total(index)

    def fitted(self, index: int, matrix: Tensor, gram: Tensor, damping: float) -> Tensor:
        """Return the dense matrix that best removes the errors of `matrix`."""
        if not self._has_errors:
            return matrix
        solve = self._solver(index, gram, damping)
        change = solve(self._error_products(index))
        if not self._keeps_variance:
            return matrix + change
        total, (errors, found) = self._total(index), self._output_sums[index]
        sums = self._sums[index].sum(0)
        # Centered in any case: without a bias, the inputs have to hold the mean in place.
        error_products, products = self._products[index] - self._output_sums[index] * sums / total
        spread = times_transposed(change, self.uncentered_gram(index).addr_(sums, -sums / total))
        squares, wanted_squares = self._output_squares[index]
        reached = squares - found.square() / total
        reached += (spread.add_(products, alpha=2) * change).sum(1, keepdim=True)
        wanted = wanted_squares - (found + errors).square() / total
        stretch = (wanted / reached).sqrt_().nan_to_num_(1).clamp_(1, _MOST_STRETCH)
        # The part of the wanted outputs that `matrix` gives already is not damped.
        rest = solve(products + error_products - times_transposed(matrix, gram))
        return matrix + change + (stretch - 1) * (matrix * (gram.diagonal() > 0) + rest)

    def best_damping(self, held_out: "Regression") -> float:
        """Raise the damping for as long as the first matrix's change does better on `held_out`.

        The rows of one sample are alike, so their number alone does not tell when a fit overfits.
        """
        best = self.damping(0)
        if not (self._has_errors and held_out._has_errors):
            return best
        gram, other_gram, products = self.gram(0), held_out.gram(0), held_out._error_products(0)
        least = math.inf
        for damping in [best * 4**power for power in range(7)]:
            change = self._solver(0, gram, damping)(self._error_products(0))
            error = float((times_transposed(change, other_gram).sub_(2 * products) * change).sum())
            if not error < least:
                break
            best, least = damping, error
        return best

    def _error_products(self, index: int) -> Tensor:
        return self._products[index, 0] - self._output_sums[index, 0] * self.mean(index)

    def _solver(self, index: int, gram: Tensor, damping: float) -> Callable[[Tensor], Tensor]:
        """Return the function from some values' products with the inputs to their best fit."""
        varies = gram.diagonal() > 0
        if self.columns is not None:
            # Or an input that is quiet here would get huge weights, to stand in for lost units.
            gram = gram + torch.diag(self.unseen_squares(index).expand(len(gram)))
        factor, scales = damped_factor(gram, damping)
        return lambda sums: torch.cholesky_solve((sums * varies / scales).T, factor).T / scales
