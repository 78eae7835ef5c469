"""A pattern as a module's buffer, safe from code that averages all buffers."""

import weakref
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.errors import MaskError

_BLENDS = {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "lerp"}
_BLENDS |= {"truediv", "itruediv"}
_SAME_CONTENT = {"detach", "clone", "to", "cpu", "cuda"}


class PatternBuffer(Tensor):
    """An average of equal patterns is that pattern, and copying one in rewires the layer.

    As a plain integer tensor it would be damaged by `AveragedModel(use_buffers=True)` and its
    like, which round `0.999 * p + 0.001 * p` down to `p - 1`. Its copies and pickles are plain.
    """

    on_copy: "weakref.WeakMethod[Callable[[Tensor], None]] | None" = None

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        name = getattr(function, "__name__", "")
        patterns = [argument for argument in arguments if isinstance(argument, cls)]
        with _torch.without_subclass_dispatch():
            if patterns and name.strip("_") in _BLENDS:
                return _blend(patterns)
            if name == "copy_" and patterns and patterns[0] is arguments[0]:
                take, source = patterns[0].on_copy and patterns[0].on_copy(), arguments[1]
                if take and isinstance(source, Tensor) and not source.is_meta:
                    if not _same(patterns[0], source):
                        take(source.as_subclass(Tensor))
                    return patterns[0]
            result = function(*arguments, **(keywords or {}))
            is_same = name in _SAME_CONTENT or function == Tensor.data.__get__  # type: ignore[attr-defined]
            if (
                is_same
                and patterns
                and type(result) is Tensor
                and result.dtype == patterns[0].dtype
            ):
                shares = _torch.share_memory(result, patterns[0])
                result = result.as_subclass(PatternBuffer)
                result.on_copy = patterns[0].on_copy if shares else None
            return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.as_subclass(Tensor).clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def as_pattern_buffer(data: Tensor, on_copy: Callable[[Tensor], None]) -> Tensor:
    """An alias of `data`. Another pattern that is copied into it goes to the method `on_copy`."""
    buffer = data.as_subclass(PatternBuffer)
    buffer.on_copy = weakref.WeakMethod(on_copy)
    return buffer


def _blend(patterns: list[PatternBuffer]) -> PatternBuffer:
    if not all(_same(patterns[0], other) for other in patterns[1:]):
        raise MaskError(
            "Sparse layers with different connections cannot be averaged, since their values "
            "belong to different weights. Start the average after the last rewiring."
        )
    return patterns[0]


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or (not first.is_meta and torch.equal(first, second.to(first.device)))
