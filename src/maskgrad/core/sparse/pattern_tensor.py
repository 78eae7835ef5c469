"""The tensor as which a pattern appears among a module's buffers and in its `state_dict`.

Tools copy models and load checkpoints with `copy_`. That overwrites a sparse weight's values, so
the weight has to take the pattern that belongs to them too.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsIndex

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.errors import MaskError

AVERAGING_REMEDY = (
    "To keep an average across a rewiring, use torch's AveragedModel; start any other average "
    "after the last rewiring."
)
# These end in an underscore, but change no element.
_HARMLESS = {"__set__", "detach_", "requires_grad_", "share_memory_"}


@dataclass
class _Origin:
    """What a pattern tensor shares with its aliases, such as `.data` and `.detach()`."""

    name: str
    on_copy: "weakref.WeakMethod[Callable[[Tensor], None]]"
    is_buffer: bool
    """A buffer shares the pattern's memory, so it is never written. An entry is a copy."""
    expects_average: bool = False
    """Whether floats were computed from it, as by `0.999 * own + 0.001 * other`."""


class PatternTensor(Tensor):
    """An integer tensor that passes what is copied into it on to its sparse weight.

    It computes as a plain tensor does, and its results, clones and pickles are plain tensors.
    """

    origin: _Origin

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if name == "_foreach_copy_":
            pairs = zip(*arguments[:2], strict=True)
            return [target.copy_(source) for target, source in pairs]
        first, second = (*arguments, None, None)[:2]
        with _torch.without_subclass_dispatch():
            if isinstance(first, cls) and isinstance(second, Tensor):
                if name == "copy_" and first._intercept_copy(second):
                    return first
                if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                    first._intercept_copy(second)
            if name not in _HARMLESS:
                _refuse_writes(_torch.written_tensors(function, arguments, keywords))
            result = function(*arguments, **keywords)
            if type(result) is Tensor:
                makes_alias = name == "detach" or function == Tensor.data.__get__  # type: ignore[attr-defined]
                for each in (first, second):
                    if isinstance(each, cls):
                        result = each._follow_result(result, makes_alias)
            return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def _follow_result(self, result: Tensor, makes_alias: bool) -> Tensor:
        if result.is_floating_point():
            self.origin.expects_average = True
        if makes_alias and _torch.share_memory(result, self):
            result = result.as_subclass(PatternTensor)
            result.origin = self.origin
        return result

    def _intercept_copy(self, source: Tensor) -> bool:
        """Tell the weight of `self.copy_(source)`. Returns whether to skip the copy itself."""
        origin, on_copy = self.origin, self.origin.on_copy()
        if source.is_meta or self.is_meta:
            return origin.is_buffer
        if source.shape != self.shape and not origin.is_buffer:
            return False
        is_average = source.is_floating_point() or (
            origin.expects_average and not isinstance(source, PatternTensor)
        )
        origin.expects_average = False
        if is_average:
            # An average of equal patterns is that pattern, but rounding may have moved positions.
            self._check_equal_before_rounding(source)
            return True
        if on_copy and not self.equal(source.to(self.device)):
            on_copy(source)
        return origin.is_buffer

    def _check_equal_before_rounding(self, average: Tensor) -> None:
        is_float = average.is_floating_point()
        rounding = 8 * torch.finfo(average.dtype if is_float else torch.float32).eps
        own, other = self.cpu().double(), average.cpu().double()
        if own.shape != other.shape or not other.allclose(own, rounding, 0 if is_float else 1):
            raise MaskError(
                f"{self.origin.name}: got an average over layers with different connections, "
                f"whose averaged values belong to neither. {AVERAGING_REMEDY}"
            )


def as_pattern_tensor(
    data: Tensor, name: str, on_copy: Callable[[Tensor], None], *, is_buffer: bool = False
) -> Tensor:
    """An alias of `data` that calls the method `on_copy` with other content that is copied in."""
    is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
    if not is_buffer and (is_traced or type(data) is not Tensor):
        return data
    tensor = data.as_subclass(PatternTensor)
    tensor.origin = _Origin(name, weakref.WeakMethod(on_copy), is_buffer)
    return tensor


def weight_behind(tensor: Tensor) -> object:
    """The sparse weight whose pattern tensor this is, or None."""
    on_copy = tensor.origin.on_copy() if isinstance(tensor, PatternTensor) else None
    return getattr(on_copy, "__self__", None)


def _refuse_writes(written: list[Tensor]) -> None:
    for tensor in written:
        if isinstance(tensor, PatternTensor) and tensor.origin.is_buffer:
            raise MaskError(
                f"{tensor.origin.name}: encodes which elements a sparse weight has, and cannot be "
                "edited in place. Leave out integer buffers, or copy a whole pattern with copy_."
            )
