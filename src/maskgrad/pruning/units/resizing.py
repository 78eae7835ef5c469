"""Putting tensors of other shapes and other modules into a model, for a trial or for good."""

import copy
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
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
from maskgrad.pruning.units.replacements import NarrowAttention
from maskgrad.pruning.units.sizes import IN_CONFIG
from maskgrad.pruning.units.skipping import Skip, set_skip, skip_of

Place: TypeAlias = tuple[nn.Module, str]
# On a module: the names of its tensors and sizes that differ from those it was built with.
SHRUNK = "_maskgrad_shrunk"
# On a list of blocks: the places that its items had when it was built.
KEPT_BLOCKS = "_maskgrad_blocks"
# As the value of an attribute: the module does not have it.
ABSENT = object()


class Constraints(NamedTuple):
    """A parameter's masks, bounds and frozen statistics.

    Attributes:
        statistics: For a normalisation's scale, the channels whose statistics are frozen.
    """

    masks: MaskState
    bounds: Bounds | None
    statistics: Tensor | None


def constraints_of(ref: ParamRef) -> Constraints | None:
    """The masks, bounds and frozen statistics of a parameter, if it has any."""
    statistics = next(map(frozen_statistics, _norms_of(ref)), None)
    if masks_of(ref) is None and statistics is None:
        return None
    return Constraints(mask_state(ref), bounds_of(ref), statistics)


@dataclass
class Resize:
    """The tensors, attributes, children and hooks that a resize sets on a model.

    Attributes:
        tensors: Parameters and buffers. A tied one needs only one of its places.
        attributes: Sizes such as `out_channels`, configs and classes.
        children: All children of each module that loses one or gets another.
        skips: The hooks of norms, routers and blocks.
        constraints: Those of the new parameters that have any.
        sizes: The attributes that a file has to list, beside the tensors.
        is_inverse: Whether it takes another change back, and so marks nothing as shrunk.
    """

    tensors: dict[Place, Tensor] = field(default_factory=dict)
    attributes: dict[Place, object] = field(default_factory=dict)
    children: dict[nn.Module, dict[str, nn.Module | None]] = field(default_factory=dict)
    skips: dict[nn.Module, Skip | None] = field(default_factory=dict)
    constraints: dict[Tensor, Constraints] = field(default_factory=dict)
    sizes: list[Place] = field(default_factory=list)
    is_inverse: bool = False

    def get(self, module: nn.Module, key: str, default: object = None) -> object:
        """An attribute as it will be."""
        return self.attributes.get((module, key), vars(module).get(key, default))

    def set_size(self, module: nn.Module, key: str, size: int) -> None:
        """Change an attribute that `sizes.size_of` reads."""
        self.sizes.append((module, key))
        if key.startswith(IN_CONFIG):
            # A copy, since the other layers read the same config.
            config = self.attributes[module, "config"] = copy.copy(self.get(module, "config"))
            vars(config)[key.removeprefix(IN_CONFIG)] = size
        else:
            self.attributes[module, key] = size if type(vars(module)[key]) is int else (size,)

    def set_child(self, parent: nn.Module, key: str, child: nn.Module) -> None:
        """Replace a submodule."""
        self.children.setdefault(parent, dict(_torch.own_children(parent)))[key] = child

    def keep_blocks(self, blocks: nn.Module, places: list[int]) -> None:
        """Remove all other items from a list of modules, and number the rest again."""
        items = list(self.children.get(blocks, _torch.own_children(blocks)).items())
        is_numbered = all(key.isdigit() for key, _ in items)
        self.children[blocks] = {}
        for new, old in enumerate(places):
            key, block = items[old]
            self.children[blocks][str(new) if is_numbered else key] = block
            for module in self._modules_under(block):
                # Its place in a key-value cache.
                if type(index := self.get(module, "layer_idx")) is int and index == old:
                    self.attributes[module, "layer_idx"] = new
        built = vars(blocks).get(KEPT_BLOCKS, range(len(items)))
        self.attributes[blocks, KEPT_BLOCKS] = [built[place] for place in places]

    def choose_attention_classes(self) -> None:
        """Let each `nn.MultiheadAttention` be torch's own wherever its new sizes allow it."""
        for module in {module for module, _ in self.sizes}:
            if type(module) in (nn.MultiheadAttention, NarrowAttention):
                assert isinstance(module, nn.MultiheadAttention)
                inner = cast(int, self.get(module, "num_heads")) * module.head_dim
                fits = inner == self.get(module, "embed_dim")
                fits &= inner == self.get(module.out_proj, "out_features")
                self.attributes[module, "__class__"] = (NarrowAttention, nn.MultiheadAttention)[
                    fits
                ]

    def like(self, model: nn.Module) -> "Resize":
        """Give the tensors the dtypes and devices that the model has by now. Returns `self`."""
        for place, tensor in self.tensors.items():
            current = getattr(*place)
            if (tensor.dtype, tensor.device) != (current.dtype, current.device):
                tensor.grad, tensor.data = None, tensor.data.to(current)
        present = set(model.modules()) if self.children else set()
        for parent, children in self.children.items():
            sample = next(parent.parameters(), next(model.parameters(), None))
            for child in children.values() if sample is not None else ():
                if child is not None and child not in present:
                    child.to(sample)
        return self

    def _modules_under(self, module: nn.Module | None) -> Iterator[nn.Module]:
        if module is not None:
            yield module
            for child in self.children.get(module, _torch.own_children(module)).values():
                yield from self._modules_under(child)


