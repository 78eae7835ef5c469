"""The masks of one parameter, and what they do to its gradient and its values."""

from typing import Any

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core import bits
from maskgrad.core.distributed import is_sharded, local, placed_like
from maskgrad.errors import MaskError, warn


class Hold:
    """Which elements of a parameter are held still.

    It does not refer to the parameter, so it makes no reference cycle and outlives a replacement.
    Its sieves are replaced and never edited, so copies of a hold can share them.
    """

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.sieves: dict[str, Tensor] = {}
        """Under "frozen" and "pruned", for the kinds in use."""
        self.cleared_flag = False
        """Whether it was this library that turned `requires_grad` off."""
        self.sharded = False
        self._shards: dict[tuple[Any, ...], Tensor] = {}
        self._clean_stamp: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_shards": {}, "_clean_stamp": None}

    def set_sieves(self, sieves: dict[str, Tensor]) -> None:
        self.sieves = sieves
        self._shards = {}

    def mask(self, kind: str) -> Tensor | None:
        sieve = self.sieves.get(kind)
        return None if sieve is None else sieve == 0

    def check_shape(self, tensor: Tensor) -> None:
        if self.sieves and tensor.shape != self.shape:
            raise MaskError(
                f"{self.name}: has shape {tuple(tensor.shape)} now, but was masked with shape "
                f"{self.shape}. Resize before masking, or drop its module's masks with "
                "mg.bake and set new ones."
            )

    def sieve_for(self, kind: str, tensor: Any) -> Tensor:
        """The sieve that lines up with this rank's part of `tensor`."""
        sieve = self.sieves[kind]
        if is_sharded(tensor):
            key = (kind, tensor.device_mesh, tensor.placements)
            if key not in self._shards:
                self._shards[key] = local(placed_like(sieve, tensor))
            return self._shards[key]
        if sieve.device != tensor.device:
            with torch.inference_mode(False):
                sieve = sieve.to(tensor.device)
            self.sieves = {**self.sieves, kind: sieve}
        return sieve

    def masked_gradient(self, gradient: Tensor) -> Tensor:
        self.check_shape(gradient)
        if _torch.has_values(gradient):
            for kind in self.sieves:
                if is_sharded(gradient):
                    gradient = gradient.clone()
                    bits.sift_(local(gradient), self.sieve_for(kind, gradient))
                else:
                    gradient = sifted_gradient(gradient, self.sieve_for(kind, gradient))
        return gradient

    def mask_existing_gradient(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or not _torch.has_values(gradient):
            return
        self.check_shape(gradient)
        if gradient.is_sparse or gradient.requires_grad:
            parameter.grad = self.masked_gradient(gradient)
        else:
            # In place, since DDP's buckets and flat optimizers alias `.grad`.
            for kind in self.sieves:
                bits.sift_(local(gradient), self.sieve_for(kind, gradient))

    def zero_pruned(self, parameter: Tensor) -> None:
        if "pruned" in self.sieves and _torch.has_values(values := local(parameter)):
            # Through `.data`, which leaves alone the version that a pending backward checks.
            bits.sift_(values.data, self.sieve_for("pruned", parameter))
            self._clean_stamp = _torch.write_stamp(values)

    def sweep(self, parameter: Tensor, *, thorough: bool) -> None:
        """Zero what has been written to pruned elements, and say so.

        A write through `.data` leaves no trace, so only a `thorough` sweep is sure to find it.
        """
        self.check_shape(parameter)
        if "pruned" not in self.sieves or not _torch.has_values(values := local(parameter)):
            return
        stamp = _torch.write_stamp(values)
        if stamp == self._clean_stamp:
            if not thorough:
                return
            if not values.is_cpu:
                # Looking would stall the host on the device in every forward pass.
                self.zero_pruned(parameter)
                return
        self._clean_stamp = stamp
        sieve = self.sieve_for("pruned", parameter)
        if bits.any_stopped(values, sieve):
            count = count_stopped(values, sieve)
            self.zero_pruned(parameter)
            if count:
                warn(
                    f"{self.name}: values written to its pruned elements were discarded. That is "
                    "expected after initialising a pruned model. To keep them, as when merging an "
                    "adapter, call mg.unprune before the write."
                )

    def sweep_gathered(self, gathered: Tensor, shard: Tensor) -> None:
        """Sweep FSDP2's copy and also its source, from which the backward pass gathers again."""
        self.sweep(shard, thorough=True)
        if "pruned" in self.sieves:
            bits.sift_(local(gathered).data, self.sieve_for("pruned", gathered))


def warn_of_discarded(key: str, count: int) -> None:
    warn(
        f"{key}: load_state_dict discarded {count} non-zero values at pruned elements. Call "
        "mg.unprune first to keep them, or load with mg.rewind."
    )


def count_stopped(values: Tensor, sieve: Tensor) -> int:
    """How many of the elements that the sieve stops are not zero."""
    return int((bits.sifted(values, ~sieve) != 0).sum())


def sifted_gradient(gradient: Tensor, sieve: Tensor) -> Tensor:
    """Like `bits.sifted`, for whatever autograd may pass: sparse, differentiable or batched."""
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        indices = gradient.indices()
        values = sifted_gradient(gradient.values(), sieve[tuple(indices)])
        return torch.sparse_coo_tensor(
            indices, values, gradient.shape, is_coalesced=True, check_invariants=False
        )
    if torch.is_grad_enabled() or type(gradient) is not Tensor or _torch.is_batched(gradient):
        return torch.where(sieve != 0, gradient, 0)
    return bits.sifted(gradient, sieve)
