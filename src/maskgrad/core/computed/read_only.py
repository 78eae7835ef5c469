"""A computed weight as it reads outside a forward pass: a tensor that refuses writes.

A write to it would land in a temporary and vanish.
"""

from collections.abc import Callable, Sequence
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed.transforms import stored_parameter
from maskgrad.core.selection import ComputedWeight, Owner
from maskgrad.errors import MaskError

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_WRITING = {"__setitem__", "__set__", "register_hook", *(f"__i{name}__" for name in _OPERATORS)}


class ReadOnlyWeight(ComputedWeight):
    """Its views, `.data` and `.detach()` are read-only too; all other results are plain tensors."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        keywords = keywords or {}
        inputs = _read_only_among([*arguments, *keywords.values()])
        for written in _read_only_among(_written_by(function, arguments, keywords)):
            # As with a parameter, the flag of a detached alias concerns nothing else.
            if function != Tensor.requires_grad_ or written.is_whole:
                raise refused_write(written.owner)
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with _torch.without_subclass_dispatch():
            if function == Tensor.grad.__get__:  # type: ignore[union-attr]
                stored = stored_parameter(*inputs[0].owner)
                return stored.grad if stored.shape == inputs[0].shape else None
            return _guard_aliases(function(*arguments, **keywords), inputs)

    def __setattr__(self, name: str, value: object) -> None:
        if name != _torch.PARAMETER_FLAG:
            super().__setattr__(name, value)
            return
        # `nn.Parameter(weight)` has detached it, and nothing else reads this temporary's memory.
        self.__dict__.clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.detach().clone().__reduce_ex__(protocol)


def read_only(weight: Tensor, owner: Owner, *, is_whole: bool = True) -> Tensor:
    """`weight`, which `owner` has computed, as a tensor that refuses writes."""
    guarded = weight.as_subclass(ReadOnlyWeight)
    guarded.owner, guarded.is_whole = owner, is_whole
    if is_whole:
        # For `get_parameter` and `assert_close`. Registering it in a module is refused.
        _torch.pass_as_parameter(guarded)
    return guarded


def refused_write(owner: Owner) -> MaskError:
    """The error for a write to a computed weight."""
    module, name = owner
    return MaskError(
        f"{type(module).__name__}.{name}: is computed from a gate, a mask or packed values, so a "
        "write to it would be lost. Write after mg.bake, mg.remove_gates or mg.unpack, or outside "
        "the mg.masked block; or write to the stored parameter in named_parameters()."
    )


def _written_by(
    function: Callable[..., object], arguments: Sequence[object], keywords: dict[str, object]
) -> list[object]:
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
    written = [keywords.get("out")]
    if in_place or keywords.get("inplace"):
        written += [*arguments[:1], keywords.get("tensor"), keywords.get("input")]
    return written


def _read_only_among(values: object) -> list[ReadOnlyWeight]:
    if isinstance(values, list | tuple):
        return [found for value in values for found in _read_only_among(value)]
    return [values] if isinstance(values, ReadOnlyWeight) else []


def _guard_aliases(result: object, inputs: list[ReadOnlyWeight]) -> object:
    if (
        type(result) in (list, tuple)
        and isinstance(result, list | tuple)
        and result
        and isinstance(result[0], Tensor)
    ):
        return type(result)(_guard_aliases(part, inputs) for part in result)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    elif type(result) is Tensor and result.layout == torch.strided:
        for weight in inputs:
            if _torch.share_memory(result, weight):
                return read_only(result, weight.owner, is_whole=False)
    return result
