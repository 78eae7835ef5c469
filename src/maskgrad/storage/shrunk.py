"""Cutting a full-size model to the sizes in a shrunk model's file."""

import reprlib

from torch import Tensor, nn

from maskgrad.core.computed import transforms_of
from maskgrad.errors import MaskError
from maskgrad.pruning import Resize, is_size_name, matching_configs, shrunk_sizes
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.manifest import Manifest


def sizes_to_save(inventory: Inventory) -> dict[str, int | list[int]]:
    """What `shrink` has changed, under the names that a file uses."""
    return {inventory.plain(name): size for name, size in shrunk_sizes(inventory.model).items()}


def plan_resize(inventory: Inventory, manifest: Manifest) -> Resize | None:
    """The change that makes the model as small as the file's, or None if it is already."""
    model, change = inventory.model, Resize()
    paths = {inventory.plain(f"{path}.".lstrip(".")): path for path, _ in model.named_modules()}
    for saved_name, size in manifest.shrunk.items():
        key = saved_name.rpartition(".")[2]
        path = paths.get(saved_name.removesuffix(key))
        module = None if path is None else model.get_submodule(path)
        now, name = getattr(module, key, None), f"{path}.{key}".removeprefix(".")
        if (list(now.shape) if isinstance(now, Tensor) else now) == size:
            continue
        if module is None or not _can_become(module, key, now, size):
            raise MaskError(
                f"{saved_name[:200]}: is {reprlib.repr(size)} in the file, which the model's "
                f"{reprlib.repr(getattr(now, 'shape', now))} cannot be cut to. Build the model as "
                "it was before mg.shrink, without gates or packing."
            )
        if isinstance(now, Tensor) and isinstance(size, list):
            part = now.detach()[tuple(map(slice, size))].clone()
            is_parameter = isinstance(now, nn.Parameter)
            change.tensors[name] = nn.Parameter(part, now.requires_grad) if is_parameter else part
        else:
            change.attributes[name] = size
    if not (change.tensors or change.attributes):
        return None
    _check_can_fill(inventory, manifest, change)
    shapes = {name: tuple(tensor.shape) for name, tensor in change.tensors.items()}
    change.attributes.update(matching_configs(model, shapes)[0])
    return change


def _can_become(module: nn.Module, key: str, now: object, size: int | list[int]) -> bool:
    if isinstance(size, int):
        return key in vars(module) and is_size_name(key) and type(now) is int and 0 < size <= now
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    if key not in own or key in transforms_of(module) or own[key].ndim != len(size):
        return False
    return all(0 < new <= old for new, old in zip(size, own[key].shape, strict=True))


def _check_can_fill(inventory: Inventory, manifest: Manifest, change: Resize) -> None:
    if inventory.groups(replicas=True):
        raise MaskError(
            "holds a shrunk model, and a sharded or DDP-wrapped one cannot be cut to match. Load "
            "it into the bare model first."
        )
    names = {inventory.plain(name) for name in change.tensors}
    for entry in manifest.parameters:
        is_partial = manifest.scope == "trainable" and (entry.frozen or not entry.requires_grad)
        if names.intersection(entry.names) and (is_partial or manifest.scope == "masks"):
            raise MaskError(
                f"{entry.names[0]}: is shrunk in the file, which does not hold all its values. "
                "First load a whole file of the shrunk model, saved without only=."
            )
