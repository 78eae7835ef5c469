"""Weighted sums over a sample of a layer's inputs."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from maskgrad.core.selection import Shape
from maskgrad.pruning.oneshot.algebra import flushed, mirrored, upper_gram
from maskgrad.pruning.scores import MatrixLayout, Padding, RowFilter

# More rows than this add little to a fit, and an image has thousands for each early convolution.
_ROWS_PER_FEATURE, _LEAST_ROWS = 12, 32_768
# Two halves' variances differ this much by chance alone, which says nothing about rare inputs.
_CHANCE_RATIO = 1.05


def sampled_rows(padding: Padding, layout: MatrixLayout, number: int, count: int) -> RowFilter:
    """Return a filter that keeps enough of the real rows of batch `number` out of `count`.

    It chooses the same rows whenever it is given the same shape, in any model.
    """
    limit = max(_ROWS_PER_FEATURE * layout.features, _LEAST_ROWS) / count

    def rows(shape: Shape, x: Tensor) -> Tensor | None:
        real = padding.real_rows(shape, x)
        share = limit / max(math.prod(shape) if real is None else int(real.sum()), 1)
        if share >= 1 or layout.axes.experts is not None:
            return real
        generator = torch.Generator().manual_seed(number)
        drawn = torch.rand(shape, generator=generator, device="cpu") < share
        return drawn if real is None else drawn & real.cpu()

    return rows


def joined(inputs: Iterable[tuple[int, Tensor]]) -> dict[int, Tensor]:
    """Join what `Use.inputs` yields into one tensor for each first matrix."""
    parts: dict[int, list[Tensor]] = {}
    for first, rows in inputs:
        parts.setdefault(first, []).append(rows)
    return {
        first: rows[0] if len(rows) == 1 else torch.cat(rows, 1) for first, rows in parts.items()
    }


class Moments:
    """The first and second moments of the inputs of each matrix of a weight.

    Args:
        layout: That of the weight.
        like: A tensor with the dtype and device for the sums.
        is_centered: Whether to subtract the means, because a bias can take them up.
        columns: The inputs to look at, as indices; by default, all.
    """

    def __init__(
        self, layout: MatrixLayout, like: Tensor, is_centered: bool, columns: Tensor | None = None
    ) -> None:
        self.is_centered, self.columns = is_centered, columns
        size = layout.features if columns is None else len(columns)
        self._upper = like.new_zeros(layout.count, size, size)
        # These three are kept apart for the even and the odd batches.
        self._sums = like.new_zeros(layout.count, 2, size)
        self._squares = like.new_zeros(layout.count, 2, size)
        self._totals = like.new_zeros(layout.count, 2, 1)
        self._rows = [0] * layout.count

    def add(self, number: int, first: int, x: Tensor, weights: Tensor | None = None) -> None:
        """Add batch `number`'s (matrices, rows, features) inputs of the matrices from `first` on.

        `weights` has one number for each row.
        """
        if not x.shape[1]:
            return
        which = slice(first, first + len(x))
        roots = x.new_ones(x.shape[1], 1) if weights is None else weights.sqrt()[:, None]
        x = (x if self.columns is None else x.index_select(2, self.columns)) * roots
        self._upper[which] += (gram := upper_gram(x))
        self._sums[which, number % 2] += roots[:, 0] @ x
        self._squares[which, number % 2] += gram.diagonal(dim1=1, dim2=2)
        self._totals[which, number % 2] += roots.square().sum()
        self._rows[which] = [count + x.shape[1] for count in self._rows[which]]

    def mean(self, index: int) -> Tensor:
        """Return the mean input of a matrix, or zeros if the inputs are not centered."""
        mean = self._sums[index].sum(0) / self._total(index)
        return mean if self.is_centered else torch.zeros_like(mean)

    def _total(self, index: int) -> Tensor:
        return self._totals[index].sum().clamp(min=1e-30)

    def gram(self, index: int) -> Tensor:
        """Return the Gram matrix of a matrix's inputs, with zeros for those that never vary."""
        gram = self.uncentered_gram(index)
        squares = gram.diagonal().clone()
        gram.addr_(self.mean(index), self._sums[index].sum(0), alpha=-1)
        varies = gram.diagonal() > 1e-5 * squares
        return gram if varies.all() else gram.mul_(varies).mul_(varies[:, None])

    def uncentered_gram(self, index: int) -> Tensor:
        """Return the Gram matrix of a matrix's inputs as they are."""
        return mirrored(self._upper[index])

    def unseen_squares(self, index: int) -> Tensor:
        """Estimate how much larger the Gram matrix's small diagonal elements are on other samples.

        A neuron for one class is silent unless a sample has that class, and so looks useless. This
        takes the inputs that are quietest on one half of the batches, and measures how much louder
        they are on the other half.
        """
        totals = self._totals[index].clamp(min=1e-30)
        variances = self._squares[index] / totals
        if self.is_centered:
            variances -= (self._sums[index] / totals).square()
        is_quiet = variances < variances.median(1, keepdim=True).values
        is_quiet |= variances <= 0
        here, there = ((each * is_quiet).sum() for each in (variances, variances.flip(0)))
        is_clear = (there > _CHANCE_RATIO * here.abs()) & (self._totals[index] > 0).all()
        return (there - here) / is_quiet.sum().clamp(min=1) * self._total(index) * is_clear

    def damping(self, index: int) -> float:
        """Return a ridge penalty, relative to the diagonal, that suits the number of rows."""
        return 0.002 + 0.1 * self._upper.shape[1] / max(self._rows[index], 1)


def damped_factor(gram: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Scale `gram` to a unit diagonal and damp it. Returns its Cholesky factor and the scales."""
    squares = gram.diagonal()
    # Without a floor, an input that barely varies could get a huge weight.
    scales = squares.clamp(min=1e-4 * squares.mean()).clamp_(min=1e-30).sqrt_()
    scaled = flushed((gram / scales).div_(scales[:, None]))
    scaled.diagonal().add_(damping)
    while (result := torch.linalg.cholesky_ex(scaled)).info and damping < 1e3:
        scaled.diagonal().add_(damping := 10 * damping)
    return result.L, scales
