"""`empty-layer` and `constant-unit`: pruning that removes more, or less, than was meant."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from maskgrad.core.masks import mask_state
from maskgrad.core.selection import ParamRef
from maskgrad.diagnostics.auditing.layers import CHANNEL_NORMS, LayerCalls
from maskgrad.diagnostics.auditing.report import Finding
from maskgrad.layer_types import weight_type

# Units were pruned on purpose if pruning as in the sparsest other row empties one this rarely.
_CHANCE = 1e-4
EMPTY = "empty-layer"
_EMPTY_MESSAGE = "All its elements are pruned, so its layer ignores its input."
_EMPTY_FIX = 'Select with scope="layer" or a lower sparsity, or release elements with mg.unprune.'


def check_pruned(calls: LayerCalls) -> Iterator[Finding]:
    """Find weights with nothing left, and pruned units that still have an output."""
    for weight in calls.refs:
        layer, name = weight.readers[0]
        entry, pruned = weight_type(type(layer), name), mask_state(weight).pruned
        if not (entry or weight.sparse) or not pruned.any():
            continue
        bias = calls.ref(layer, name.replace("weight", "bias") if "weight" in name else "bias")
        if pruned.all():
            yield Finding(EMPTY, weight.name, _EMPTY_MESSAGE, _EMPTY_FIX)
        elif entry and entry.product not in ("lookup", "recurrent") and entry.axes.experts is None:
            units = _pruned_units(pruned, entry.axes.outputs) if pruned.ndim > 1 else None
            if units is not None:
                yield from _constant_units(calls, weight, bias, units, entry.axes.outputs)


def _pruned_units(pruned: Tensor, axis: int) -> Tensor | None:
    """The wholly pruned units, unless others are nearly empty too, as under a triangular mask."""
    rows = pruned.movedim(axis, 0).flatten(1)
    units = rows.all(1)
    if not units.any():
        return None
    others = rows[~units][:, ~rows.all(0)]
    chance = (int(others.sum(1).max()) / others.shape[1]) ** others.shape[1] * len(rows)
    return units if chance < _CHANCE else None


def _constant_units(
    calls: LayerCalls, weight: ParamRef, bias: ParamRef | None, units: Tensor, axis: int
) -> Iterator[Finding]:
    norm = calls.norm_after(weight.readers[0][0])
    if (
        norm is not None
        and (given := _constant_inputs(norm, calls.inputs[norm], units)) is not None
    ):
        # Only the scale and shift of the normalisation can silence these channels.
        shift, scale = calls.ref(norm, "bias"), calls.ref(norm, "weight")
        suspects = [shift] if _centres(norm, given, units) else [shift, scale]
        to_prune = [ref.name for ref in (scale, shift) if ref]
    else:
        suspects, to_prune = [bias], [bias.name] if bias else []
    for suspect in suspects:
        if suspect and suspect.mask_shape == units.shape and (live := _live(suspect) & units).any():
            first = f".movedim({axis}, 0)" if axis else ""
            where = ", ".join(f"{name!r}: units" for name in to_prune)
            yield Finding(
                "constant-unit",
                suspect.name,
                f"It keeps {int(live.sum()):,} of the {int(units.sum()):,} wholly pruned units of "
                f"{weight.name} alive: they still have an output, though they read no input.",
                f"Prune it too: units = mg.masks(model)[{weight.name!r}].pruned{first}.flatten(1)"
                f".all(1); mg.prune(model, where={{{where}}})",
            )
            return


def _constant_inputs(norm: nn.Module, given: Tensor, units: Tensor) -> Tensor | None:
    """The value of each of `units` in a normalisation's input, if they are its channels."""
    if given.is_nested or not given.numel():
        return None
    axis = -1 if isinstance(norm, nn.LayerNorm) or given.ndim < 2 else 1
    if given.shape[axis] != len(units):
        return None
    values = given.detach().movedim(axis, 0).reshape(len(units), -1)[units]
    return values[:, 0] if (values == values[:, :1]).all() else None


def _centres(norm: nn.Module, given: Tensor, units: Tensor) -> bool:
    """Whether the normalisation turns these constants into zeros before it scales them."""
    if not isinstance(norm, CHANNEL_NORMS):
        return False
    return (
        norm.training
        or norm.running_mean is None
        or bool((norm.running_mean[units] == given).all())
    )


def _live(ref: ParamRef) -> Tensor:
    """The elements that have an effect, or that the next step gives one.

    A trainable one with no gradient has none: a ReLU hides it, or nothing reads its unit.
    """
    nonzero, gradient = ref.weight().detach() != 0, ref.parameter.grad
    if ref.storage is not None:
        return nonzero
    return torch.where(mask_state(ref).trainable, gradient is not None and gradient != 0, nonzero)
