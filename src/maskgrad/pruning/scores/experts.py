"""Finds the inputs of each expert in a fused weight, by watching its module's products."""

import inspect
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode

from maskgrad.core.computed import compute
from maskgrad.layer_types import Axes
from maskgrad.pruning.scores.intercepting import ModuleCall
from maskgrad.pruning.scores.padding import RowFilter
from maskgrad.pruning.scores.scoring import reading_as

_PRODUCTS = ("matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm")


def expert_inputs(
    name: str, axes: Axes, call: ModuleCall, rows: RowFilter
) -> Iterator[tuple[int, Tensor]]:
    """Run the module, and yield what each expert of its weight `name` was multiplied with."""
    module, _, arguments, keywords = call
    given = [*arguments, *keywords.values()]
    # If each argument has a row for each token, as the routing does, padding can be left out.
    are_rows = all(isinstance(x, Tensor) and x.ndim == 2 and len(x) == len(given[0]) for x in given)
    if are_rows and (mask := rows(call.input.shape[:1], call.input)) is not None:
        given = [x[mask.to(x.device)] for x in given]
    # Under transformers' decorator lies a loop over the experts; its fused kernels hide them.
    forward = inspect.unwrap(type(module).forward)
    weight = compute(module, name).contiguous()
    with reading_as([(module, name)], lambda _: weight), _Products(weight, axes) as products:
        named = dict(zip(keywords, given[len(arguments) :], strict=True))
        forward(module, *given[: len(arguments)], **named)
    yield from products.inputs


class _Products(TorchFunctionMode):
    """Collects the other operand of each matrix product with one expert, or with all of them."""

    def __init__(self, weight: Tensor, axes: Axes) -> None:
        super().__init__()
        self.weight, self.axes = weight, axes
        self.inputs: list[tuple[int, Tensor]] = []

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[Tensor] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        name = getattr(function, "__name__", "").strip("_")
        if name == "linear" and len(arguments) > 1:
            self._note(*arguments[:2])
        elif name in _PRODUCTS and len(arguments) > 1:
            left, right = arguments[::-1] if name == "rmatmul" else arguments[-2:]
            self._note(left, right)
            self._note(right.mT if right.ndim > 1 else right, left)
        return function(*arguments, **keywords or {})

    def _note(self, x: Tensor, operand: Tensor) -> None:
        weight, axis = self.weight, self.axes.experts or 0
        count, features = weight.shape[axis], weight.shape[self.axes.inputs]
        is_view = operand.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
        if not is_view or x.shape[-1] != features:
            return
        if operand.ndim == 2:
            offset = operand.storage_offset() - weight.storage_offset()
            rows = x.reshape(1, -1, features)
            self.inputs.append((offset // weight.stride(axis) % count, rows.clone()))
        elif operand.ndim == 3 and len(operand) == count and x.ndim > 1:
            rows = x.expand(*x.shape[:-3], count, -1, -1).movedim(-3, 0).flatten(1, -2)
            self.inputs.append((0, rows.clone()))
