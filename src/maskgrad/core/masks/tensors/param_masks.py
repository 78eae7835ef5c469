"""The masks of one parameter, and what they do to its gradient and its values."""

import copy
import weakref
from typing import TypeAlias

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import is_sharded, local, placed_like
from maskgrad.core.masks.tensors import bits, coding
from maskgrad.core.masks.tensors.clamping import Clamp
from maskgrad.core.masks.tensors.frozen_values import FrozenValues
from maskgrad.errors import MaskError, warn

StepId: TypeAlias = tuple[int, int]
"""The thread of a step, and the id of its optimizer."""
CodedMask: TypeAlias = tuple[tuple[int, ...], str, Tensor]
"""A mask's shape, the name of its coding, and its code."""

# Stands for whatever writes to a parameter without being an optimizer of it.
_OUTSIDE_STEP: StepId = (0, 0)

# Some layers, such as LSTM, ask for a writable pointer in each call. Stop watching those.
_MAX_FALSE_ALARMS = 3


class ParamMasks:
    """Which elements of a parameter are frozen, pruned and bounded. Pickles name this class.

    It does not refer to the parameter, so it makes no reference cycle and outlives a replacement.
    On the CPU its keep bits (see `bits`) are replaced and never edited, so copies can share them.
    """

    clamp: Clamp | None = None
    """Present if the parameter has bounds."""

    # These belong to one tensor in one process, so a copy starts without them.
    _clean_stamp: tuple[int, int] | None = None
    _device_memory: "weakref.ref[torch.UntypedStorage] | None" = None
    _watcher: object = None
    _false_alarms = 0
    _saved: FrozenValues | None = None
    _coded: CodedMask | None = None
    _incoming: Tensor | None = None
    _clamped_stamp: tuple[int, int] | None = None
    _has_optimizer = False
    _steps: frozenset[StepId] = frozenset()

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.keep_bits: dict[str, Tensor] = {}
        """Under "frozen" and "pruned", for the kinds in use."""
        self.turned_off_grad = False
        """Whether it was this library that turned `requires_grad` off."""
        self.sharded = False
        self._shards: dict[tuple[object, ...], Tensor] = {}

    def __getstate__(self) -> dict[str, object]:
        lasting = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        own = {kind: keep if keep.is_cpu else keep.clone() for kind, keep in self.keep_bits.items()}
        return {**lasting, "keep_bits": own, "_shards": {}}

    @property
    def has_elements(self) -> bool:
        """Whether any single element is frozen, pruned or bounded."""
        return bool(self.keep_bits or self.clamp)

    @property
    def is_idle(self) -> bool:
        """Whether it holds nothing, so that it can be detached from the parameter."""
        return not (self.has_elements or self.turned_off_grad or self._incoming is not None)

    def set_keep_bits(self, keep_bits: dict[str, Tensor]) -> None:
        """Replace the masks of all kinds."""
        for kind, new in keep_bits.items():
            old = self.keep_bits.get(kind)
            if (
                old is not None
                and not old.is_cpu
                and (old.shape, old.device) == (new.shape, new.device)
            ):
                # In the same memory for a captured CUDA graph, but a new object for DDP's check.
                keep_bits = {**keep_bits, kind: old.copy_(new).detach()}
        self.keep_bits = keep_bits
        self._shards = {}
        self._saved = self._watcher = self._coded = None

    def coded_pruned(self) -> CodedMask | None:
        """The pruned elements in at most a bit each. It is kept for the next `state_dict`."""
        if self._coded is None and "pruned" in self.keep_bits:
            self._coded = (self.shape, *coding.encode_mask(self.keep_bits["pruned"] == 0))
        return self._coded

    def begin_load(self, keep: Tensor | None, *, moves: bool) -> None:
        """Take these keep bits for the pruned elements, as a checkpoint is about to be loaded.

        If the load `moves` the masks to another pattern, the bits wait for the next `rezero`.
        """
        others = {kind: own for kind, own in self.keep_bits.items() if kind != "pruned"}
        own = self.keep_bits.get("pruned")
        if keep is None or moves:
            self.set_keep_bits(others)
            self._incoming = keep
        elif own is None or not own.equal(keep.to(own.device)):
            self.set_keep_bits({**others, "pruned": keep})

    def cancel_load(self, parameter: Tensor) -> None:
        """After a load that raised: drop the bits that wait, and keep `rezero` from warning."""
        self._incoming = None
        self.zero_pruned(parameter)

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
        if self.has_elements and tensor.shape != self.shape:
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

    def leave_device_with(self, parameter: Tensor) -> None:
        """Go back to the CPU when the parameter's memory is freed: `.cpu()` runs no hook."""
        values = local(parameter)
        if not (values.is_cpu or self.sharded) and _torch.has_values(values) and self.has_elements:
            storage = values.untyped_storage()
            if self._device_memory is None or self._device_memory() is not storage:
                leave = weakref.WeakMethod(self._leave_device)
                self._device_memory = weakref.ref(storage, lambda _: (alive := leave()) and alive())

    def _leave_device(self) -> None:
        with torch.inference_mode(False):
            self.keep_bits = {kind: keep.cpu() for kind, keep in self.keep_bits.items()}
        self.clamp = copy.copy(self.clamp)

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
        """Set the pruned elements to zero, with no warning."""
        if "pruned" in self.keep_bits and _torch.has_values(values := local(parameter)):
            # Through `.data`, which leaves alone the version that a pending backward checks.
            bits.zero_dropped_(values.data, self.keep_bits_for("pruned", parameter))
            self._clean_stamp = _torch.write_stamp(values)

    def clamp_trainable(self, parameter: Tensor) -> None:
        """Bring the trainable elements within their bounds, outside a step."""
        if self.clamp and parameter.requires_grad and _torch.has_values(values := local(parameter)):
            clamped = values.clone()
            self.clamp.apply(parameter, clamped)
            for kind in self.keep_bits:
                clamped = torch.where(self.keep_bits_for(kind, parameter) == 0, values, clamped)
            # Only a real change should fail a pending backward pass.
            if not (values.is_cpu and torch.equal(values, clamped)):
                values.copy_(clamped)
            self._clamped_stamp = _torch.write_stamp(values)

    def clamp_if_written(self, parameter: Tensor) -> None:
        """Clamp what was written outside a step, as by a schedule-free optimizer's `eval()`."""
        values = local(parameter)
        if self._steps or not _torch.has_values(values):
            return
        if self._clamped_stamp != _torch.write_stamp(values):
            self.clamp_trainable(parameter)

    def rezero(self, parameter: Tensor, *, thorough: bool, watch: bool = False) -> None:
        """Zero what has been written to pruned elements, and warn of it.

        A write through `.data` leaves the version alone, so only a `thorough` look finds it.
        With `watch`, the next call reads nothing unless something has written meanwhile.
        """
        self.check_shape(parameter)
        self.recover(parameter)
        if self._incoming is not None:
            self.set_keep_bits({**self.keep_bits, "pruned": self._incoming})
            self._incoming = None
        self.leave_device_with(parameter)
        if "pruned" not in self.keep_bits or not _torch.has_values(values := local(parameter)):
            return
        stamp = _torch.write_stamp(values)
        if stamp == self._clean_stamp:
            if not thorough or _torch.is_unwritten(values, self._watcher):
                return
            if not values.is_cpu:
                # Looking would stall the host on the device in every forward pass.
                self.zero_pruned(parameter)
                return
            self._false_alarms += self._watcher is not None
        else:
            self._false_alarms = 0
        self._clean_stamp, self._watcher = stamp, None
        keep = self.keep_bits_for("pruned", parameter)
        count = 0
        if bits.any_dropped(values, keep):
            count, self._false_alarms = bits.count_dropped(values, keep), 0
            self.zero_pruned(parameter)
        if watch and self._false_alarms < _MAX_FALSE_ALARMS:
            self._watcher = watcher if _torch.watch_writes(values, watcher := object()) else None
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

    def save_frozen(self, parameter: Tensor) -> FrozenValues | None:
        """The frozen values from before the steps under way, which all of them share."""
        if self._saved is None:
            values = local(parameter)
            if not parameter.requires_grad:
                keep = values.new_zeros((), dtype=torch.int8).expand(values.shape)
            elif "frozen" in self.keep_bits:
                keep = self.keep_bits_for("frozen", parameter)
            else:
                return None
            saved = FrozenValues(parameter, keep)
            # Another thread may have been quicker, and have moved the values since.
            self._saved = self._saved or saved
        return self._saved

    def drop_outdated(self, parameter: Tensor) -> None:
        """Forget frozen values that were kept between steps, if the user has written since."""
        saved = None if self._steps else self._saved
        if saved and (saved.is_outdated(parameter) or not in_shared_memory(parameter)):
            self._saved = None

    def note_gradient(self) -> None:
        """A parameter that gets gradients but has no optimizer may be updated from a copy."""
        if not self._has_optimizer and self.has_elements:
            state.without_optimizer.add(self)

    def note_optimizer(self) -> None:
        """An optimizer holds the parameter itself, so other writes are the user's own."""
        if not self._has_optimizer:
            self._has_optimizer = True
            state.without_optimizer.discard(self)
            if self._steps == {_OUTSIDE_STEP}:
                self._steps, self._saved = frozenset(), None

    def hold_until_next_use(self, parameter: Tensor) -> None:
        """Save the frozen values, so that the next `recover` undoes a write that is due."""
        if _torch.has_values(local(parameter)):
            self.begin_step(parameter, _OUTSIDE_STEP)
            self.save_frozen(parameter)

    def begin_step(self, parameter: Tensor, step: StepId) -> None:
        """Note that an optimizer is about to move `parameter`."""
        self.drop_outdated(parameter)
        self._steps |= {step}

    def end_step(self, parameter: Tensor, step: StepId) -> None:
        """Note that the step is over, and drop the saved values, so that a user's write stays."""
        self._steps -= {step}
        if self.clamp:
            self._clamped_stamp = _torch.write_stamp(local(parameter))
        # In shared memory, a new copy could catch another process in the middle of its step.
        if not self._steps and not in_shared_memory(parameter):
            self._saved = None

    @property
    def is_in_step(self) -> bool:
        """Whether a step has begun and not ended, so that held elements may be off."""
        return bool(self._steps)

    def recover(self, parameter: Tensor, ended: StepId | None = None) -> None:
        """Put held elements back after a step that ran no hook at its end, or `ended` so.

        That is a step that raised, or the write that `hold_until_next_use` has waited for.
        """
        # Copies are written back only after the last of their optimizers has stepped.
        if not self._steps or (self._steps == {_OUTSIDE_STEP} and _torch.running_steps()):
            return
        was_interrupted = self._steps != {_OUTSIDE_STEP}
        self._steps = frozenset(
            (thread, optimizer)
            for thread, optimizer in self._steps - {ended}
            if optimizer in map(id, _torch.running_steps(thread))
        )
        if not self._steps and parameter.shape == self.shape:
            with torch.inference_mode(False), torch.no_grad():
                self.zero_pruned(parameter)
                self.clamp_trainable(parameter)
                saved, self._saved = self._saved, None
                is_large = saved.restore_after_cast(parameter) if saved else None
            if was_interrupted and is_large:
                warn(
                    f"{self.name}: a step was interrupted, and its frozen elements are back at "
                    "their earlier values. If you have written to them since, write again."
                )


def in_shared_memory(parameter: Tensor) -> bool:
    """Whether other processes may step it too, as in Hogwild."""
    values = local(parameter)
    return values.is_cpu and values.is_shared()
