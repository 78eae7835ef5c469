"""Folds a batch norm, a residual sum and an activation into the product that they follow."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskgrad.inference.layers import FastForward, ProductLayer
from maskgrad.inference.recording import FixedCall
from maskgrad.inference.steps import TensorOp, TensorSlot
from maskgrad.kernels import Activation

_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__}
_RELUS = (torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, F.relu)
# Each entry takes what its function takes after the input.
_ACTIVATIONS: dict[object, Callable[..., Activation]] = {
    **dict.fromkeys(_RELUS, lambda inplace=False: Activation(low=0)),
    F.relu6: lambda inplace=False: Activation(low=0, high=6),
    F.hardtanh: lambda min_val=-1, max_val=1, inplace=False: Activation(low=min_val, high=max_val),
    F.gelu: lambda approximate="none": Activation("gelu" if approximate == "none" else "gelu_tanh"),
    F.silu: lambda inplace=False: Activation("silu"),
    F.hardswish: lambda inplace=False: Activation("hardswish"),
}


@dataclass
class Chain:
    """A product and the steps that its kernel can do too. It runs where its last step did.

    Attributes:
        affine: The scale and the shift of a batch norm.
        any_layout: Whether only linear layers read the result, so that its strides do not matter.
    """

    layer: ProductLayer
    steps: list[TensorOp]
    affine: tuple[Tensor, Tensor] | None = None
    residual: TensorSlot | None = None
    activation: Activation = field(default_factory=Activation)
    any_layout: bool = False

    @property
    def output(self) -> TensorSlot:
        """The slot that the last step fills."""
        return self.steps[-1].output

    @property
    def reads(self) -> list[TensorSlot]:
        """The slots that the steps read."""
        return [slot for step in self.steps for slot in step.reads]


def fold(
    call: FixedCall, layers: Mapping[str, FastForward], constants: Mapping[TensorSlot, Tensor]
) -> list[TensorOp | Chain]:
    """Return the call's steps, with a chain in place of each product and of what it absorbs."""
    readers: dict[TensorSlot, list[TensorOp]] = defaultdict(list)
    for step in call.steps:
        for slot in step.reads:
            readers[slot].append(step)
    places = {step: index for index, step in enumerate(call.steps)}
    chains: dict[TensorOp, Chain] = {}

    def product_of(step: TensorOp) -> ProductLayer | None:
        layer = layers[step.function] if isinstance(step.function, str) else None
        is_plain = len(step.arguments) == 1 and not step.keywords
        return layer if is_plain and isinstance(layer, ProductLayer) else None

    def next_step(chain: Chain) -> TensorOp | None:
        """Find the only reader of the chain's result, if the product can be delayed until then."""
        if chain.output == call.output or len(readers[chain.output]) != 1:
            return None
        (step,) = readers[chain.output]
        between = call.steps[places[chain.steps[-1]] + 1 : places[step]]
        return None if step in chains or any(each.writes for each in between) else step

    for step in call.steps:
        if (layer := product_of(step)) is not None:
            chain = Chain(layer, [step])
            for absorb in (_absorb_batch_norm, _absorb_sum, _absorb_activation):
                if (following := next_step(chain)) and absorb(chain, following, constants):
                    chain.steps.append(following)
            chains.update(dict.fromkeys(chain.steps, chain))
            products = [product_of(reader) for reader in readers[chain.output]]
            chain.any_layout = chain.output != call.output and all(
                product is not None and product.window is None for product in products
            )
    return [
        chains.get(step, step)
        for step in call.steps
        if step not in chains or step is chains[step].steps[-1]
    ]


def _absorb_batch_norm(
    chain: Chain, step: TensorOp, constants: Mapping[TensorSlot, Tensor]
) -> bool:
    # With any other number of dimensions, the norm's channels are not the product's outputs.
    if step.function is not F.batch_norm or step.rank != 2 + chain.layer.spatial_axes:
        return False
    bound = inspect.signature(F.batch_norm).bind(*step.arguments, **step.keywords)
    bound.apply_defaults()
    given: dict[str, Any] = bound.arguments
    slots = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    if given["training"] or given["input"] != chain.output or None in slots[:2]:
        return False
    if isinstance(given["eps"], TensorSlot) or any(
        s is not None and s not in constants for s in slots
    ):
        return False
    mean, variance, weight, bias = (None if s is None else constants[s].double() for s in slots)
    assert mean is not None and variance is not None
    scale = (variance + given["eps"]).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    if not scale.isfinite().all():
        return False
    chain.affine = scale, shift
    return True


def _absorb_sum(chain: Chain, step: TensorOp, constants: Mapping[TensorSlot, Tensor]) -> bool:
    if (
        step.function not in _SUMS
        or step.keywords
        or not len(step.arguments) == len(step.reads) == 2
    ):
        return False
    first, second = step.reads
    if step.writes and first != chain.output:  # The residual itself changes.
        return False
    chain.residual = second if first == chain.output else first
    return True


def _absorb_activation(
    chain: Chain, step: TensorOp, constants: Mapping[TensorSlot, Tensor]
) -> bool:
    if step.function not in _ACTIVATIONS or len(step.reads) != 1 or not step.arguments:
        return False
    chain.activation = _ACTIVATIONS[step.function](*step.arguments[1:], **step.keywords)
    return True
