"""DDP and FSDP2."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def replicated_parameters(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters of `wrapper` that it was not told to ignore."""
    return wrapper._module_parameters


def wrapper_in_lockstep() -> DistributedDataParallel | None:
    """The DDP wrapper now in its forward pass, if every rank must use all its parameters."""
    wrapper: Any = DistributedDataParallel._active_ddp_module
    if wrapper is None or wrapper.find_unused_parameters or wrapper.static_graph:
        return None
    return None if wrapper._join_config.enable else wrapper


def shard_behind(parameter: Tensor) -> Tensor | None:
    """The sharded parameter, if this is the copy that FSDP2 has gathered from it."""
    for group in _gathered_groups():
        for managed in group.fsdp_params:
            if getattr(managed, "_unsharded_param", None) is parameter:
                return managed.sharded_param
    return None


def reshard(module: nn.Module) -> None:
    """Give `module` its shards back, if FSDP2 has left it gathered copies after a forward pass."""
    if "_is_fsdp_managed_module" not in module.__dict__:
        return
    for group in _gathered_groups():
        owners = (
            owner
            for managed in group.fsdp_params
            for owner in (managed._module_info.module, *managed._module_info.shared_modules)
        )
        if group._training_state.name == "IDLE" and module in owners:
            group.reshard()


def _gathered_groups() -> Iterator[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    for state in list(registry._module_state_mapping.values()) if registry else ():
        attributes = getattr(state(), "__dict__", {})
        # Older releases have one group at most.
        for group in attributes.get("_fsdp_param_groups", [attributes.get("_fsdp_param_group")]):
            if group is not None and not group.is_sharded:
                yield group
