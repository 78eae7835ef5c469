"""Any weight as a stack of matrices, and the rows of inputs that each of them multiplies."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskgrad.core.selection import ParamRef, Shape
from maskgrad.kernels import working_dtype
from maskgrad.layer_types import Axes, weight_type
from maskgrad.pruning.scores.experts import expert_inputs
from maskgrad.pruning.scores.scoring import reading_as

Arguments: TypeAlias = tuple[Tensor, ...]
Keywords: TypeAlias = dict[str, Tensor]
# The number of a matrix, and the inputs of it and the next ones as (matrices, rows, features).
Inputs: TypeAlias = Iterator[tuple[int, Tensor]]

_ATTENTION_INPUTS = ("query", "key", "value")
_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_PATCH_ELEMENTS = 2**23


@dataclass(frozen=True)
class MatrixLayout:
    """How a weight is `count` matrices: one for each expert, group or projection.

    The input axis runs fastest along a row, so that N:M groups lie side by side.
    """

    shape: Shape
    axes: Axes
    count: int

    @property
    def features(self) -> int:
        """The length of a row."""
        return math.prod(self.shape[axis] for axis in self._order() if axis not in self._units())

    def as_matrices(self, weight: Tensor) -> Tensor:
        """A tensor of the weight's shape as (count, outputs, features)."""
        return weight.permute(self._order()).reshape(self.count, -1, self.features)

    def as_weight(self, matrices: Tensor) -> Tensor:
        """The way back. A single row stands for all the rows of its matrix."""
        order, rows = self._order(), math.prod(self.shape[axis] for axis in self._units())
        moved = matrices.expand(-1, rows // self.count, -1).reshape([self.shape[a] for a in order])
        return moved.movedim(list(range(len(order))), order)

    def _units(self) -> list[int]:
        return [axis for axis in (self.axes.experts, self.axes.outputs) if axis is not None]

    def _order(self) -> list[int]:
        kernel = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        return [*self._units(), *kernel, self.axes.inputs]


@dataclass(frozen=True, eq=False)
class Use:
    """One place where a weight is multiplied, which the calls of `module` show."""

    module: nn.Module
    layout: MatrixLayout
    _read: Callable[..., Inputs]

    def inputs(
        self, module: nn.Module, arguments: Arguments, keywords: Keywords, tokens: Tensor | None
    ) -> Inputs:
        """The inputs in one call of the module or a copy of it, in at least single precision.

        `tokens` is False at padding, which is left out of the inputs whose shape it fits.
        """
        for first, rows in self._read(module, arguments, keywords, tokens):
            yield first, rows.detach().to(working_dtype(rows.dtype))


def uses_of(model: nn.Module, refs: list[ParamRef]) -> dict[ParamRef, list[Use]]:
    """For each weight, those of its uses whose inputs can be measured."""
    attention_of = {
        module.out_proj: module
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention)
    }

    def use(ref: ParamRef, module: nn.Module, name: str) -> Use | None:
        if (entry := weight_type(type(module), name)) is None:
            return None
        layout = partial(MatrixLayout, ref.shape, entry.axes)
        if module in attention_of and name == "weight":
            return Use(attention_of[module], layout(1), _attention_output)
        if entry.axes.experts is not None and len(ref.shape) == 3:
            read = partial(expert_inputs, name, entry.axes)
            return Use(module, layout(ref.shape[entry.axes.experts]), read)
        if entry.product == "attention":
            which = [_PROJECTIONS.index(name)] if name in _PROJECTIONS else [0, 1, 2]
            return Use(module, layout(len(which)), partial(_attention_inputs, which))
        if entry.product == "convolution" and isinstance(module.groups, int):
            return Use(module, layout(module.groups), _patches)
        return Use(module, layout(1), _features) if entry.product == "linear" else None

    return {ref: [u for reader in ref.readers if (u := use(ref, *reader))] for ref in refs}


def _first(arguments: Arguments, keywords: Keywords) -> Tensor:
    return (*arguments, *keywords.values())[0]


def _rows(x: Tensor, tokens: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if tokens is not None and x.shape[:-1] in (tokens.shape, (tokens.numel(),)):
        rows = rows[tokens.flatten().to(rows.device)]
    return rows[None]


def _features(_: object, arguments: Arguments, keywords: Keywords, tokens: Tensor | None) -> Inputs:
    yield 0, _rows(_first(arguments, keywords), tokens)


def _patches(layer: nn.Conv2d, arguments: Arguments, keywords: Keywords, _: object) -> Inputs:
    x, rank = _first(arguments, keywords), len(layer.kernel_size)
    spans = [d * (k - 1) + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    if isinstance(layer.padding, str):
        sides = [((s - 1) // 2, s // 2) if layer.padding == "same" else (0, 0) for s in spans]
    else:
        sides = [(size, size) for size in layer.padding]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-rank - 1 :]), [n for side in sides[::-1] for n in side], mode)
    for axis in range(rank):
        x = x.unfold(2 + axis, spans[axis], layer.stride[axis])[..., :: layer.dilation[axis]]
    # To (groups, samples, places..., kernel..., channels), which is still a view.
    x = x.unflatten(1, (layer.groups, -1)).movedim((1, 2), (0, -1))
    for part in x.split(max(_PATCH_ELEMENTS * x.shape[1] // max(x.numel(), 1), 1), dim=1):
        yield 0, part.flatten(-rank - 1).flatten(1, -2)


def _attention_inputs(
    which: list[int], _: object, arguments: Arguments, keywords: Keywords, tokens: Tensor | None
) -> Inputs:
    by_name = dict(zip(_ATTENTION_INPUTS, arguments, strict=False)) | keywords
    for number, index in enumerate(which):
        yield number, _rows(by_name[_ATTENTION_INPUTS[index]], tokens)


def _attention_output(
    attention: nn.MultiheadAttention,
    arguments: Arguments,
    keywords: Keywords,
    tokens: Tensor | None,
) -> Inputs:
    """`out_proj` is never called. With the identity in its place, the output is its input."""

    def identity(weight: Tensor) -> Tensor:
        return torch.eye(len(weight), dtype=weight.dtype, device=weight.device)

    with ExitStack() as stack:
        stack.enter_context(reading_as([(attention.out_proj, "weight")], identity))
        if attention.out_proj.bias is not None:
            stack.enter_context(reading_as([(attention.out_proj, "bias")], torch.zeros_like))
        forward: Callable[..., tuple[Tensor, object]] = attention.forward
        mixed = forward(*arguments, **keywords)[0]
    yield 0, _rows(mixed, tokens)
