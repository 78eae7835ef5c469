"""FSDP2: sharding gated, packed and sparse layers.

`fully_shard` has no hook, so it is recognised on the call stack in two places: when it first walks
the model, and when it assigns a shard. The first turns the frozen rest of a packed weight into a
parameter, for good.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import call_with_stored, transforms_of
from maskgrad.core.distributed import check_same_on_all_ranks, is_sharded, shard_groups
from maskgrad.core.sparse import storages_of


class FsdpSupport(nn.Module):
    """Prepares the layer's weights as `fully_shard` reaches them."""

    def named_modules(self, *arguments: object, **keywords: object) -> Iterator[object]:
        # This is its first call on any module, and the last chance to add a parameter.
        waiting = [pair for pair in storages_of(self).items() if pair[1].has_unsharded_rest]
        if waiting and not torch.compiler.is_compiling():
            sharded = _torch.parameters_to_shard(self)
            for name, storage in waiting:
                if name in sharded:
                    storage.before_sharding()
        return super().named_modules(*arguments, **keywords)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if isinstance(value, Tensor) and is_sharded(value):
            _compare_patterns(self, name, value)
            if name in transforms_of(self):
                _keep_shard_visible(self)
        super().__setattr__(name, value)


def _compare_patterns(module: nn.Module, name: str, shard: Tensor) -> None:
    """At the first shard of the values, check that all ranks have the same pattern."""
    storage = storages_of(module).get(name)
    if storage and not storage.is_sharded:
        for group in shard_groups(shard):
            label = f"{type(module).__name__}.{storage.weight_name(name)}"
            check_same_on_all_ranks([storage.pattern.data], group, shard.device, label)
        storage.is_sharded = True
        if not shard.is_meta:
            storage.follow_move(module, name)


def _keep_shard_visible(module: nn.Module) -> None:
    """After casts and loads FSDP2 fetches its shard as `module.weight`, which we would compute."""
    for call in _torch.running_calls("torch.distributed.fsdp._fully_shard._fsdp_param", "__init__"):
        managed = call.f_locals["self"]
        managed.reset_sharded_param = functools.partial(
            call_with_stored, module, managed.reset_sharded_param
        )
