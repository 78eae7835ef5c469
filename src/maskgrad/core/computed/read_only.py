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


class ReadOnlyWeight(ComputedWeight):
    """Its views, `.data` and `.detach()` are read-only too; all other results are plain tensors."""

    is_moved = False
    """Whether it is a gated weight that `.to()` has copied to another device."""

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
        for written in _read_only_among(_torch.written_tensors(function, arguments, keywords)):
            # Setting `requires_grad` on a detached alias affects nothing else, so it is allowed.
            if function != Tensor.requires_grad_ or written.is_whole:
                raise refused_write(written.owner)
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with _torch.without_subclass_dispatch():
            if function == Tensor.grad.__get__:  # type: ignore[union-attr]
                stored = stored_parameter(*inputs[0].owner)
                return stored.grad if stored.shape == inputs[0].shape else None
            result = _guard_aliases(function(*arguments, **keywords), inputs)
            return _guard_move(result, inputs[0]) if function is Tensor.to else result

    def __setattr__(self, name: str, value: object) -> None:
        if name != _torch.PARAMETER_FLAG:
            super().__setattr__(name, value)
            return
        if self.is_moved:
            raise MaskError(
                f"{type(self.owner[0]).__name__}.{self.owner[1]}: is gated, so moving it as "
                "nn.Parameter(weight.to(device)), as a device_map does, would apply its gate "
                "twice. Use model.to(device), or add the gates afterwards."
            )
        # `nn.Parameter(weight)` has detached it, and nothing else reads this temporary's memory.
        self.__dict__.clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.detach().clone().__reduce_ex__(protocol)


def read_only(weight: Tensor, owner: Owner, *, is_whole: bool = True) -> ReadOnlyWeight:
    """An alias of `weight` that refuses writes. `owner` is the module that computed it."""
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
                alias = read_only(result, weight.owner, is_whole=False)
                alias.is_moved = weight.is_moved
                return alias
    return result


def _guard_move(result: object, weight: ReadOnlyWeight) -> object:
    module, name = weight.owner
    is_gated = weight.is_whole and name in _torch.own_parameters(module)
    if not (is_gated and type(result) is Tensor) or result.device.type in ("cpu", "meta"):
        return result
    moved = read_only(result, weight.owner, is_whole=False)
    moved.is_moved = result.device != weight.device
    return moved if moved.is_moved else result
