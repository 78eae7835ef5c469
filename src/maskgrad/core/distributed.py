"""Sharded tensors, and the checks that keep ranks from drifting apart."""

import sys
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad.errors import MaskError


def is_sharded(tensor: Tensor) -> bool:
    # Nobody has a DTensor before importing it, and the import is slow.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def whole(tensor: Any) -> Tensor:
    """All of a tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory and outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def placed_like(full: Tensor, like: Any) -> Any:
    """`full`, which every rank has, on the device of `like` and sharded as it is."""
    full = full.to(like.device)
    if not is_sharded(like):
        return full
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [Replicate() if place.is_partial() else place for place in like.placements]
    return distribute_tensor(full, like.device_mesh, placements, src_data_rank=None)


def replica_groups(target: Tensor | nn.Module) -> dict[int, Any]:
    """The process group of each parameter, by id, that lies inside a DDP wrapper in `target`."""
    wrappers = target.modules() if isinstance(target, nn.Module) else ()
    return {
        id(parameter): wrapper.process_group
        for wrapper in wrappers
        if isinstance(wrapper, nn.parallel.DistributedDataParallel)
        for parameter in wrapper.parameters()
    }


def shard_groups(tensor: Any) -> list[Any]:
    return tensor.device_mesh.get_all_groups() if is_sharded(tensor) else []


def check_same_on_all_ranks(
    tensors: Iterable[Tensor | None], group: Any, device: torch.device, name: str
) -> None:
    """Raise on every rank of `group` unless they all hold the same `tensors`."""
    checksum = 0
    for tensor in tensors:
        content = b"-" if tensor is None else _bytes(tensor)
        checksum = zlib.crc32(content, checksum)
    extremes = torch.tensor(
        [checksum, -checksum], device="cpu" if device.type == "meta" else device
    )
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum().item():
        raise MaskError(
            f"{name}: the ranks passed different masks or values, expected the same on all. Draw "
            "them from a generator with one seed, or broadcast them from rank 0."
        )


def _bytes(tensor: Tensor) -> Any:
    return np.ascontiguousarray(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
