"""Turning a model into the contents of a file."""

import json
import math
import os
import reprlib
from collections.abc import Iterator
from typing import Literal

import torch.distributed as dist
from torch import Tensor, nn

from maskgrad.core.distributed import failing_together, whole
from maskgrad.core.masks import bounds_of, is_empty, mask_state
from maskgrad.core.selection import ParamRef
from maskgrad.errors import MaskError
from maskgrad.storage import coding
from maskgrad.storage.container import Contents, checked_path, write_file
from maskgrad.storage.inventory import (
    Inventory,
    check_has_values,
    gate_name,
    has_cleared_flag,
    sibling,
    statistics_of,
)
from maskgrad.storage.limits import encode_bounds
from maskgrad.storage.manifest import Entry, Manifest
from maskgrad.storage.shrunk import sizes_to_save

Named = Iterator[tuple[str, Tensor]]


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    only: Literal["trainable", "masks"] | None = None,
) -> None:
    """Write weights and masks to a safetensors file, which `mg.load` reads.

    An earlier file at `path` stays whole until the new one is. For a sharded model, every rank
    calls this and the first one writes.

    Args:
        model: The module to save.
        path: The file to write.
        only: "trainable" leaves frozen values out; masks and buffers stay in. "masks" leaves out
            all values, to go beside a checkpoint of another kind.

    >>> import os, tempfile, torch, maskgrad as mg
    >>> layer = mg.prune(torch.nn.Linear(1000, 100), keep=torch.rand(100, 1000) < 0.1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mg.save(layer, f"{folder}/layer.safetensors")
    ...     round(os.path.getsize(f"{folder}/layer.safetensors") / layer.weight.nbytes, 2)
    0.13
    """
    if not (only is None or (isinstance(only, str) and only in ("trainable", "masks"))):
        raise MaskError(f'only: got {reprlib.repr(only)}, expected "trainable", "masks" or None.')
    inventory = Inventory(model)
    target = checked_path(path)
    groups = inventory.groups(replicas=False)
    is_writer = all(dist.get_rank(group) == 0 for group in groups)
    contents = capture(inventory, only or "all", keep_tensors=is_writer)
    with failing_together(groups):
        if is_writer:
            write_file(contents, target)


def capture(inventory: Inventory, scope: str, *, keep_tensors: bool = True) -> Contents:
    """The tensors may share memory with the model. Gathering shards takes all ranks."""
    manifest = Manifest(scope, shrunk=sizes_to_save(inventory))
    tensors = {key: tensor.cpu() for key, tensor in _describe(inventory, manifest) if keep_tensors}
    return Contents(manifest, tensors)


def _describe(inventory: Inventory, manifest: Manifest) -> Named:
    """Fill `manifest` in, and yield its tensors one at a time."""
    for ref, names in inventory.names.items():
        entry = Entry(names, list(ref.shape), ref.parameter.requires_grad, gate=gate_name(ref))
        entry.cleared_flag = has_cleared_flag(ref)
        manifest.parameters.append(entry)
        if ref.sparse:
            entry.pattern, code = coding.encode_positions(
                ref.sparse.pattern.positions, math.prod(ref.shape)
            )
            yield entry.key("pattern"), code
            if key := inventory.keys.get(sibling(names[0], "names")):
                yield entry.key("names"), inventory.state[key]
        yield from _masks_and_values(ref, entry, manifest.scope)
    for name, key in inventory.others.items() if manifest.scope != "masks" else ():
        value = inventory.state[key]
        if isinstance(value, Tensor):
            check_has_values(value, name)
            manifest.buffers.append(name)
            yield name, whole(value.detach())
        else:
            manifest.extra_state[name] = _checked_json(value, name)


def _masks_and_values(ref: ParamRef, entry: Entry, scope: str) -> Named:
    state = mask_state(ref)
    if bounds := bounds_of(ref):
        entry.bounded = True
        yield from encode_bounds(bounds, entry)
    masks = {"frozen": state.frozen, "pruned": state.pruned, "statistics": statistics_of(ref)}
    for kind, mask in masks.items():
        if mask is not None and not is_empty(mask):
            chosen, code = coding.encode_mask(mask)
            setattr(entry, kind, chosen)
            yield entry.key(kind), code
    if scope == "masks" or (scope == "trainable" and not state.requires_grad):
        return
    check_has_values(ref.parameter, ref.name)
    if scope == "all":
        weight = whole(ref.weight().detach())
        if entry.pruned:
            yield entry.key("unpruned"), weight[~state.pruned]
        else:
            yield entry.names[0], weight
        if weight.dtype == ref.parameter.dtype:
            return
    # Also in a full file, for packed values that are more precise than their weight.
    values = whole(ref.parameter.detach())
    is_partial = (entry.frozen or entry.pruned) and values.shape == ref.mask_shape
    yield entry.key("trainable"), values[state.trainable] if is_partial else values.flatten()


def _checked_json(value: object, name: str) -> object:
    try:
        if json.loads(json.dumps(value)) == value:
            return value
    except (TypeError, ValueError):
        pass
    raise MaskError(
        f"{name}: is {reprlib.repr(value)}, expected a tensor or a value that JSON can hold, since "
        'the file has no pickle. Use torch.save for the state_dict, and mg.save(only="masks").'
    )
