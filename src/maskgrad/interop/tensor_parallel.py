"""Tensor parallelism cannot split a gated, packed or sparse layer, and is told so."""

from torch import nn

from maskgrad.errors import MaskError


class _RaisesWhenTested:
    def __bool__(self) -> bool:
        raise MaskError(
            "The layer is gated, packed or sparse, and tensor parallelism cannot split it. Use "
            "mg.freeze and mg.prune on a plain layer, or use fully_shard."
        )


class TensorParallelRefusal(nn.Module):
    """`distribute_module`, and so `parallelize_module`, tests this flag before any change."""

    _distribute_module_applied = _RaisesWhenTested()
