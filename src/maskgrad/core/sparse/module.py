"""The base class that takes a module's sparse weights through `.to()` and checkpoints."""

from typing import cast

from torch import Tensor, nn

from maskgrad.core.sparse.storage import storages_of
from maskgrad.errors import MaskError


class SparseModule(nn.Module):
    """A sparse layer, or a module with packed weights."""

    def __delattr__(self, name: str) -> None:
        if name in storages_of(self):
            raise MaskError(
                f"{type(self).__name__}.{name}: cannot be removed or parametrized, since a pattern "
                "refers to it. Call mg.unpack or to_dense() first, or scale it with a gate."
            )
        super().__delattr__(name)

    def _apply(self, *arguments: object, **keywords: object) -> nn.Module:
        super()._apply(*arguments, **keywords)
        for name, storage in storages_of(self).items():
            storage.follow_move(self, name)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, storage in storages_of(self).items():
            storage.save((self, name), destination, prefix)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, object],
        *arguments: object,
    ) -> None:
        assign = bool(local_metadata.get("assign_to_params_buffers"))
        # All are checked before any is loaded, so that an error leaves the module unchanged.
        loaders = [
            storage.prepare_load((self, name), state_dict, prefix)
            for name, storage in storages_of(self).items()
        ]
        missing_keys = cast(list[str], arguments[1])
        for load in loaders:
            missing_keys.extend(load(assign))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)
