"""Taking the slices of dropped units out of tensors."""

import torch
from torch import Tensor, nn

from maskgrad.pruning.units.graph import TensorAxis, UnitGraph
from maskgrad.pruning.units.resizing import Resize, tensors_of


def axes_to_cut(graph: UnitGraph, kept: Tensor) -> dict[str, list[TensorAxis]]:
    """By the name of each tensor that loses something. Axis 1 comes first, while 0 is whole."""
    return {
        name: sorted(axes, key=lambda axis: -axis.axis)
        for name, axes in graph.axes_by_name().items()
        if not all(kept[axis.labels].all() for axis in axes)
    }


def cut(tensor: Tensor, axes: list[TensorAxis], kept: Tensor) -> Tensor:
    """The kept part of a parameter or buffer, or of a tensor that broadcasts to it."""
    result = tensor.detach()
    for axis in axes:
        rows = axis.kept_rows(kept)
        if tensor.shape[axis.axis] == axis.shape[axis.axis] and not rows.all():
            places = [row.nonzero().flatten().to(tensor.device) for row in rows]
            blocks = result.chunk(len(places)) if len(places) > 1 else [result]
            parts = [b.index_select(axis.axis, at) for b, at in zip(blocks, places, strict=False)]
            result = torch.cat(parts) if len(parts) > 1 else parts[0]
    if tensor.ndim == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1:
        return result.contiguous(memory_format=torch.channels_last)
    return result


def outline(model: nn.Module, graph: UnitGraph, kept: Tensor) -> Resize:
    """The sizes and shapes without the dropped units. Its tensors are views, of any elements."""
    change, tensors = Resize(), tensors_of(model)
    for name, axes in axes_to_cut(graph, kept).items():
        tensor = tensors[name].detach()
        for axis in axes:
            tensor = tensor.narrow(axis.axis, 0, int(axis.kept_rows(kept)[0].sum()))
        change.tensors[name] = tensor
    for name, labels in graph.sizes.items():
        if not kept[labels].all():
            change.attributes[name] = int(kept[labels].sum())
    return change
