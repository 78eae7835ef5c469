"""Turning a model into the contents of a file."""

import json
import math
import os
import reprlib
from collections.abc import Callable, Iterator
from typing import Literal

import torch.distributed as dist
from torch import Tensor, nn

from maskgrad.core.distributed import failing_together, is_sharded, whole
from maskgrad.core.masks import (
    MaskState,
    bounds_of,
    encode_mask,
    encode_positions,
    is_empty,
    mask_state,
)
from maskgrad.core.selection import ParamRef
from maskgrad.errors import MaskError
from maskgrad.storage.bases import fingerprint
from maskgrad.storage.container import Draft, checked_path, write_file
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
from maskgrad.storage.pieces import split
from maskgrad.storage.shrunk import sizes_to_save
from maskgrad.storage.streams import Stream

Named = Iterator[tuple[str, Tensor | Stream]]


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
    draft = capture(inventory, only or "all", keep_tensors=is_writer)
    with failing_together(groups):
        if is_writer:
            write_file(draft, target)


def capture(inventory: Inventory, scope: str, *, keep_tensors: bool = True) -> Draft:
    """What a file of the model would hold. Gathering shards takes all ranks."""
    shrunk = sizes_to_save(inventory)
    draft = Draft(Manifest(scope, shrunk=shrunk, frozen_norms=inventory.frozen_norms()))
    for key, tensor in _describe(inventory, draft):
        if keep_tensors:
            draft.tensors[key] = tensor if isinstance(tensor, Stream) else Stream.of(tensor.cpu())
    return draft


def _describe(inventory: Inventory, draft: Draft) -> Named:
    """Fill the manifest and the base in, and yield the tensors one at a time."""
    manifest = draft.manifest
    for ref, names in inventory.names.items():
        entry = Entry(names, list(ref.shape), ref.parameter.requires_grad, gate=gate_name(ref))
        entry.cleared_flag = has_cleared_flag(ref)
        manifest.parameters.append(entry)
        if ref.sparse:
            entry.pattern, code = encode_positions(
                ref.sparse.pattern.positions, math.prod(ref.shape)
            )
            yield entry.key("pattern"), code
            if key := inventory.keys.get(sibling(names[0], "names")):
                yield entry.key("names"), inventory.state[key]
        yield from _masks(ref, entry)
        yield from _weights(ref, entry, manifest.scope)
        if manifest.scope == "trainable" and (found := fingerprint(ref, mask_state(ref))):
            draft.base[names[0]] = found
    for name, key in inventory.others.items() if manifest.scope != "masks" else ():
        value = inventory.state[key]
        if isinstance(value, Tensor):
            check_has_values(value, name)
            manifest.buffers.append(name)
            yield name, whole(value.detach())
        else:
            manifest.extra_state[name] = _checked_json(value, name)


def _masks(ref: ParamRef, entry: Entry) -> Named:
    state = mask_state(ref)
    if bounds := bounds_of(ref):
        entry.bounded = True
        yield from encode_bounds(bounds, entry)
    masks = {"frozen": state.frozen, "pruned": state.pruned, "statistics": statistics_of(ref)}
    for kind, mask in masks.items():
        if mask is not None and not is_empty(mask):
            chosen, code = encode_mask(mask)
            setattr(entry, kind, chosen)
            yield entry.key(kind), code


def _weights(ref: ParamRef, entry: Entry, scope: str) -> Named:
    if scope == "masks" or (scope == "trainable" and not entry.requires_grad):
        return
    check_has_values(ref.parameter, ref.name)
    if scope == "all":
        key = entry.key("unpruned") if entry.pruned else entry.names[0]
        weight = _values(ref, ref.weight, (lambda now: now.pruned) if entry.pruned else None)
        yield key, weight
        if weight.dtype == ref.parameter.dtype:
            return
    # Also in a full file, for packed values that are more precise than their weight.
    is_partial = (entry.frozen or entry.pruned) and ref.parameter.shape == ref.mask_shape
    values = _values(ref, lambda: ref.parameter, _held if is_partial else None)
    yield entry.key("trainable"), values._replace(shape=(math.prod(values.shape),))


def _held(state: MaskState) -> Tensor:
    return state.effectively_frozen | state.pruned


def _values(
    ref: ParamRef, read: Callable[[], Tensor], left_out: Callable[[MaskState], Tensor] | None
) -> Stream:
    """The elements of `read()` but those `left_out`. No tensor or mask is kept until then."""

    def pieces() -> Iterator[Tensor]:
        tensor = whole(read().detach())
        if left_out is None:
            yield from Stream.of(tensor).pieces()
        else:
            for piece, mask in split(tensor, left_out(mask_state(ref))):
                yield piece.masked_select(~mask.to(piece.device))

    tensor = read()
    shape = tuple(tensor.shape)
    if left_out is not None:
        shape = (tensor.numel() - int(left_out(mask_state(ref)).count_nonzero()),)
    stream = Stream(tensor.dtype, shape, pieces)
    # One rank writes, but all have to gather.
    return Stream.of(stream.joined().cpu()) if is_sharded(ref.parameter) else stream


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
