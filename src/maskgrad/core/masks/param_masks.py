"""The masks of one parameter, and what they do to its gradient and its values."""

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded, local, placed_like
from maskgrad.core.masks import bits
from maskgrad.errors import MaskError, warn


class ParamMasks:
    """Which elements of a parameter are frozen and pruned. Pickles name this class.

    It does not refer to the parameter, so it makes no reference cycle and outlives a replacement.
    Its keep bits (see `bits`) are replaced and never edited, so copies can share them.
    """

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.keep_bits: dict[str, Tensor] = {}
        """Under "frozen" and "pruned", for the kinds in use."""
        self.turned_off_grad = False
        """Whether it was this library that turned `requires_grad` off."""
        self.sharded = False
        self._shards: dict[tuple[object, ...], Tensor] = {}
        self._clean_stamp: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_shards": {}, "_clean_stamp": None}

    def set_keep_bits(self, keep_bits: dict[str, Tensor]) -> None:
        """Replace the masks of all kinds."""
        self.keep_bits = keep_bits
        self._shards = {}

    def mask(self, kind: str) -> Tensor | None:
        """A new bool tensor of the elements of this kind, or None if there are none."""
        keep = self.keep_bits.get(kind)
        return None if keep is None else keep == 0

    def equals(self, other: "ParamMasks") -> bool:
        """Whether both hold the same elements in the same way."""
        return self is other or (
            self.keep_bits.keys() == other.keep_bits.keys()
            and all(
                torch.equal(keep, other.keep_bits[kind].to(keep.device))
                for kind, keep in self.keep_bits.items()
            )
        )

    def check_shape(self, tensor: Tensor) -> None:
        """Raise if the parameter, or its gradient, no longer has the shape of the masks."""
        if self.keep_bits and tensor.shape != self.shape:
            raise MaskError(
                f"{self.name}: has shape {tuple(tensor.shape)} now, but was masked with shape "
                f"{self.shape}. Resize before masking, or drop its module's masks with "
                "mg.bake and set new ones."
            )

    def keep_bits_for(self, kind: str, tensor: Tensor) -> Tensor:
        """The keep bits of this kind that line up with this rank's part of `tensor`."""
        keep = self.keep_bits[kind]
        if is_sharded(tensor):
            key = (kind, tensor.device_mesh, tensor.placements)
            if key not in self._shards:
                self._shards[key] = local(placed_like(keep, tensor))
            return self._shards[key]
        if keep.device != tensor.device:
            with torch.inference_mode(False):
                keep = keep.to(tensor.device)
            self.keep_bits = {**self.keep_bits, kind: keep}
        return keep

    def masked_gradient(self, gradient: Tensor) -> Tensor:
        """A copy of `gradient` with zeros at the frozen and pruned elements."""
        self.check_shape(gradient)
        if _torch.has_values(gradient):
            for kind in self.keep_bits:
                if is_sharded(gradient):
                    gradient = gradient.clone()
                    bits.zero_dropped_(local(gradient), self.keep_bits_for(kind, gradient))
                else:
                    gradient = bits.gradient_without_dropped(
                        gradient, self.keep_bits_for(kind, gradient)
                    )
        return gradient

    def mask_existing_gradient(self, parameter: Tensor) -> None:
        """Zero the frozen and pruned elements of `parameter.grad`."""
        gradient = parameter.grad
        if gradient is None or not _torch.has_values(gradient):
            return
        self.check_shape(gradient)
        if gradient.is_sparse or gradient.requires_grad:
            parameter.grad = self.masked_gradient(gradient)
        else:
            # In place, since DDP's buckets and flat optimizers alias `.grad`.
            for kind in self.keep_bits:
                bits.zero_dropped_(local(gradient), self.keep_bits_for(kind, gradient))

    def zero_pruned(self, parameter: Tensor) -> None:
        """Set the pruned elements to zero, without a word."""
        if "pruned" in self.keep_bits and _torch.has_values(values := local(parameter)):
            # Through `.data`, which leaves alone the version that a pending backward checks.
            bits.zero_dropped_(values.data, self.keep_bits_for("pruned", parameter))
            self._clean_stamp = _torch.write_stamp(values)

    def rezero(self, parameter: Tensor, *, thorough: bool) -> None:
        """Zero what has been written to pruned elements, and say so.

        A write through `.data` leaves no trace, so only a `thorough` look is sure to find it.
        """
        self.check_shape(parameter)
        if "pruned" not in self.keep_bits or not _torch.has_values(values := local(parameter)):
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
        keep = self.keep_bits_for("pruned", parameter)
        if bits.any_dropped(values, keep):
            count = bits.count_dropped(values, keep)
            self.zero_pruned(parameter)
            if count:
                warn(
                    f"{self.name}: values written to its pruned elements were discarded. That is "
                    "expected after initialising a pruned model. To keep them, as when merging an "
                    "adapter, call mg.unprune before the write."
                )

    def rezero_gathered(self, gathered: Tensor, shard: Tensor) -> None:
        """`rezero` FSDP2's copy and its source, from which the backward pass gathers again."""
        self.rezero(shard, thorough=True)
        if "pruned" in self.keep_bits:
            bits.zero_dropped_(local(gathered).data, self.keep_bits_for("pruned", gathered))


def warn_of_discarded(key: str, count: int) -> None:
    """Say that a checkpoint had `count` values where the model is pruned."""
    warn(
        f"{key}: load_state_dict discarded {count} non-zero values at pruned elements. Call "
        "mg.unprune first to keep them, or load with mg.rewind."
    )
