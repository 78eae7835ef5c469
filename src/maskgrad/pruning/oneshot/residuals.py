"""Finds what a layer's output is added to, so that the layer can be fitted to the whole sum."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor
from torch.overrides import TorchFunctionMode

OnSum: TypeAlias = Callable[[Tensor], None]

_SUMS = ("add", "iadd", "radd")
# Parts of the names of ReLU and of the functions that are shaped like it.
_RECTIFIERS = ("elu", "silu", "mish", "hardtanh", "hardswish", "softplus")


class ResidualSums(TorchFunctionMode):
    """Within the block, follows outputs through dropout and batch norms to their first sum.

    Attributes:
        rectified: The `on_sum` of each output whose sum went straight into a ReLU or the like.
    """

    def __init__(self) -> None:
        super().__init__()
        self._followed: dict[int, tuple[Tensor, Tensor | None, OnSum]] = {}
        self._sums: dict[int, tuple[Tensor, list[OnSum]]] = {}
        self.rectified: list[OnSum] = []

    def follow(self, output: Tensor, on_sum: OnSum) -> None:
        """Call `on_sum` with the other term, converted to the scale of `output`."""
        self._followed[id(output)] = output, None, on_sum

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        arguments: Sequence[Tensor] = (),
        keywords: dict[str, Tensor] | None = None,
    ) -> object:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        if arguments and id(arguments[0]) in self._sums and any(x in name for x in _RECTIFIERS):
            self.rectified += self._sums.pop(id(arguments[0]))[1]
        summed = []
        if name.strip("_") in _SUMS and len(arguments) == 2 and not keywords:
            for term, other in (arguments, arguments[::-1]):
                is_alike = id(term) in self._followed and isinstance(other, Tensor)
                if is_alike and other.shape == term.shape and other is not term:
                    _, factors, on_sum = self._followed.pop(id(term))
                    on_sum(other if factors is None else other * factors)
                    summed.append(on_sum)
        result = function(*arguments, **keywords)
        if summed:
            self._sums[id(result)] = result, summed
        if arguments and (entry := self._followed.get(id(arguments[0]))):
            if name == "batch_norm" and entry[1] is None and not keywords.get("training"):
                self._followed[id(result)] = result, _inverse_gain(arguments, keywords), entry[2]
            elif "dropout" not in name and (keywords.get("inplace") is True or _is_in_place(name)):
                # An activation in place, for one, has put other values into the same tensor.
                del self._followed[id(arguments[0])]
        return result


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and (not name.startswith("__") or name.startswith("__i"))


def _inverse_gain(arguments: Sequence[Tensor], keywords: dict[str, Tensor]) -> Tensor:
    given = dict(zip(("input", "running_mean", "running_var", "weight"), arguments, strict=False))
    given |= keywords
    gain = (given["running_var"] + given.get("eps", 1e-5)).rsqrt()
    gain = gain if given.get("weight") is None else gain * given["weight"]
    # Damped, since a channel that the norm nearly shuts cannot make up for anything.
    inverse = gain / (gain.square() + 0.1 * gain.square().mean()).clamp(min=1e-30)
    return inverse.view(-1, *[1] * (given["input"].ndim - 2))
