"""A pattern as tools see it: as a module's buffer, and as entries of a `state_dict`.

Both notice when something is copied into them. Their own copies and pickles are plain tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.errors import MaskError, warn

_BLENDS = {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "lerp"}
_BLENDS |= {"truediv", "itruediv", "addcdiv"}
_SAME_CONTENT = {"detach", "clone", "to", "cpu", "cuda"}

MIXED_CONNECTIONS = (
    "an average of their values belongs to neither. Start the average after the last rewiring, or "
    "use torch's AveragedModel, which follows it."
)


class _Watched(Tensor):
    on_copy: "weakref.WeakMethod[Callable[[Tensor], None]] | None" = None

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.as_subclass(Tensor).clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class PatternBuffer(_Watched):
    """An average of equal patterns is that pattern, and copying one in rewires the layer.

    As a plain integer tensor it would be damaged by `AveragedModel(use_buffers=True)` and its
    like, which round `0.999 * p + 0.001 * p` down to `p - 1`.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        name = getattr(function, "__name__", "")
        operation = name.strip("_").removeprefix("foreach_")
        # A `foreach` operation takes lists, in which patterns may stand beside other buffers.
        if operation != name.strip("_") and operation in {*_BLENDS, "copy"}:
            return _one_by_one(name.removeprefix("_foreach_"), arguments, keywords or {})
        patterns = [argument for argument in arguments if isinstance(argument, cls)]
        with _torch.without_subclass_dispatch():
            if patterns and operation in _BLENDS:
                return _blend(patterns)
            if name == "copy_" and patterns and patterns[0] is arguments[0]:
                take, source = patterns[0].on_copy and patterns[0].on_copy(), arguments[1]
                if take and isinstance(source, Tensor) and not source.is_meta:
                    if not _same(patterns[0], source):
                        take(source)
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


class StateEntry(_Watched):
    """An integer entry of a `state_dict`. It is a copy, so no edit can damage the layer.

    Loading in place, as `torch.distributed.checkpoint` does, writes the layer's values and would
    leave it with the wrong pattern, so the layer hears of that. It does not hear of an average,
    which rounds the positions.
    """

    key = ""
    original: "StateEntry | None" = None
    """For an alias, the entry itself."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        name, first = getattr(function, "__name__", ""), next(iter(arguments), None)
        with _torch.without_subclass_dispatch():
            if not isinstance(first, cls):
                return function(*arguments, **(keywords or {}))
            entry = first if first.original is None else first.original
            if name == "copy_" and len(arguments) > 1 and isinstance(arguments[1], Tensor):
                entry._before_copy(arguments[1])
            result = function(*arguments, **(keywords or {}))
            if name == "detach" or function == Tensor.data.__get__:  # type: ignore[attr-defined]
                result = result.as_subclass(cls)  # type: ignore[attr-defined]
                result.original = entry
            elif isinstance(result, Tensor) and result.is_floating_point():
                entry.on_copy = None  # What is copied in next is an average.
            return result

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def _before_copy(self, source: Tensor) -> None:
        if source.is_meta or source.shape != self.shape or _same(self, source):
            return
        take = self.on_copy and self.on_copy()
        if take and not source.is_floating_point():
            try:
                take(source)
            except MaskError as error:
                # The values are overwritten either way, and loaders hide errors inside their own.
                warn(f"{self.key}: was loaded in place, but the layer could not follow. {error}")
        elif source.is_floating_point():
            rounding = 8 * torch.finfo(source.dtype).eps
            if not torch.allclose(source.cpu().double(), self.double(), rtol=rounding):
                warn(f"{self.key}: the layers have different connections, so {MIXED_CONNECTIONS}")


def as_pattern_buffer(data: Tensor, on_copy: Callable[[Tensor], None]) -> Tensor:
    """An alias of `data`. Another pattern that is copied into it goes to the method `on_copy`."""
    buffer = data.as_subclass(PatternBuffer)
    buffer.on_copy = weakref.WeakMethod(on_copy)
    return buffer


def as_state_entry(copy: Tensor, key: str, on_copy: Callable[[Tensor], None]) -> Tensor:
    """An alias of `copy`. Other content that is loaded into it goes to the method `on_copy`."""
    if type(copy) is not Tensor or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return copy
    entry = copy.as_subclass(StateEntry)
    entry.key, entry.on_copy = key, weakref.WeakMethod(on_copy)
    return entry


def watcher_of(tensor: Tensor | None) -> object:
    """The object whose method hears of copies into this tensor, if any."""
    method = tensor.on_copy() if isinstance(tensor, _Watched) and tensor.on_copy else None
    return getattr(method, "__self__", None)


def _one_by_one(name: str, arguments: Sequence[object], keywords: dict[str, object]) -> object:
    assert isinstance(arguments[0], Sequence)
    count = len(arguments[0])
    columns = [each if isinstance(each, Sequence) else [each] * count for each in arguments]
    return [getattr(first, name)(*rest, **keywords) for first, *rest in zip(*columns, strict=True)]


def _blend(patterns: list[PatternBuffer]) -> PatternBuffer:
    if not all(_same(patterns[0], other) for other in patterns[1:]):
        raise MaskError(
            "Sparse layers with different connections cannot be averaged, since "
            + MIXED_CONNECTIONS
        )
    return patterns[0]


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or (not first.is_meta and torch.equal(first, second.to(first.device)))