@contextmanager
def trying(model: nn.Module, change: Resize) -> Iterator[None]:
    """Give the model the new tensors, without their masks, until the end of the block."""
    with uninterrupted():
        inverse = _write(model, change, detach=True)
        try:
            yield
        finally:
            _write(model, inverse)


@uninterrupted()
def resize(model: nn.Module, change: Resize, event: str) -> Resize:
    """Make the change, whose parameters are `nn.Parameter`s. Returns the one that undoes it.

    An optimizer that still holds a replaced parameter refuses to step, and mentions `event`.
    """
    before, replaced, held = param_refs(model), {getattr(*p) for p in change.tensors}, {}
    for module, key in () if change.is_inverse else (*change.tensors, *change.sizes):
        keys = cast(list[str], change.get(module, SHRUNK, []))
        change.attributes[module, SHRUNK] = list(dict.fromkeys([*keys, key]))
    with torch.inference_mode(False):
        for ref in before:
            if ref.parameter in replaced:
                if constraints := constraints_of(ref):
                    held[ref.parameter] = constraints
                for norm in _norms_of(ref):
                    set_frozen_statistics(norm, None)
                if masks := masks_of(ref):
                    # As it was before the masks, which turn the flag off again if they return.
                    ref.parameter.requires_grad |= masks.turned_off_grad
                    detach_masks(ref.parameter, ref.owners)
        inverse = _write(model, change)
        inverse.constraints = held
        after = {ref.parameter: ref for ref in param_refs(model)}
        for parameter in after.keys() - {ref.parameter for ref in before}:
            # An undo brings back parameters that were retired. An empty message lifts that.
            retire(parameter, "")
        for ref in before:
            if ref.parameter not in after:
                retire(ref.parameter, f"{ref.name}: was replaced {event}")
        to_hold = {after[tensor]: c for tensor, c in change.constraints.items() if tensor in after}
        apply_changes(model, [MaskChange(ref, c.masks) for ref, c in to_hold.items()])
        for ref, constraints in to_hold.items():
            set_bounds(ref, constraints.bounds)
            for norm in _norms_of(ref):
                set_frozen_statistics(norm, constraints.statistics)
    return inverse


def place_of(model: nn.Module, name: str) -> Place:
    """The module that has this tensor, attribute or child, and the last part of the name."""
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _norms_of(ref: ParamRef) -> list[nn.Module]:
    return [module for module, name in ref.owners if name == "weight" and has_statistics(module)]


def _write(model: nn.Module, change: Resize, detach: bool = False) -> Resize:
    """Set the entries of the modules' tables, and return the change that sets them back."""
    inverse = Resize({place: getattr(*place) for place in change.tensors}, is_inverse=True)
    new = {id(inverse.tensors[p]): t.detach() if detach else t for p, t in change.tensors.items()}
    for module in {*model.modules(), *(module for module, _ in change.tensors)} if new else ():
        for table in (_torch.own_parameters(module), _torch.own_buffers(module)):
            for key, tensor in list(table.items()):
                if id(tensor) in new:
                    cast(MutableMapping[str, Tensor], table)[key] = new[id(tensor)]
    for (module, key), value in change.attributes.items():
        old = type(module) if key == "__class__" else vars(module).get(key, ABSENT)
        inverse.attributes[module, key] = old
        if key == "__class__":
            object.__setattr__(module, key, value)
        elif value is ABSENT:
            vars(module).pop(key, None)
        else:
            vars(module)[key] = value
    for module, children in change.children.items():
        inverse.children[module] = dict(table_of_children := _torch.own_children(module))
        table_of_children.clear()
        table_of_children.update(children)
    for module, skip in change.skips.items():
        inverse.skips[module] = skip_of(module)
        set_skip(module, skip)
    return inverse
