"""Pruned elements in a `state_dict`: writing them to its `_metadata`, and checking a load.

Each module's metadata maps a parameter's name to its shape, a coding and the coded set of pruned
elements. That is only tuples, strings and tensors, which `weights_only=True` reads.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, cast

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded, local, placed_like
from maskgrad.core.masks.tensors import CodedMask, ParamMasks, bits, coding
from maskgrad.core.selection import unwrapped
from maskgrad.errors import MaskError

Metadata: TypeAlias = dict[str, object]

_PRUNED = "pruned_elements"
_CHILDREN = "metadata_of_children"
_rewinding = ContextVar("rewinding", default=False)


@contextmanager
def rewinding() -> Iterator[None]:
    """A block in which `load_state_dict` keeps the model's masks, and cuts the weights to them."""
    token = _rewinding.set(True)
    try:
        yield
    finally:
        _rewinding.reset(token)


def is_rewinding() -> bool:
    """Whether the `load_state_dict` under way was called by `mg.rewind`."""
    return _rewinding.get()


def write_pruned(metadata: Metadata, by_name: Mapping[str, ParamMasks]) -> None:
    """Add the pruned elements of one module's parameters to its metadata."""
    coded = {name: masks.coded_pruned() for name, masks in by_name.items()}
    if pruned := {name: code for name, code in coded.items() if code}:
        metadata[_PRUNED] = pruned


def write_children(module: nn.Module, state_dict: object, prefix: str, metadata: Metadata) -> None:
    """Repeat the metadata of a submodule's children in its own, which is all that its hook gets."""
    tables = getattr(state_dict, "_metadata", {})
    if prefix and (paths := [path for path, _ in module.named_modules() if path]):
        found = {path: tables.get(prefix + path, {}) for path in paths}
        metadata[_CHILDREN] = {path: table for path, table in found.items() if len(table) > 1}


def visible_metadata(
    state_dict: Mapping[str, object], prefix: str, metadata: Metadata
) -> dict[str, Metadata]:
    """The metadata that a load hook can see, by each module's path."""
    children = cast(dict[str, Metadata], metadata.get(_CHILDREN, {}))
    below = {prefix + path: table for path, table in children.items()}
    return getattr(state_dict, "_metadata", None) or {prefix[:-1]: metadata, **below}


def sees_children(prefix: str, metadata: Metadata) -> bool:
    """Whether `visible_metadata` has all that the checkpoint says about the module's children."""
    return not prefix or _CHILDREN in metadata or "version" not in metadata


def read_pruned(
    state_dict: Mapping[str, object], prefix: str, metadata: Metadata
) -> dict[str, CodedMask]:
    """The pruned elements by key, also if a wrapper's prefix has been taken off the keys."""
    found = {
        f"{path}.{name}" if path else name: code
        for path, table in visible_metadata(state_dict, prefix, metadata).items()
        for name, code in cast(dict[str, CodedMask], table.get(_PRUNED, {})).items()
    }
    renamed = {key if key in state_dict else unwrapped(key): code for key, code in found.items()}
    return {key: code for key, code in renamed.items() if key in state_dict}


def decode_pruned(code: CodedMask, parameter: Tensor, key: str) -> Tensor | None:
    """The keep bits for `parameter`. None if the entry has been resized since it was saved."""
    shape, name, data = code
    if tuple(shape) != parameter.shape or data.is_meta:
        return None
    pruned = coding.decode_mask(name, data.cpu(), tuple(shape), f"The mask of {key}")
    if is_sharded(parameter) or parameter.is_meta:
        return bits.keep_bits_without(pruned, pruned)
    return bits.keep_bits_without(pruned.to(parameter.device), parameter.detach())


def loadable_entry(state_dict: Mapping[str, object], key: str, parameter: Tensor) -> Tensor | None:
    """The tensor under `key`, unless it has no values or torch is going to report its shape."""
    source = state_dict.get(key)
    fits = isinstance(source, Tensor) and source.shape == parameter.shape
    return cast(Tensor, source) if fits and _torch.has_values(local(cast(Tensor, source))) else None


def count_cut(source: Tensor, keep: Tensor | None) -> int:
    """How many non-zero values of `source`, on this rank, the keep bits would cut."""
    if keep is None:
        return 0
    values, keep = local(source), local(placed_like(keep, source))
    if _torch.is_wrapper(values) or not (values.is_floating_point() or values.is_complex()):
        return 0
    return bits.count_dropped(values, keep) if bits.any_dropped(values, keep) else 0


def cut_copy(source: Tensor, keep: Tensor) -> Tensor:
    """A copy with zeros at the pruned elements, since `assign=True` keeps the caller's memory."""
    copy = source.detach().clone()
    bits.zero_dropped_(local(copy), local(placed_like(keep, source)))
    return copy


def cut_error(key: str, count: int) -> MaskError:
    """The error for a checkpoint that has `count` values where its weight is pruned."""
    return MaskError(
        f"{key}: the checkpoint has {count:,} non-zero values at pruned elements, and no masks "
        "that account for them. To cut it to the model's masks, call mg.rewind(model, "
        "state_dict). To keep its values, call mg.unprune(model) before loading."
    )
