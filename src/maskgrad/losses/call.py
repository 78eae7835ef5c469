"""The common form that every criterion is brought into before it is masked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from maskgrad.errors import MaskError

Criterion = Callable[..., Tensor]


@dataclass
class LossCall:
    """A criterion and its operands, as the user gave them."""

    name: str
    function: Criterion
    options: Mapping[str, Any]
    pred: Tensor
    targets: Sequence[object]
    class_dim: int | None
    reduction: str

    def unreduced(self, *operands: Tensor) -> Tensor:
        """Call one of torch's losses with `reduction="none"`."""
        return self.function(*operands, **{**self.options, "reduction": "none"})

    def class_axis(self, default: int = -1) -> int:
        """Return the axis of `pred` that one loss spans, as a non-negative number."""
        axis = default if self.class_dim is None else self.class_dim
        rank = self.pred.ndim
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise MaskError(
                f"{self.name}: class_dim={axis!r} is no axis of a prediction of shape "
                f"{tuple(self.pred.shape)}. Pass the axis that holds the classes or features."
            )
        return axis % rank

    def expect_targets(self, count: int) -> list[Tensor]:
        """Return the targets, or raise unless they are `count` tensors."""
        tensors = [target for target in self.targets if isinstance(target, Tensor)]
        if not len(tensors) == len(self.targets) == count:
            raise MaskError(
                f"{self.name} takes {count} tensor(s) after the prediction, but got "
                f"{[type(target).__name__ for target in self.targets]}. Give its other options "
                "through its module or functools.partial."
            )
        return tensors

    def mismatch(self, target: Tensor, expected: str) -> MaskError:
        """Build the error for a target that does not line up with the prediction."""
        return MaskError(
            f"{self.name} got a prediction of shape {tuple(self.pred.shape)} and a "
            f"{target.dtype} target of shape {tuple(target.shape)}. Expected {expected}."
        )


@dataclass
class AlignedLoss:
    """A criterion with operands whose leading axes are the axes of its losses.

    Attributes:
        inputs: The operands that differ from loss to loss, the prediction first.
        losses: Takes `inputs`, with dropped elements replaced, and returns the unreduced losses.
        shape: That of the losses, or None for a user's function, of which nothing is known.
        valid: False where the criterion itself leaves a loss out (`ignore_index`).
        shares: Takes the same operands and returns what each loss adds to the divisor of a mean.
        pooled: Axes along which all the losses together add 1 to that divisor.
        accepts_any_scores: The criterion accepts any prediction, NaN included, keeps its rows
            apart and allocates a new gradient for it. The prediction then needs no masked copy.
    """

    inputs: list[Tensor]
    losses: Callable[..., Tensor]
    shape: Sequence[int] | None = None
    valid: Tensor | None = None
    shares: Callable[..., Tensor] | None = None
    pooled: tuple[int, ...] = ()
    accepts_any_scores: bool = False
