"""Putting tensors of other shapes into a model, for a trial or for good."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.masks import (
    Bounds,
    MaskChange,
    MaskState,
    apply_changes,
    bounds_of,
    detach_masks,
    frozen_statistics,
    has_statistics,
    mask_state,
    masks_of,
    retire,
    set_bounds,
    set_frozen_statistics,
    uninterrupted,
)
from maskgrad.core.selection import ParamRef, param_refs

# On a module: the names of its tensors and sizes that differ from those it was built with.
_SHRUNK = "_maskgrad_shrunk"
_Table: TypeAlias = MutableMapping[str, object]


class Constraints(NamedTuple):
    """All that holds a parameter's elements.

    Attributes:
        statistics: For a normalisation's scale, the channels whose statistics are frozen.
    """

    masks: MaskState
    bounds: Bounds | None
    statistics: Tensor | None


def constraints_of(ref: ParamRef) -> Constraints | None:
    """Those of a parameter, if it has any."""
    statistics = next(map(frozen_statistics, _norms_of(ref)), None)
    if masks_of(ref) is None and statistics is None:
        return None
    return Constraints(mask_state(ref), bounds_of(ref), statistics)


@dataclass
class Resize:
    """What a model is to have, by name.

    Attributes:
        tensors: Parameters and buffers.
        attributes: Sizes such as `out_channels`, and configs.
        constraints: Those of the new parameters that have any.
        shrunk: What counts as shrunk afterwards; None adds `tensors` and the sizes to that.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, object] = field(default_factory=dict)
    constraints: dict[str, Constraints] = field(default_factory=dict)
    shrunk: list[str] | None = None

    def like(self, model: nn.Module) -> "Resize":
        """Give the tensors the dtypes and devices that the model has by now. Returns `self`."""
        current = tensors_of(model)
        for name, tensor in self.tensors.items():
            if (tensor.dtype, tensor.device) != (current[name].dtype, current[name].device):
                tensor.grad, tensor.data = None, tensor.data.to(current[name])
        return self


@contextmanager
def trying(model: nn.Module, change: Resize) -> Iterator[None]:
    """Give the model the new tensors, without their masks, until the end of the block."""
    with uninterrupted(), ExitStack() as undo:
        for table, key, value in _places(model, change):
            undo.callback(table.__setitem__, key, table[key])
            table[key] = value.detach() if isinstance(value, Tensor) else value
        yield


@uninterrupted()
def resize(model: nn.Module, change: Resize, event: str) -> Resize:
    """Make the change, whose parameters are `nn.Parameter`s. Returns the one that undoes it.

    An optimizer that still holds a replaced parameter refuses to step, and mentions `event`.
    """
    current = tensors_of(model)
    inverse = Resize(
        {name: current[name] for name in change.tensors},
        {name: getattr(*_owner(model, name)) for name in change.attributes},
        shrunk=list(shrunk_sizes(model)),
    )
    with torch.inference_mode(False):
        for ref in param_refs(model):
            if ref.name in change.tensors:
                if constraints := constraints_of(ref):
                    inverse.constraints[ref.name] = constraints
                for norm in _norms_of(ref):
                    set_frozen_statistics(norm, None)
                if masks := masks_of(ref):
                    # As it was before the masks, which turn the flag off again if they return.
                    ref.parameter.requires_grad |= masks.turned_off_grad
                    detach_masks(ref.parameter, ref.owners)
                retire(change.tensors[ref.name], "")
                retire(ref.parameter, f"{ref.name}: was replaced {event}")
        for table, key, value in _places(model, change):
            table[key] = value
        held = {ref: c for ref in param_refs(model) if (c := change.constraints.get(ref.name))}
        apply_changes(model, [MaskChange(ref, c.masks) for ref, c in held.items()])
        for ref, constraints in held.items():
            set_bounds(ref, constraints.bounds)
            for norm in _norms_of(ref):
                set_frozen_statistics(norm, constraints.statistics)
    sizes = [name for name, value in change.attributes.items() if type(value) is int]
    added = [*(inverse.shrunk or ()), *change.tensors, *sizes]
    for module in model.modules():
        vars(module).pop(_SHRUNK, None)
    for name in dict.fromkeys(added if change.shrunk is None else change.shrunk):
        module, key = _owner(model, name)
        vars(module).setdefault(_SHRUNK, []).append(key)
    return inverse


def shrunk_sizes(model: nn.Module) -> dict[str, int | list[int]]:
    """The sizes and the shapes of tensors that have been shrunk, by name."""
    found: dict[str, int | list[int]] = {}
    for path, module in model.named_modules():
        for key in vars(module).get(_SHRUNK, ()):
            value, name = getattr(module, key, None), f"{path}.{key}".removeprefix(".")
            if isinstance(value, Tensor | int):
                found[name] = list(value.shape) if isinstance(value, Tensor) else value
    return found


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers under each of their names."""
    return {
        **dict(model.named_buffers(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }


def _norms_of(ref: ParamRef) -> list[nn.Module]:
    return [module for module, name in ref.owners if name == "weight" and has_statistics(module)]


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _places(model: nn.Module, change: Resize) -> list[tuple[_Table, str, object]]:
    """Each table entry to set. A tied tensor has several."""
    current = tensors_of(model)
    new: Mapping[int, object] = {id(current[name]): t for name, t in change.tensors.items()}
    places = [
        (cast(_Table, table), key, new[id(tensor)])
        for module in model.modules()
        for table in (_torch.own_parameters(module), _torch.own_buffers(module))
        for key, tensor in table.items()
        if id(tensor) in new
    ]
    for name, value in change.attributes.items():
        module, key = _owner(model, name)
        places.append((vars(module), key, value))
    return places
