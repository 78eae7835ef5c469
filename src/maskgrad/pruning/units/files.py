"""Lists how a model was shrunk as plain numbers, and cuts a full-size model in the same way."""

import reprlib
from collections.abc import Callable, Mapping
from typing import TypeAlias

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.computed import transforms_of
from maskgrad.errors import MaskError
from maskgrad.pruning.units.pretrained import fit_configs, guard_masked_models, is_refused
from maskgrad.pruning.units.replacements import RemovedBranch
from maskgrad.pruning.units.resizing import KEPT_BLOCKS, SHRUNK, Resize, trying
from maskgrad.pruning.units.sizes import is_size_name, size_of
from maskgrad.pruning.units.skipping import METADATA_KEY, Skip, active_skip, set_skip

Size: TypeAlias = int | list[int]
# After a module's name, in place of a tensor's or an attribute's. The numbers are:
_BLOCKS = "<blocks>"  # the places that the list's items had when it was built;
_REMOVED = "<removed>"  # axis, out_features, outputs, layer_idx or -1, and 1 if it has a bias;
_SKIP = "<skip>"  # those of `Skip.numbers`;
_NO_CONFIG = "<no config>"  # 1.


def shrunk_sizes(model: nn.Module) -> dict[str, Size]:
    """All that `shrink` and the masks of units have changed beyond values, by name."""
    found: dict[str, Size] = {}
    for path, module in model.named_modules():
        own: dict[str, Size | None] = {_BLOCKS: vars(module).get(KEPT_BLOCKS)}
        if isinstance(module, RemovedBranch):
            index = -1 if module.layer_idx is None else module.layer_idx
            has_bias = int(module.bias is not None)
            own[_REMOVED] = [module.axis, module.out_features, module.outputs, index, has_bias]
        else:
            own |= {key: _size(module, key) for key in vars(module).get(SHRUNK, ())}
        own |= {_SKIP: _skip_numbers(module), _NO_CONFIG: 1 if is_refused(module) else None}
        found |= {f"{path}.{k}".removeprefix("."): v for k, v in own.items() if v is not None}
    return found


def resize_to(model: nn.Module, sizes: Mapping[str, Size], rename: Callable[[str], str]) -> Resize:
    """Plan the change that gives the model these sizes. `rename` gives a module's name in them."""
    change, refused = Resize(), []
    # Each change of the structure alters the names inside it, so the outer ones come first.
    structure = [name for name in sizes if name.endswith((_BLOCKS, _REMOVED))]
    levels = sorted({name.count(".") for name in structure})
    rounds = [[name for name in structure if name.count(".") == level] for level in levels]
    for names in (*rounds, [name for name in sizes if name not in structure]):
        with trying(model, change):
            paths = {rename(f"{path}.".lstrip(".")): path for path, _ in model.named_modules()}
            found = {n: paths.get(n.removesuffix(n.rpartition(".")[2])) for n in names}
            places = {
                name: (model.get_submodule(path), model.get_submodule(path.rpartition(".")[0]))
                for name, path in found.items()
                if path is not None
            }
        for name in names:
            key, size = name.rpartition(".")[2], sizes[name]
            if name not in places or not _add(change, *places[name], key, size):
                now = _size(places[name][0], key) if name in places else None
                raise MaskError(
                    f"{name[:200]}: is {reprlib.repr(size)} in the file, which the model's "
                    f"{reprlib.repr(now)} cannot be cut to. Build the model as it was before "
                    "mg.shrink, without gates or packing."
                )
            refused += [places[name][0]] * (key == _NO_CONFIG)
    change.choose_attention_classes()
    if change.tensors or change.attributes or change.children or change.skips:
        fit_configs(model, change, refused=refused)
    return change


def _size(module: nn.Module, key: str) -> Size | None:
    value = getattr(module, key, None)
    return list(value.shape) if isinstance(value, Tensor) else size_of(module, key)


def _skip_numbers(module: nn.Module) -> list[int] | None:
    skip = active_skip(module)
    return skip.numbers() if skip else None


def _add(change: Resize, module: nn.Module, parent: nn.Module, key: str, size: Size) -> bool:
    """Add one entry of a file to the change. Returns whether it fits the module."""
    if key == _NO_CONFIG or size == (now := _size(module, key)):
        return True
    if isinstance(size, int):
        if fits := isinstance(now, int) and is_size_name(key) and 0 < size <= now:
            change.set_size(module, key, size)
        return fits
    if key == _BLOCKS:
        return _add_blocks(change, module, size)
    if key == _REMOVED:
        return _add_stand_in(change, module, parent, size)
    if key == _SKIP:
        return _add_skip(change, module, size)
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    if key not in own or key in transforms_of(module) or own[key].ndim != len(size):
        return False
    if fits := all(0 < new <= old for new, old in zip(size, own[key].shape, strict=True)):
        part = own[key].detach()[tuple(map(slice, size))].clone()
        is_parameter = isinstance(own[key], nn.Parameter)
        change.tensors[module, key] = (
            nn.Parameter(part, own[key].requires_grad) if is_parameter else part
        )
    return fits


def _add_blocks(change: Resize, blocks: nn.Module, built: list[int]) -> bool:
    if not isinstance(blocks, nn.ModuleList | nn.Sequential):
        return False
    present = vars(blocks).get(KEPT_BLOCKS, range(len(blocks)))
    places = [place for place, number in enumerate(present) if number in built]
    fits = bool(built) and [present[place] for place in places] == built
    if fits and len(places) < len(present):
        change.keep_blocks(blocks, places)
    return fits


def _add_stand_in(change: Resize, module: nn.Module, parent: nn.Module, numbers: list[int]) -> bool:
    if len(numbers) != 5 or module is parent:
        return False
    axis, features, outputs, index, has_bias = numbers
    tensors = list(module.parameters())
    if isinstance(module, RemovedBranch) and shrunk_sizes(module)[_REMOVED] == numbers:
        return True
    widest = max((size for tensor in tensors for size in tensor.shape), default=0)
    widest = max(widest, getattr(module, "out_features", 0))
    if not (
        -8 < axis < 0 <= features <= widest and 0 <= outputs < 16 and (tensors or not has_bias)
    ):
        return False
    bias = tensors[0].new_zeros(features) if has_bias else None
    stand_in = RemovedBranch(axis, features, outputs, None if index < 0 else index, bias)
    key = next(key for key, child in _torch.own_children(parent).items() if child is module)
    change.set_child(parent, key, stand_in.train(module.training))
    return True


def _add_skip(change: Resize, module: nn.Module, numbers: list[int]) -> bool:
    own = [change.tensors.get((module, k), t) for k, t in module.named_parameters(recurse=False)]
    skip = Skip.from_numbers(numbers, [tensor.shape for tensor in own])
    if skip and numbers != _skip_numbers(module):
        change.skips[module] = skip
    return skip is not None


def _load_skips(model: nn.Module, prefix: str, tables: Mapping[str, Mapping[str, object]]) -> None:
    """Take over what the norms, routers and blocks of a `state_dict`'s model skipped."""
    saved = {path: table[METADATA_KEY] for path, table in tables.items() if METADATA_KEY in table}
    for path, module in model.named_modules(prefix=prefix[:-1]) if saved else ():
        shapes = [tensor.shape for tensor in module.parameters(recurse=False)]
        if isinstance(numbers := saved.get(path), list):
            set_skip(module, Skip.from_numbers(numbers, shapes))
    if saved:
        guard_masked_models(model)


state.metadata_hooks.append(_load_skips)
