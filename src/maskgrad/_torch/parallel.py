"""DataParallel, DDP and FSDP2."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskgrad._torch.checks import refuse_this_torch
from maskgrad._torch.shared import running_calls

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` has made this module for one forward pass."""
    return "_is_replica" in module.__dict__


def is_replica_of(replica: nn.Module, module: nn.Module) -> bool:
    """Whether it was made from `module`, with which it then shares its tables of hooks."""
    return replica._forward_hooks is module._forward_hooks


def replica_parameters(replica: nn.Module) -> dict[str, Tensor]:
    """The copies that a replica has in place of parameters."""
    return replica.__dict__["_former_parameters"]


def replicated_parameters(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters of `wrapper` that it was not told to ignore."""
    return wrapper._module_parameters


def exclude_from_ddp(wrapper: DistributedDataParallel, names: list[str]) -> None:
    """While `wrapper` is being built: have it leave the buffers with these names alone."""
    wrapper.parameters_to_ignore.update(names)


def wrapper_in_lockstep() -> DistributedDataParallel | None:
    """The DDP wrapper now in its forward pass, if every rank must use all its parameters."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is None or wrapper.find_unused_parameters or wrapper.static_graph:
        return None
    return None if wrapper._join_config.enable else wrapper


def parameters_to_shard(module: nn.Module) -> list[str]:
    """While `fully_shard` runs: the names of the module's parameters that it does not ignore."""
    if "torch.distributed.fsdp" in sys.modules:
        for call in running_calls("torch.distributed._composable.contract", "wrapper"):
            if call.f_locals["func"].__name__ == "fully_shard":
                ignored = set(map(id, call.f_locals["kwargs"].get("ignored_params") or ()))
                return [name for name, p in module._parameters.items() if id(p) not in ignored]
    return []


def shard_behind(parameter: Tensor) -> Tensor | None:
    """The sharded parameter, if this is the copy that FSDP2 has gathered from it."""
    for group in _gathered_groups():
        for managed in group.fsdp_params:
            if getattr(managed, "_unsharded_param", None) is parameter:
                return managed.sharded_param
    return None


def reshard(model: nn.Module) -> None:
    """Give `model` its shards back, if FSDP2 has left it gathered copies after a forward pass."""
    groups = [group for group in _gathered_groups() if group._training_state.name == "IDLE"]
    modules = set(model.modules()) if groups else set()
    for group in groups:
        places = [managed._module_info for managed in group.fsdp_params]
        if any(owner in modules for at in places for owner in (at.module, *at.shared_modules)):
            group.reshard()


def _gathered_groups() -> Iterator["FSDPParamGroup"]:
    if "torch.distributed.fsdp" not in sys.modules:
        return
    try:
        from torch.distributed._composable_state import _module_state_mapping
        from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

        states = [reference() for reference in list(_module_state_mapping.values())]
        groups = [
            group
            for state in states
            if isinstance(state, FSDPState)
            # Older releases have one group at most.
            for group in (
                state._fsdp_param_groups
                if hasattr(state, "_fsdp_param_groups")
                else [state._fsdp_param_group]
            )
        ]
    except (ImportError, AttributeError):
        refuse_this_torch("a call after an FSDP2 forward pass may mask gathered copies, not shards")
    yield from (group for group in groups if group is not None and not group.is_sharded)
