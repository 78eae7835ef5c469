"""Finds masks that do more or less than they seem to.

`running-statistics` and `shared-memory` are changes to what is frozen. `empty-layer` and
`constant-unit` are pruning that removes more, or less, than was meant.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from maskgrad.core.masks import mask_state
from maskgrad.core.running import leaf_tensors, node_of
from maskgrad.core.selection import ParamRef, helper_modules
from maskgrad.diagnostics.auditing.recording import CHANNEL_NORMS, LayerCalls, address
from maskgrad.diagnostics.auditing.report import Finding
from maskgrad.layer_types import weight_type

# An empty row counts as a pruned unit if random pruning, at the rate of the sparsest other row,
# would empty a row in fewer than this share of layers.
_CHANCE = 1e-4
EMPTY_LAYER = "empty-layer"
_EMPTY_MESSAGE = "All its elements are pruned, so its layer ignores its input."
_EMPTY_FIX = 'Select with scope="layer" or a lower sparsity, or release elements with mg.unprune.'


def check_statistics(model: nn.Module, calls: LayerCalls) -> Iterator[Finding]:
    """Find normalisations whose running statistics this step moved in a frozen channel."""
    of_gates = {id(parameter) for gate in helper_modules(model) for parameter in gate.parameters()}
    partly_trained = {
        id(ref.parameter)
        for ref in calls.refs
        if calls.fresh and not mask_state(ref).trainable.all()
    }
    for norm, given in calls.inputs.items():
        scale, moved = calls.ref(norm, "weight"), calls.moved_statistics(norm)
        if scale is None or moved is None:
            continue
        state = mask_state(scale)
        if not (state.effectively_frozen & ~state.pruned & moved).any():
            continue
        # Statistics have to adapt to gates that train. The same holds in sparse training from
        # scratch, where a new norm is frozen only because `train_only` did not select it.
        from_scratch = norm in calls.fresh and not state.requires_grad
        followed = of_gates | partly_trained if from_scratch else of_gates
        if (
            followed
            and given.requires_grad
            and followed & set(map(id, leaf_tensors([node_of(given)])))
        ):
            continue
        yield Finding(
            "running-statistics",
            scale.name,
            "It has frozen channels whose running statistics still move in training mode, so "
            "their outputs in eval() change.",
            "Pass statistics=True to mg.freeze or mg.train_only, which holds them for the frozen "
            "channels.",
        )


def check_shared_memory(calls: LayerCalls) -> Iterator[Finding]:
    """Find wholly frozen parameters that a step moves through another view of their memory.

    A partly frozen one is put back after each step, whatever moved it.
    """
    by_storage: dict[tuple[torch.device, int], list[ParamRef]] = defaultdict(list)
    for ref in calls.refs:
        if ref.storage is None and (start := address(ref.parameter)):
            by_storage[ref.parameter.device, start].append(ref)
    for refs in by_storage.values():
        frozen = [ref for ref in refs if not ref.parameter.requires_grad]
        for other in refs if frozen else []:
            if not other.parameter.requires_grad:
                continue
            size = other.parameter.untyped_storage().nbytes()
            moving = torch.zeros(size, dtype=torch.bool, device=other.parameter.device)
            _bytes_of(other.parameter, moving).copy_(mask_state(other).trainable.unsqueeze(-1))
            for ref in frozen:
                if _bytes_of(ref.parameter, moving).any():
                    yield Finding(
                        "shared-memory",
                        ref.name,
                        f"It is frozen, but shares its memory with {other.name}, which trains "
                        "and so moves it.",
                        f"Freeze {other.name} too, or untie them: make one from a .clone().",
                    )


def _bytes_of(tensor: Tensor, flags: Tensor) -> Tensor:
    """View the tensor's part of `flags`, which has one flag for each byte of its storage."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return flags.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def check_pruned(calls: LayerCalls) -> Iterator[Finding]:
    """Find weights with nothing left, and pruned units that still have an output."""
    for weight in calls.refs:
        layer, name = weight.readers[0]
        entry, pruned = weight_type(type(layer), name), mask_state(weight).pruned
        if not (entry or weight.sparse) or not pruned.any():
            continue
        bias = calls.ref(layer, name.replace("weight", "bias") if "weight" in name else "bias")
        if pruned.all():
            yield Finding(EMPTY_LAYER, weight.name, _EMPTY_MESSAGE, _EMPTY_FIX)
        elif entry and entry.product not in ("lookup", "recurrent") and entry.axes.experts is None:
            units = _pruned_units(pruned, entry.axes.outputs) if pruned.ndim > 1 else None
            if units is not None:
                yield from _constant_units(calls, weight, bias, units, entry.axes.outputs)


def _pruned_units(pruned: Tensor, axis: int) -> Tensor | None:
    """Find wholly pruned units, unless others are nearly empty too, as under a triangular mask."""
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
    """Return the value of each of `units` in a normalisation's input, if they are its channels."""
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
    """Find the elements that have an effect, or that the next step gives one.

    A trainable one with no gradient has none: a ReLU hides it, or nothing reads its unit.
    """
    nonzero, gradient = ref.weight().detach() != 0, ref.parameter.grad
    if ref.storage is not None:
        return nonzero
    return torch.where(mask_state(ref).trainable, gradient is not None and gradient != 0, nonzero)
