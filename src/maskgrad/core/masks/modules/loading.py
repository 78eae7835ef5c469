"""What a `state_dict` that is about to be loaded means for a module's masks."""

from collections.abc import Iterator

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import local
from maskgrad.core.masks.modules import checkpoints
from maskgrad.core.masks.modules.module_record import masks_of
from maskgrad.core.selection import ParamRef, param_refs


def cut_to_own_masks(module: nn.Module, state_dict: dict[str, object], prefix: str) -> None:
    """Replace the checkpoint's tensors by copies that are zero wherever `module` is pruned."""
    for ref, entries in _loadable_entries(module, state_dict, prefix):
        if (keep := _pruned_bits(ref)) is not None:
            state_dict.update({k: checkpoints.cut_copy(t, keep) for k, t in entries.items()})


def incoming_masks(
    module: nn.Module, state_dict: dict[str, object], prefix: str, metadata: checkpoints.Metadata
) -> dict[ParamRef, Tensor | None]:
    """The keep bits that a checkpoint brings, or None to unprune. Raises if values would be cut."""
    saved = checkpoints.read_pruned(state_dict, prefix, metadata)
    sees_children = checkpoints.sees_children(prefix, metadata)
    incoming: dict[ParamRef, Tensor | None] = {}
    for ref, entries in _loadable_entries(module, state_dict, prefix):
        own = _pruned_bits(ref)
        code = next((saved[prefix + name] for name in ref.aliases if prefix + name in saved), None)
        for key, source in entries.items():
            is_own = "." not in key.removeprefix(prefix)
            if not (is_own or sees_children or local(source).all()):
                # It may have been saved with masks, which only its own module's hook can see.
                continue
            new = checkpoints.decode_pruned(code, ref.parameter, key) if code else None
            count = checkpoints.count_cut(source, own if new is None else new)
            if count and not saved and _is_cut_by_schedule(ref):
                continue
            if count and (code or not saved):
                raise checkpoints.cut_error(key, count)
            # A checkpoint with masks, but none for this parameter, had it whole.
            if new is not None or (saved and own is not None and not code):
                incoming[ref] = new
    return incoming


def _loadable_entries(
    module: nn.Module, state_dict: dict[str, object], prefix: str
) -> Iterator[tuple[ParamRef, dict[str, Tensor]]]:
    """Each parameter whose masks a load can change, and the checkpoint's tensors for it by key."""
    for ref in param_refs(module):
        if ref.has_fixed_masks or not ref.is_maskable or nn.parameter.is_lazy(ref.parameter):
            continue
        keys = [prefix + alias for alias in ref.aliases]
        found = {key: checkpoints.loadable_entry(state_dict, key, ref.parameter) for key in keys}
        yield ref, {key: tensor for key, tensor in found.items() if tensor is not None}


def _pruned_bits(ref: ParamRef) -> Tensor | None:
    masks = masks_of(ref)
    return masks.keep_bits.get("pruned") if masks else None


def _is_cut_by_schedule(ref: ParamRef) -> bool:
    """Whether a schedule's load hook keeps the values until its own state brings their masks."""
    return any(
        getattr(hook, "keeps_values_of", None) == name
        for module, name in ref.owners
        for hook in _torch.load_hooks(module).values()
    )
