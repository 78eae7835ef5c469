"""What happens when DDP wraps a model, or DataParallel copies one."""

from collections.abc import Mapping

from torch import nn

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import check_same_on_all_ranks
from maskgrad.core.masks.tensors import ParamMasks, bits, masks_on
from maskgrad.core.selection import param_refs, storage_buffers, storages_of


def on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Compare the ranks' masks and patterns, of which DDP knows nothing. This is a global hook."""
    if model is None or not isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return
    state.reconnect_all()
    refs = param_refs(model)
    masked = [masks for ref in refs if (masks := masks_on(ref.parameter))]
    storages = {
        storage: (module, key)
        for module in model.modules()
        for key, storage in storages_of(module).items()
    }
    compared = [masks.keep_bits[kind] for masks in masked for kind in sorted(masks.keep_bits)]
    compared += [t for masks in masked if masks.clamp for t in masks.clamp.bounds.tensors()]
    compared += [tensor for storage in storages for tensor in storage.fingerprint()]
    if not compared:
        return
    group, device = wrapper.process_group, refs[0].parameter.device
    check_same_on_all_ranks(compared, group, device, type(model).__name__)
    for storage, owner in storages.items():
        storage.synchronize(owner, group)
    # They are equal now, and DDP would broadcast them before every forward pass.
    _torch.exclude_from_ddp(
        wrapper,
        [
            f"{path}.{buffer}" if path else buffer
            for path, module in model.named_modules(remove_duplicate=False)
            for buffer in storage_buffers(module)
        ],
    )


def rezero_replica(module: nn.Module, by_name: Mapping[str, ParamMasks]) -> None:
    """Zero the pruned elements of a DataParallel replica, which is copied before any hook runs."""
    if _torch.is_replica(module):
        for name, copy in _torch.replica_parameters(module).items():
            if name in by_name and (keep := by_name[name].keep_bits.get("pruned")) is not None:
                bits.zero_dropped_(copy.data, keep.to(copy.device))
