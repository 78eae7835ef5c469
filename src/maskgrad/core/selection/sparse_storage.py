"""Where the values of a 1-D parameter lie in a dense weight, for sparse and packed layers alike."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.selection.elements import AxisNames
from maskgrad.core.selection.indexing import Shape
from maskgrad.core.selection.pattern_buffer import MIXED_CONNECTIONS, as_pattern_buffer, watcher_of
from maskgrad.errors import MaskError, warn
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

    Each module that holds the parameter shows the pattern to torch as a buffer. The defaults are
    those of a sparse layer, which computes with the values and has masks shaped like them. A
    packed weight overrides what differs.

    Attributes:
        shape: That of the dense weight.
        axis_names: The names along each of its axes, if it has any.
        is_rewired: Whether a schedule moves a packed weight's pattern. Then a checkpoint may bring
            another one, which otherwise is a mistake.
        is_sharded: Whether FSDP2 has sharded the values. Each rank keeps the whole pattern.
    """

    kind = "sparse"
    has_fixed_masks = False
    is_rewired = False
    is_sharded = False
    axis_names: AxisNames | None = None

    def __init__(self, shape: Shape, pattern: Pattern) -> None:
        self.shape = shape
        self.pattern = pattern

    @property
    def mask_shape(self) -> Shape:
        """The shape of the masks, and of the tensor that the module computes with."""
        return (len(self.pattern),)

    def read(self, module: nn.Module, name: str, values: Tensor) -> Tensor:
        """The tensor that `module` computes with, given the values of its parameter `name`."""
        return values

    def attribute(self, name: str) -> str:
        """The attribute under which a module reads that tensor."""
        return name

    def weight_name(self, name: str) -> str:
        """What users call the dense weight."""
        return "weight"

    def state_keys(self, name: str) -> list[str]:
        """The keys that this storage may put into the module's `state_dict`."""
        return [name, "positions", "dense_shape", "names"]

    def buffer_names(self, name: str) -> list[str]:
        """The buffers that it adds to the module, the pattern first."""
        return [f"{self.weight_name(name)}_pattern"]

    def fixed_masks(self) -> Masks:
        """The masks that are built into the storage, if it `has_fixed_masks`."""
        raise NotImplementedError

    def fingerprint(self) -> Sequence[Tensor]:
        """Tensors that must be equal on all ranks."""
        return [self.pattern.data]

    def synchronize(self, owner: Owner, group: ProcessGroup) -> None:
        """Take what else rank 0 has, as DDP does for parameters when it wraps a model."""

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
        self._show_pattern(
            module, name, torch.device("cpu") if parameter is None else parameter.device
        )

    def detach(self, module: nn.Module, name: str) -> None:
        """Undo `attach`."""
        others = {key: storage for key, storage in storages_of(module).items() if key != name}
        del module.__dict__[_STORAGES]
        if others:
            module.__dict__[_STORAGES] = others
        for buffer in self.buffer_names(name):
            _torch.set_buffer(module, buffer, None)

    def follow_move(self, module: nn.Module, name: str) -> None:
        """After `.to()` and its like, which would cast the pattern or leave it empty."""
        buffer = module.get_buffer(self.buffer_names(name)[0])
        self._show_pattern(module, name, buffer.device)

    def set_pattern(self, pattern: Pattern) -> None:
        """Take a pattern of the same size. Moving the values is the caller's part."""
        self.pattern = pattern
        for owner in self.owners():
            self.follow_move(*owner)

    def take_copied(self, pattern: Pattern) -> None:
        """Take a pattern that a tool has copied in. The tool copies the values, before or after."""
        raise NotImplementedError

    def take_positions(self, positions: Tensor) -> None:
        """The same for the form that a `state_dict` has."""
        self.take_copied(Pattern(positions, self.pattern.shape))

    def pattern_in(self, module: nn.Module, name: str) -> Pattern:
        """The pattern that `module` computes with: its own, unless a tool has replaced the buffer.

        A replacement by `functional_call` serves for that call, and any other for good.
        """
        if torch.compiler.is_compiling():
            return self.pattern
        buffer = _torch.own_buffers(module).get(self.weight_name(name) + "_pattern")
        if buffer is None or buffer.__dict__.get("shows") is self.pattern:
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
                self.take_copied(self._as_pattern(data))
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

    def _show_pattern(self, module: nn.Module, name: str, device: torch.device) -> None:
        self.pattern = self.pattern.to(device)
        with torch.inference_mode(False):
            buffer = as_pattern_buffer(self.pattern.data.to(device), self._take_data)
        buffer.__dict__["shows"] = self.pattern
        # Not persistent, since a `state_dict` has its own, stable form of the pattern.
        _torch.set_buffer(module, self.buffer_names(name)[0], buffer)

    def _take_data(self, data: Tensor) -> None:
        source = watcher_of(data)
        self.take_copied(self._as_pattern(data))
        if isinstance(source, SparseStorage) and not self._has_values_of(source):
            warn(
                "A sparse layer has taken the connections of another whose values it does not "
                f"have. If it keeps their average: {MIXED_CONNECTIONS}"
            )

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
