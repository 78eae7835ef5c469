"""The collectives that keep masks equal on all ranks. Without a group they do nothing."""

from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad.core.distributed import replica_groups, shard_groups
from maskgrad.errors import MaskError

Group: TypeAlias = dist.ProcessGroup | None


def group_for(model: nn.Module, process_group: object) -> Group:
    """Return the given group, or else the one over which DDP or FSDP2 has spread `model`."""
    if process_group is not None:
        if not (dist.is_available() and isinstance(process_group, dist.ProcessGroup)):
            raise MaskError(
                f"process_group: got {process_group!r}, expected a group that this rank belongs "
                "to, such as torch.distributed.group.WORLD."
            )
        return process_group
    for group in replica_groups(model).values():
        return group
    for parameter in model.parameters():
        if groups := shard_groups(parameter):
            if len(groups) > 1:
                raise MaskError(
                    "model: is sharded over a mesh with several axes. Pass process_group= with "
                    "the ranks that train it together."
                )
            return groups[0]
    return None


def summed(tensor: Tensor, group: Group) -> Tensor:
    """Sum `tensor` over the ranks, possibly in place."""
    if group is not None:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor, group=group)
    return tensor


def summed_counts(counts: list[int], device: torch.device, group: Group) -> list[int]:
    """The sum of each count over the ranks."""
    return counts if group is None else summed(torch.tensor(counts, device=device), group).tolist()


def from_first_rank(tensor: Tensor, group: Group) -> Tensor:
    """Broadcast the first rank's `tensor`, possibly in place."""
    if group is not None:
        tensor = tensor.contiguous()
        dist.broadcast(tensor, group=group, group_src=0)
    return tensor
