"""Sharded tensors, and the checks that keep ranks from drifting apart."""

import functools
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.errors import MaskError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> "TypeGuard[DTensor]":
    """Whether this is a DTensor, as the parameters of FSDP2 are."""
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    # Nobody has a DTensor before importing it, and the import is slow.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory and outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def placed_like(full: Tensor, like: Tensor) -> Tensor:
    """`full`, which every rank has, on the device of `like` and sharded as it is."""
    full = full.to(like.device)
    if not is_sharded(like):
        return full
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [Replicate() if place.is_partial() else place for place in like.placements]
    placed = distribute_tensor(full, like.device_mesh, placements, src_data_rank=None)
    # Offloaded shards are not on the device of their mesh.
    return placed.to(like.device)


def replica_groups(target: object) -> dict[int, dist.ProcessGroup]:
    """The process group of each parameter, by id, that lies inside a DDP wrapper in `target`."""
    wrappers = target.modules() if isinstance(target, nn.Module) else ()
    return {
        id(parameter): wrapper.process_group
        for wrapper in wrappers
        if isinstance(wrapper, nn.parallel.DistributedDataParallel)
        for parameter in _torch.replicated_parameters(wrapper)
    }


def shard_groups(tensor: Tensor) -> list[dist.ProcessGroup]:
    """The process groups over which a tensor is sharded, if any."""
    return tensor.device_mesh.get_all_groups() if is_sharded(tensor) else []


def check_same_on_all_ranks(
    tensors: Iterable[Tensor | None], group: dist.ProcessGroup, device: torch.device, name: str
) -> None:
    """Raise on every rank of `group` unless they all hold the same `tensors`."""
    if not _all_equal(_checksum(tensors), group, device):
        raise MaskError(
            f"{name}: the ranks passed different masks or values, expected the same on all. Draw "
            "them from a generator with one seed, or broadcast them from rank 0."
        )


def check_replicas(parameter: Tensor, name: str, masks: Sequence[Tensor]) -> None:
    """In a training pass of DDP, raise if the ranks' masks or positions differ, when they change.

    DDP broadcasts weights but not these, and a call on the inner module cannot see the wrapper.
    `masks` are recognised by identity, so they must be replaced and never edited.
    """
    wrapper = None if torch.compiler.is_dynamo_compiling() else _torch.wrapper_in_lockstep()
    if wrapper is None or not (parameter.requires_grad and torch.is_grad_enabled()):
        return
    agreed = state.agreed.setdefault(wrapper, {})
    earlier, earlier_checksum = agreed.get((id(parameter), name), ((), 0))
    if list(map(id, masks)) == list(map(id, earlier)):
        return
    checksum = _checksum([functools.reduce(torch.bitwise_and, masks)] if masks else [])
    # One rank alone may have swapped its masks out and back, so equal ones start no collective.
    if (
        checksum != earlier_checksum
        and id(parameter) in replica_groups(wrapper)
        and not _all_equal(checksum, wrapper.process_group, parameter.device)
    ):
        raise MaskError(
            f"{name}: has different masks or connections on different ranks, expected the same on "
            "all: DistributedDataParallel copies only the weights. Draw them from a generator with "
            "one seed, or broadcast them from rank 0."
        )
    agreed[id(parameter), name] = (masks, checksum)


@contextmanager
def failing_together(groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """Leave the block when all ranks have, and raise on all if one met a `MaskError`."""
    failure = message = None
    try:
        yield
    except MaskError as error:
        failure, message = error, str(error)
    for group in groups:
        messages = [None] * dist.get_world_size(group)
        dist.all_gather_object(messages, message, group)
        message = next(filter(None, messages), None)
    if failure is not None:
        raise failure
    if message is not None:
        raise MaskError(f"On another rank: {message}")


def _all_equal(number: int, group: dist.ProcessGroup, device: torch.device) -> bool:
    extremes = torch.tensor([number, -number], device=_collective_device(group, device))
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return not extremes.sum().item()


def _collective_device(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """A device that `group` serves: a meta or offloaded parameter's own will not do for NCCL."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return device if device.type in served else torch.device(served[0])


def _checksum(tensors: Iterable[Tensor | None]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(b"-" if tensor is None else bytes_of(tensor), checksum)
    return checksum


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements in row-major order as bytes, without a copy if possible."""
    flat = tensor.cpu().flatten().contiguous()
    # A tensor of one element or none counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
