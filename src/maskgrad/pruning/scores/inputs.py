"""Views any weight as a stack of matrices, and finds the rows that each of them multiplies."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskgrad.core.selection import ParamRef, Shape
from maskgrad.kernels import working_dtype
from maskgrad.layer_types import Axes, weight_type
from maskgrad.pruning.scores.experts import expert_inputs
from maskgrad.pruning.scores.intercepting import ModuleCall
from maskgrad.pruning.scores.padding import RowFilter, as_token_mask
from maskgrad.pruning.scores.scoring import reading_as

# Pairs of an index into the stack and inputs of shape (matrices, rows, features), which belong to
# the matrices from that index on.
Inputs: TypeAlias = Iterator[tuple[int, Tensor]]

_ATTENTION_INPUTS = ("query", "key", "value")
_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_PATCH_ELEMENTS = 2**23


@dataclass(frozen=True)
class MatrixLayout:
    """Views a weight as `count` matrices: one for each expert, group or projection.

    The input axis runs fastest along a row, so that N:M groups lie side by side.
    """

    shape: Shape
    axes: Axes
    count: int

    @property
    def features(self) -> int:
        """The length of a row."""
        return math.prod(
            self.shape[axis] for axis in self._axis_order() if axis not in self._row_axes()
        )

    @property
    def outputs(self) -> int:
        """The number of rows of each matrix."""
        return math.prod(self.shape) // (self.count * self.features)

    def as_matrices(self, weight: Tensor) -> Tensor:
        """View a tensor of the weight's shape as (count, outputs, features)."""
        return weight.permute(self._axis_order()).reshape(self.count, -1, self.features)

    def as_weight(self, matrices: Tensor) -> Tensor:
        """Undo `as_matrices`. A single row stands for all the rows of its matrix."""
        order, rows = self._axis_order(), math.prod(self.shape[axis] for axis in self._row_axes())
        moved = matrices.expand(-1, rows // self.count, -1).reshape([self.shape[a] for a in order])
        return moved.movedim(list(range(len(order))), order)

    def _row_axes(self) -> list[int]:
        return [axis for axis in (self.axes.experts, self.axes.outputs) if axis is not None]

    def _axis_order(self) -> list[int]:
        kernel = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        return [*self._row_axes(), *kernel, self.axes.inputs]


@dataclass(frozen=True, eq=False)
class Use:
    """One place where a weight is multiplied with an input.

    Attributes:
        module: The module whose calls reveal that input: for an `out_proj`, its attention layer.
        channel_axis: If the module's first output is the product plus a bias, its axis of output
            channels, counted from the end. Otherwise None.
    """

    module: nn.Module
    layout: MatrixLayout
    _read: Callable[[ModuleCall, RowFilter], Inputs]
    channel_axis: int | None = None

    def inputs(self, call: ModuleCall, rows: RowFilter) -> Inputs:
        """Yield the inputs in a call of the module or a copy of it, in at least float32."""
        for first, found in self._read(call, rows):
            yield first, found.detach().to(working_dtype(found.dtype))

    def output_rows(self, output: Tensor, call: ModuleCall, rows: RowFilter) -> Tensor | None:
        """Return the mask of the output's rows that belong to what `inputs` yields."""
        if isinstance(call.module, nn.MultiheadAttention):
            return _attention_rows(call, "query", rows)[1]
        return rows(self._channels_last(output).shape[:-1], call.input)

    def _channels_last(self, output: Tensor) -> Tensor:
        if self.channel_axis in (None, -1):
            return output
        return output.reshape(-1, *output.shape[self.channel_axis :]).movedim(1, -1)

    def outputs(self, output: Tensor, rows: Tensor | None) -> Tensor:
        """Copy the `rows` of a tensor shaped like the output to (matrices, rows, outputs)."""
        found = _selected_rows(self._channels_last(output.detach()), rows)[0]
        found = found.unflatten(1, (self.layout.count, -1)).transpose(0, 1)
        return found.to(working_dtype(found.dtype), copy=True)


def uses_of(model: nn.Module, refs: list[ParamRef]) -> dict[ParamRef, list[Use]]:
    """List, for each weight, those of its uses whose inputs can be measured."""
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
            return Use(attention_of[module], layout(1), _out_proj_inputs, -1)
        if entry.axes.experts is not None and len(ref.shape) == 3:
            read = partial(expert_inputs, name, entry.axes)
            return Use(module, layout(ref.shape[entry.axes.experts]), read)
        if entry.product == "attention":
            which = [_PROJECTIONS.index(name)] if name in _PROJECTIONS else [0, 1, 2]
            return Use(module, layout(len(which)), partial(_attention_inputs, which))
        if entry.product == "convolution" and isinstance(module.groups, int):
            return Use(module, layout(module.groups), _convolution_inputs, 1 - len(ref.shape))
        return Use(module, layout(1), _linear_inputs, -1) if entry.product == "linear" else None

    return {ref: [u for reader in ref.readers if (u := use(ref, *reader))] for ref in refs}


def _selected_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Return the rows of `x` where `mask` is True, or all of them, as (1, rows, features)."""
    return (x if mask is None else x[mask.to(x.device)]).reshape(1, -1, x.shape[-1])


def _linear_inputs(call: ModuleCall, rows: RowFilter) -> Inputs:
    yield 0, _selected_rows(call.input, rows(call.input.shape[:-1], call.input))


def _convolution_inputs(call: ModuleCall, rows: RowFilter) -> Inputs:
    """Yield the input's patches as `F.unfold` does, a few samples at a time to bound memory."""
    layer = cast(nn.Conv2d, call.module)
    x, rank = call.input, len(layer.kernel_size)
    spans = [d * (k - 1) + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    if isinstance(layer.padding, str):
        sides = [((s - 1) // 2, s // 2) if layer.padding == "same" else (0, 0) for s in spans]
    else:
        sides = [(size, size) for size in layer.padding]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-rank - 1 :]), [n for side in sides[::-1] for n in side], mode)
    # With the channels last in memory, a patch is copied in long runs.
    x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for axis in range(rank):
        x = x.unfold(2 + axis, spans[axis], layer.stride[axis])[..., :: layer.dilation[axis]]
    # To (groups, samples, places..., kernel..., channels), which is still a view.
    x = x.unflatten(1, (layer.groups, -1)).movedim((1, 2), (0, -1))
    mask = rows(x.shape[1 : rank + 2], call.input)
    samples = max(_PATCH_ELEMENTS * x.shape[1] // max(x.numel(), 1), 1)
    if mask is not None:
        samples *= max(mask.numel() // max(int(mask.sum()), 1), 1)
    for start in range(0, x.shape[1], samples):
        part = x[:, start : start + samples]
        if mask is not None:
            part = part[:, mask[start : start + samples].to(x.device)]
        yield 0, part.flatten(-rank - 1).flatten(1, -2)


def _attention_rows(call: ModuleCall, name: str, rows: RowFilter) -> tuple[Tensor, Tensor | None]:
    """Return an attention layer's query, key or value, and the mask of its unpadded rows."""
    names = (*_ATTENTION_INPUTS, "key_padding_mask")
    given = dict(zip(names, call.arguments, strict=False)) | call.keywords
    x, real = given[name], as_token_mask(given.get(names[-1]), marks_padding=True)
    mask = rows(x.shape[:-1], x)
    if real is not None and x.ndim == 3 and (name != "query" or x is given["key"]):
        real = real if call.module.batch_first else real.T
        mask = real if mask is None else real & mask.to(real.device)
    return x, mask


def _attention_inputs(which: list[int], call: ModuleCall, rows: RowFilter) -> Inputs:
    for number, index in enumerate(which):
        yield number, _selected_rows(*_attention_rows(call, _ATTENTION_INPUTS[index], rows))


def _out_proj_inputs(call: ModuleCall, rows: RowFilter) -> Inputs:
    """`out_proj` is never called. With the identity in its place, the output is its input."""

    def identity(weight: Tensor) -> Tensor:
        return torch.eye(len(weight), dtype=weight.dtype, device=weight.device)

    projection = cast(nn.MultiheadAttention, call.module).out_proj
    with ExitStack() as stack:
        stack.enter_context(reading_as([(projection, "weight")], identity))
        if projection.bias is not None:
            stack.enter_context(reading_as([(projection, "bias")], torch.zeros_like))
        mixed = cast(tuple[Tensor, object], call.run())[0]
    yield 0, _selected_rows(mixed, _attention_rows(call, "query", rows)[1])
