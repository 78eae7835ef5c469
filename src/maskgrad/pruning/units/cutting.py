"""Taking the slices of dropped units out of tensors, or setting them to zero."""

import torch
from torch import Tensor, nn

from maskgrad.pruning.units.graph import TensorAxis, UnitGraph
from maskgrad.pruning.units.resizing import Resize, place_of
from maskgrad.pruning.units.skipping import Skip, active_skip


def axes_to_cut(graph: UnitGraph, kept: Tensor) -> dict[str, list[TensorAxis]]:
    """List the axes of each tensor that loses something. Axis 0 has the blocks, and is last."""
    return {
        name: sorted(axes, key=lambda axis: -axis.axis)
        for name, axes in graph.axes_by_name().items()
        if not all(kept[axis.labels].all() for axis in axes)
    }


def cut(tensor: Tensor, axes: list[TensorAxis], kept: Tensor) -> Tensor:
    """Copy the kept part of a parameter or buffer, or of a tensor that broadcasts to it."""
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


def mask_of(axes: list[TensorAxis], kept: Tensor, device: torch.device) -> Tensor:
    """Which elements of the tensor with these axes stay."""
    mask = torch.ones(axes[0].shape, dtype=torch.bool, device=device)
    for axis in axes:
        mask &= axis.spread(kept).to(device)
    return mask


def smaller(model: nn.Module, graph: UnitGraph, kept: Tensor) -> Resize:
    """The change that takes the dropped units out."""
    change = Resize()
    for name, axes in axes_to_cut(graph, kept).items():
        place = place_of(model, name)
        change.tensors[place] = cut(getattr(*place), axes, kept)
    for name, labels in graph.sizes.items():
        if not kept[labels].all():
            change.set_size(*place_of(model, name), int(kept[labels].sum()))
    for name, (queries, keys) in graph.ratios.items():
        if kept[keys].any() and not kept[queries].all():
            change.set_size(*place_of(model, name), int(kept[queries].sum() // kept[keys].sum()))
    for path, mixer in graph.mixers.items():
        module = model.get_submodule(path)
        if not kept[mixer.labels].all():
            skip = active_skip(module)
            gone = skip.gone[kept[mixer.labels]] if skip and skip.gone is not None else None
            change.skips[module] = (
                Skip(gone, mixer.axis) if gone is not None and gone.any() else None
            )
    change.choose_attention_classes()
    return change


def masked(model: nn.Module, graph: UnitGraph, kept: Tensor) -> Resize:
    """The change after which the model computes what it would under the masks of these units."""
    change = Resize()
    for name, axes in axes_to_cut(graph, kept).items():
        if name in graph.buffers:
            continue
        tensor = getattr(*(place := place_of(model, name)))
        change.tensors[place] = tensor.detach().where(mask_of(axes, kept, tensor.device), 0)
    for path, skip in skips_for(graph, kept).items():
        module = model.get_submodule(path)
        change.skips[module] = skip.added_to(module)
    return change


def skips_for(graph: UnitGraph, kept: Tensor) -> dict[str, Skip]:
    """The hooks for the norms and routers that lose units, by the module's name."""
    return {
        path: Skip(~kept[mixer.labels], mixer.axis)
        for path, mixer in graph.mixers.items()
        if kept[mixer.labels].any() and not kept[mixer.labels].all()
    }
