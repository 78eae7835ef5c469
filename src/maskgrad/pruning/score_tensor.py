"""Scores that know which of their axes are outputs, inputs and experts."""

from collections.abc import Callable, Sequence
from typing import SupportsIndex

from torch import Tensor

from maskgrad import _torch
from maskgrad.layer_types import Axes

# After these, a tensor of the same shape may have its axes in another order.
_REORDERING = {"t", "transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims"}
_REORDERING |= {"adjoint", "einsum", "rot90", "as_strided", "matmul", "rmatmul", "mm", "bmm"}


class ScoreTensor(Tensor):
    """The scores of a weight that is not stored as (outputs, inputs, ...).

    Copies and element-wise results keep the axes, which an attribute of a plain tensor would not.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        given = [*arguments, *(keywords or {}).values()]
        sources = [argument for argument in given if isinstance(argument, cls)]
        name = getattr(function, "__name__", "").strip("_")
        with _torch.without_subclass_dispatch():
            result = function(*arguments, **(keywords or {}))
            if not (sources and isinstance(result, Tensor)):
                return result
            # Of the properties, `.data` alone is the same tensor; `.T` is not.
            is_reordered = name in _REORDERING or (
                name == "get" and function != Tensor.data.__get__  # type: ignore[attr-defined]
            )
            if is_reordered or result.shape != sources[0].shape or not result.is_floating_point():
                return result
            return with_axes(result, axes_of(sources[0])) if type(result) is Tensor else result

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        # As a plain tensor with attributes, which `torch.load` accepts by default.
        plain = self.as_subclass(Tensor)
        plain.__dict__.update(self.__dict__)
        return plain.__reduce_ex__(protocol)


def with_axes(scores: Tensor, axes: Axes) -> Tensor:
    """`scores`, carrying `axes` unless those are the usual ones."""
    if axes == Axes():
        return scores
    scores = scores.as_subclass(ScoreTensor)
    scores.__dict__.update(
        output_axis=axes.outputs, input_axis=axes.inputs, expert_axis=axes.experts
    )
    return scores


def axes_of(scores: Tensor) -> Axes:
    """The axes that `scores` carry, or the usual ones."""
    outputs = getattr(scores, "output_axis", 0)
    inputs = getattr(scores, "input_axis", 1 - outputs)
    return Axes(outputs, inputs, getattr(scores, "expert_axis", None))
