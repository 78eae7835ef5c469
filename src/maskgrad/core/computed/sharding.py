"""Getting a layer with a computed or sparse weight ready for FSDP2."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed.transforms import transforms_of
from maskgrad.core.distributed import check_same_on_all_ranks, is_sharded, shard_groups
from maskgrad.core.selection import storages_of
from maskgrad.errors import MaskError


def sharding_overrides(base: type[nn.Module]) -> dict[str, Callable[..., object]]:
    """A method for a subclass of `base` that lets transforms add to what `fully_shard` finds."""

    # The first thing that it asks of any module, since it then insists on the same names.
    def named_modules(module: nn.Module, *arguments: object, **keywords: object) -> object:
        if storages_of(module) and not torch.compiler.is_compiling():
            taken = _torch.parameters_to_shard(module)
            for name, (first, *_) in transforms_of(module).items():
                if first.stored_name(name) in taken:
                    first.before_sharding((module, name))
        return base.named_modules(module, *arguments, **keywords)  # type: ignore[arg-type]

    return {"named_modules": named_modules}


def note_sharding(module: nn.Module, name: str, value: object) -> None:
    """When FSDP2 first assigns a shard of the values: compare the pattern, which all ranks keep."""
    storage = storages_of(module).get(name)
    if storage and not storage.is_sharded and isinstance(value, Tensor) and is_sharded(value):
        for group in shard_groups(value):
            label = f"{type(module).__name__}.{storage.weight_name(name)}"
            check_same_on_all_ranks([storage.pattern.data], group, value.device, label)
        storage.is_sharded = True
        if not value.is_meta:
            storage.follow_move(module, name)


def refuse_tensor_parallel(module: nn.Module) -> None:
    """For an attribute that `distribute_module` reads before it changes anything."""
    if _torch.is_distributing() and (transforms_of(module) or storages_of(module)):
        raise MaskError(
            f"{type(module).__name__}: is gated, packed or sparse, and tensor parallelism cannot "
            "split it. Use mg.freeze and mg.prune on a plain layer, or use fully_shard."
        )
