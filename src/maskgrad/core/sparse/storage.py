"""Where the values of a 1-D parameter lie in a dense weight, for sparse and packed layers alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.sparse.pattern_tensor import AVERAGING_REMEDY, as_pattern_tensor, weight_behind
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern

Owner: TypeAlias = tuple[nn.Module, str]
"""A module, and its name for a parameter or weight. A tied one has several owners."""

_STORAGES = "_maskgrad_storages"


class Masks(NamedTuple):
    """Bool tensors shaped like one parameter. No element is True in both.

    >>> import torch, maskgrad as mg
    >>> layer = mg.prune(torch.nn.Linear(3, 1), {"weight": mg.at[:, 0]})
    >>> masks: mg.Masks = mg.masks(layer)["weight"]
    >>> masks.pruned
    tensor([[ True, False, False]])
    """

    frozen: Tensor
    pruned: Tensor


class SparseStorage:
    """The pattern of a 1-D parameter, whose values are in the weight's row-major order.

    The pattern's memory is also the buffer `<weight>_pattern` of each module that holds the
    parameter. The defaults here are those of a sparse layer, which computes with the values and
    has masks shaped like them. A packed weight overrides what differs.

    Attributes:
        shape: The shape of the dense weight.
        axis_names: The names along each of its axes, if it has any.
        is_rewired: Whether a schedule changes the pattern during training.
        is_sharded: Whether FSDP2 has sharded the values. Each rank keeps the whole pattern.
    """

    kind = "sparse"
    has_fixed_masks = False
    is_rewired = False
    is_sharded = False
    axis_names: tuple[Sequence[str | int] | None, ...] | None = None

    def __init__(self, shape: tuple[int, ...], pattern: Pattern) -> None:
        self.shape = shape
        self.pattern = pattern

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """The shape of the masks, and of the tensor that the module computes with."""
        return (len(self.pattern),)

    def read(self, module: nn.Module, name: str, values: Tensor) -> Tensor:
        """The tensor that `module` computes with, given the values of its parameter `name`."""
        return values

    def dtype(self, owner: Owner) -> torch.dtype:
        """The dtype of that tensor, which may be narrower than the values'."""
        return getattr(*owner).dtype

    def attribute(self, name: str) -> str:
        """The attribute under which a module reads that tensor."""
        return name

    def weight_name(self, name: str) -> str:
        """What users call the dense weight."""
        return "weight"

    def buffer_names(self, name: str) -> list[str]:
        """The buffers that it adds to the module, the pattern first."""
        return [f"{self.weight_name(name)}_pattern"]

    def state_keys(self, name: str) -> list[str]:
        """All keys that a `state_dict` may have for the parameter `name`, that one included."""
        raise NotImplementedError

    def added_keys(self, name: str) -> list[str]:
        """The keys that `save` adds."""
        raise NotImplementedError

    def save(self, owner: Owner, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Add the pattern to a `state_dict`, which has the values already."""
        raise NotImplementedError

    def prepare_load(
        self, owner: Owner, state_dict: dict[str, Tensor], prefix: str
    ) -> Callable[[bool], list[str]]:
        """Check a `state_dict` and change nothing.

        Returns a function of torch's `assign` that loads all but the values, which it leaves in
        `state_dict` for torch, and returns the missing keys.
        """
        raise NotImplementedError

    @property
    def has_unsharded_rest(self) -> bool:
        """Whether it keeps elements in a buffer, which FSDP2 would not shard."""
        return False

    def before_sharding(self) -> None:
        """Turn that buffer into a parameter."""

    def fixed_masks(self) -> Masks:
        """The masks that are built into the storage, if it `has_fixed_masks`."""
        raise NotImplementedError

    def fingerprint(self) -> Sequence[Tensor]:
        """Tensors that must be equal on all ranks."""
        return [self.pattern.data]

    def synchronize(self, owner: Owner, group: ProcessGroup) -> None:
        """Broadcast the rest of the weight from rank 0, as DDP does with parameters."""

    def owners(self) -> list[Owner]:
        """Every module that holds the parameter, also outside the target of a call."""
        return [
            (module, name)
            for module in list(state.users.get(self, ()))
            for name, storage in storages_of(module).items()
            if storage is self
        ]

    def attach(self, module: nn.Module, name: str) -> None:
        """Become the storage of the parameter `name`, also in a module that was just copied."""
        module.__dict__[_STORAGES] = {**storages_of(module), name: self}
        state.add_user(self, module)
        parameter = _torch.own_parameters(module).get(name)
        device = torch.device("cpu") if parameter is None else parameter.device
        self._register_buffer(module, name, device)

    def detach(self, module: nn.Module, name: str) -> None:
        """Undo `attach`."""
        others = {key: storage for key, storage in storages_of(module).items() if key != name}
        del module.__dict__[_STORAGES]
        if others:
            module.__dict__[_STORAGES] = others
        for buffer in self.buffer_names(name):
            _torch.set_buffer(module, buffer, None)

    def follow_move(self, module: nn.Module, name: str) -> None:
        """Move the pattern to where `.to()` or `to_empty()` has put its buffer."""
        buffer = module.get_buffer(self.buffer_names(name)[0])
        self._register_buffer(module, name, buffer.device)

    def set_pattern(self, pattern: Pattern) -> None:
        """Take a pattern of the same size. Moving the values is the caller's part."""
        self.pattern = pattern
        for owner in self.owners():
            self.follow_move(*owner)

    def adopt_copied(self, pattern: Pattern) -> None:
        """Take a pattern that a tool has copied in, and leave the values to that tool."""
        raise NotImplementedError

    def pattern_in(self, module: nn.Module, name: str) -> Pattern:
        """The pattern that `module` computes with: its own, unless a tool has replaced the buffer.

        A buffer from `functional_call` applies to that call only. Any other becomes the pattern.
        """
        if torch.compiler.is_compiling():
            return self.pattern
        buffer = _torch.own_buffers(module).get(self.weight_name(name) + "_pattern")
        if buffer is None or buffer.__dict__.get("pattern") is self.pattern:
            return self.pattern
        if _torch.is_replica(module):
            return self.pattern
        with _torch.outside_transforms(), _torch.without_subclass_dispatch():
            data = _torch.without_wrappers(buffer)
            if not _torch.has_values(data) or torch.jit.is_tracing():
                return self.pattern
            if data.ndim > 1:
                data = _common_row(data.flatten(0, -2), self.buffer_names(name)[0])
            if _torch.in_functional_call():
                return self.pattern if self._has_data(data) else self._as_pattern(data)
            if not self._has_data(data):
                self.adopt_copied(self._as_pattern(data))
            self.attach(module, name)
        return self.pattern

    def sources(self, pattern: Pattern) -> Tensor:
        """For each entry of a pattern of the same size, its place in the current one, or -1."""
        old, new = self.pattern.positions, pattern.positions
        places = torch.searchsorted(old, new).clamp_(max=len(old) - 1)
        return places.masked_fill_(old[places] != new, -1)

    def to_dense(self, values: Tensor) -> Tensor:
        """A new, differentiable tensor of the dense shape, with zeros where nothing is stored."""
        return self.pattern.to_dense(values).view(self.shape)

    def _register_buffer(self, module: nn.Module, name: str, device: torch.device) -> None:
        self.pattern, key = self.pattern.to(device), self.buffer_names(name)[0]
        with torch.inference_mode(False):
            data = self.pattern.data.to(device)
            buffer = as_pattern_tensor(data, key, self._on_buffer_copy, is_buffer=True)
        # So that `pattern_in` recognises the buffer without comparing its elements.
        buffer.__dict__["pattern"] = self.pattern
        # It is not persistent, since a `state_dict` has the positions, whose format is stable.
        _torch.set_buffer(module, key, buffer)

    def _on_buffer_copy(self, data: Tensor) -> None:
        source = weight_behind(data)
        if isinstance(source, SparseStorage) and not self._has_values_of(source):
            raise MaskError(
                "The pattern of a sparse weight was copied into one that does not have its "
                f"values. Copy the parameters first, or use load_state_dict. {AVERAGING_REMEDY}"
            )
        self.adopt_copied(self._as_pattern(data))

    def _as_pattern(self, data: Tensor) -> Pattern:
        return Pattern.from_data(data.to("cpu", copy=True).as_subclass(Tensor), self.pattern.shape)

    def _has_data(self, data: Tensor) -> bool:
        return self.pattern.data.equal(data.to(self.pattern.data.device))

    def _has_values_of(self, other: "SparseStorage") -> bool:
        own, theirs = (
            _torch.own_parameters(module).get(name)
            for storage in (self, other)
            for module, name in storage.owners()[:1]
        )
        return own is None or theirs is None or own.equal(theirs.to(own))


def _common_row(stacked: Tensor, name: str) -> Tensor:
    if not stacked.equal(stacked[:1].expand_as(stacked)):
        raise MaskError(
            f"{name}: vmap got layers with different connections, expected one pattern for all. "
            "Call them one by one, or prune dense layers."
        )
    return stacked[0]


def storages_of(module: nn.Module) -> dict[str, SparseStorage]:
    """The storage of each of the module's own parameters that has one."""
    return getattr(module, _STORAGES) if _STORAGES in module.__dict__ else {}


def storage_buffers(module: nn.Module) -> list[str]:
    """The names of the buffers that storages have added to this module."""
    pairs = storages_of(module).items()
    return [buffer for name, storage in pairs for buffer in storage.buffer_names(name)]


def moved(values: Tensor, sources: Tensor) -> Tensor:
    """The values in the order of a new pattern, with zeros at its new entries."""
    sources = sources.to(values.device)
    return values[sources].masked_fill_(sources < 0, 0)
