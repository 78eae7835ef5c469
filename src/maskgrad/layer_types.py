"""The table of layer types: which parameters are weights, their axes, and what they compute."""

import fnmatch
import inspect
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from torch import nn

from maskgrad.errors import MaskError

# What a layer does with a weight, by which `pack`, `Units` and calibration know how to treat it.
Product: TypeAlias = Literal[
    "linear", "convolution", "transposed convolution", "recurrent", "attention", "lookup"
]


class Axes(NamedTuple):
    """Which axis of a weight is which."""

    outputs: int = 0
    inputs: int = 1
    experts: int | None = None


@dataclass(frozen=True)
class WeightType:
    """One entry of the table.

    Attributes:
        layer: The class that it was registered for, which may be a base of the module's.
    """

    layer: type[nn.Module]
    axes: Axes
    product: Product | None


# By a class, or by the path of one in a package that we do not import; then by a name or pattern.
_TABLE: dict[type | str, dict[str, tuple[Axes, Product | None]]] = {}


def register_layer(
    layer: type[nn.Module],
    weight: str = "weight",
    *,
    outputs: int = 0,
    inputs: int = 1,
    experts: int | None = None,
    product: Literal["linear"] | None = None,
) -> None:
    """Declare a weight of your own layer type, and of its subclasses.

    It joins the default `params=`, and `mg.select` finds its rows and its N:M groups. Call this
    once for each weight that has other axes.

    Args:
        layer: A subclass of `nn.Module`.
        weight: The name of one of the layer's own parameters, or a pattern for several.
        outputs: The weight's axis of output units.
        inputs: Its axis of inputs.
        experts: Its axis of experts, if it stacks several matrices.
        product: `"linear"` says that `forward(x)` is the product of `x` with this matrix, plus
            `self.bias` if there is one. `mg.pack` then uses the sparse kernels.

    >>> import torch, maskgrad as mg
    >>> class Dense(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.kernel = torch.nn.Parameter(torch.randn(8, 3))
    ...     def forward(self, x):
    ...         return x @ self.kernel
    >>> mg.register_layer(Dense, "kernel", inputs=0, outputs=1, product="linear")
    >>> mg.select(mg.scores.magnitude(Dense()), pattern=(2, 4))["kernel"].sum(0)
    tensor([4, 4, 4])
    """
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise MaskError(f"layer: got {layer!r}, expected a subclass of torch.nn.Module.")
    if not isinstance(weight, str) or not weight or "." in weight:
        raise MaskError(
            f"weight: got {weight!r}, expected the name of one of the layer's own parameters. For "
            "a child's parameter, register the child's class."
        )
    axes = [outputs, inputs] if experts is None else [outputs, inputs, experts]
    if any(type(axis) is not int or axis < 0 for axis in axes) or len(set(axes)) < len(axes):
        raise MaskError(
            f"{layer.__name__}.{weight}: got outputs={outputs!r}, inputs={inputs!r} and "
            f"experts={experts!r}, expected different axes, counted from 0."
        )
    if product is not None and (product != "linear" or sorted(axes) != [0, 1]):
        raise MaskError(
            f"product: got {product!r}, expected None, or 'linear' for a weight whose only axes "
            "are its outputs and inputs."
        )
    _add(layer, weight, Axes(outputs, inputs, experts), product)


def weight_type(layer: type[nn.Module], name: str) -> WeightType | None:
    """The entry for the parameter `name` of this class, or of its nearest base that has one."""
    for base in layer.__mro__:
        path = f"{base.__module__}.{base.__qualname__}"
        entries = _TABLE.get(base) or _TABLE.get(path) or _fused_experts(base, path)
        if name in entries:
            return WeightType(base, *entries[name])
        for pattern, entry in reversed(entries.items()):
            if fnmatch.fnmatchcase(name, pattern) and "bias" not in name:
                return WeightType(base, *entry)
    return None


def connects_units(layer: type[nn.Module], name: str) -> bool:
    """Whether this parameter is among the default `params=`: any weight but a look-up table."""
    entry = weight_type(layer, name)
    return entry is not None and entry.product != "lookup"


def _add(layer: type | str, weight: str, axes: Axes, product: Product | None) -> None:
    _TABLE.setdefault(layer, {})[weight] = axes, product


def _fused_experts(layer: type, path: str) -> dict[str, tuple[Axes, Product | None]]:
    """The entries for transformers' stacks of experts, which have a class in each of its models."""
    if not (path.startswith("transformers.models.") and path.endswith("Experts")):
        return {}
    # The layout is an argument of their decorator, which keeps it in the `__init__` that it makes.
    options = inspect.getclosurevars(inspect.getattr_static(layer, "__init__")).nonlocals
    is_transposed = options.get("is_transposed", layer.__name__ == "Llama4TextExperts")
    entry = (Axes(2, 1, experts=0) if is_transposed else _STACKED, None)
    return dict.fromkeys(("gate_up_proj", "gate_proj", "up_proj", "down_proj"), entry)


_PLAIN, _TRANSPOSED, _STACKED = Axes(), Axes(outputs=1, inputs=0), Axes(1, 2, experts=0)
_BUILT_IN: list[tuple[list[type | str], str, Axes, Product | None]] = [
    ([nn.Linear], "weight", _PLAIN, "linear"),
    (["transformers.pytorch_utils.Conv1D"], "weight", _TRANSPOSED, "linear"),
    ([nn.Bilinear], "weight", _PLAIN, None),
    ([nn.Conv1d, nn.Conv2d, nn.Conv3d], "weight", _PLAIN, "convolution"),
    (
        [nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d],
        "weight",
        _TRANSPOSED,
        "transposed convolution",
    ),
    (
        [nn.RNN, nn.GRU, nn.LSTM, nn.RNNBase, nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.RNNCellBase],
        "weight_[ih][hr]*",
        _PLAIN,
        "recurrent",
    ),
    ([nn.MultiheadAttention], "*_proj_weight", _PLAIN, "attention"),
]
for _layers, _weight, _axes, _product in _BUILT_IN:
    for _layer in _layers:
        # Such as the weight that a subclass adds, or the `weight_v` of a weight norm.
        _add(_layer, "*weight*", _axes, None)
        _add(_layer, _weight, _axes, _product)
_add(nn.Embedding, "weight", _PLAIN, "lookup")
_add("transformers.models.jetmoe.modeling_jetmoe.JetMoeParallelExperts", "weight", _STACKED, None)
