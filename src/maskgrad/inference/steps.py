"""A module's call as data: a list of steps that read and fill numbered slots."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType, NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor

CONSTANT_TYPES = (
    *(NoneType, bool, int, float, complex, str, EllipsisType),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout),
)
"""The arguments besides tensors that a step or a replayed call may have. None can be edited."""

Signature = tuple[Hashable, ...]
Leaf = TypeVar("Leaf")


class TensorSlot(int):
    """The number of a tensor. A function that works in place gives its tensor a new number."""

    __slots__ = ()


@dataclass(frozen=True, eq=False)
class TensorOp:
    """One call of a torch function, with slots in the place of tensors.

    Attributes:
        function: The function, or the name of a layer that has a fused kernel.
        rank: The number of dimensions of the result.
        writes: Whether it changes one of its arguments.
    """

    function: Callable[..., Any] | str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    output: TensorSlot
    rank: int
    writes: bool

    @cached_property
    def reads(self) -> list[TensorSlot]:
        """The slots among the arguments, with repeats."""
        found: list[TensorSlot] = []
        substitute((self.arguments, self.keywords), TensorSlot, found.append)
        return found


def substitute(tree: Any, kind: type[Leaf], replace: Callable[[Leaf], object]) -> Any:
    """Replace each `kind` in a torch function's arguments, in the bounds of slices too."""
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) in (tuple, list):
        return type(tree)([substitute(item, kind, replace) for item in tree])
    if type(tree) is dict:
        return {key: substitute(item, kind, replace) for key, item in tree.items()}
    if type(tree) is slice:
        return slice(*substitute((tree.start, tree.stop, tree.step), kind, replace))
    return tree


def signature_of(
    arguments: Sequence[object], keywords: Mapping[str, object]
) -> tuple[Signature | None, list[Tensor]]:
    """Describe all that a module can know of its arguments without reading a size or a value.

    Returns the description and the tensors. The first is None unless all arguments are constants or
    distinct, plain CPU tensors.
    """
    signature: list[Hashable] = [*keywords]
    tensors = []
    for argument in (*arguments, *keywords.values()):
        if type(argument) is Tensor and argument.is_cpu and not argument.is_nested:
            signature.append((argument.dim(), argument.dtype, argument.layout))
            tensors.append(argument)
        elif type(argument) in CONSTANT_TYPES:
            signature.append((type(argument), argument))
        else:
            return None, []
    if len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors):
        return None, []
    return tuple(signature), tensors
