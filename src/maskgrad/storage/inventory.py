"""What a model holds, under the names that a file uses."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.anchor import hold_of
from maskgrad.core.distributed import local, replica_groups, shard_groups
from maskgrad.core.names import unwrapped
from maskgrad.core.slots import Slot, check_module, slots_of
from maskgrad.core.stages import stages_of
from maskgrad.errors import MaskError
from maskgrad.layers.sparse_layer import SparseLayer

_PACKED_ENDINGS = ("values", "positions")
_SPARSE_KEYS = ("positions", "dense_shape", "names")


class Inventory:
    """A model's parameters, and the rest of its `state_dict`.

    Names are those of the model unwrapped and unpacked, so that one file serves all its forms.

    Attributes:
        names: Those of each parameter; a tied one has several.
        keys: For each name in a file, the key in `state`.
        others: The part of `keys` that is buffers and extra state.
    """

    def __init__(self, model: nn.Module) -> None:
        check_module(model)
        self.model = model
        slots = slots_of(model)
        for slot in slots:
            if nn.parameter.is_lazy(slot.parameter):
                slot.check_maskable()
        self.state = model.state_dict(keep_vars=True)
        paths = {slot: _paths(slot) for slot in slots}
        counts = Counter(unwrapped(path) for listed in paths.values() for path in listed)
        # A model's own child may be called `module`, and only then can two names become one.
        self._plain = str if max(counts.values(), default=1) > 1 else unwrapped
        self.names = {slot: list(map(self._plain, listed)) for slot, listed in paths.items()}
        self.keys = {self._plain(key): key for key in self.state}
        covered = {key for slot in slots for key in self._keys_covered_by(slot)}
        parameters = {id(slot.parameter) for slot in slots}
        self.others = {
            name: key
            for name, key in self.keys.items()
            if name not in covered and id(self.state[key]) not in parameters
        }

    def sibling(self, slot: Slot, ending: str) -> str:
        """The name of another item in the module that holds `slot`."""
        return "".join(self.names[slot][0].rpartition(".")[:2]) + ending

    def groups(self, *, replicas: bool) -> list[Any]:
        """The process groups that share the parameters, in the same order on all ranks."""
        found = [group for slot in self.names for group in shard_groups(slot.parameter)]
        found += replica_groups(self.model).values() if replicas else ()
        return list(dict.fromkeys(found))

    def _keys_covered_by(self, slot: Slot) -> Iterator[str]:
        for name in self.names[slot]:
            yield name
            if slot.is_packed:
                yield from (f"{name}_{ending}" for ending in _PACKED_ENDINGS)
            if sparse_layer(slot) is not None:
                yield from (name.removesuffix("values") + key for key in _SPARSE_KEYS)


def sparse_layer(slot: Slot) -> Any:
    """The sparse layer whose `values` this is, if any."""
    module, name = slot.readers[0]
    return module if isinstance(module, SparseLayer) and name == "values" else None


def stored_shape(slot: Slot) -> tuple[int, ...]:
    """The shape of a parameter's masks and values in a file."""
    layer = sparse_layer(slot)
    if layer is not None:
        return (len(layer.pattern),)
    return slot.shape if slot.is_packed else tuple(slot.parameter.shape)


def stored_weight(slot: Slot) -> Tensor:
    """The weight as it is before gates: for a packed one, its dense form."""
    if not slot.is_packed:
        return slot.parameter.detach()
    module, name = slot.readers[0]
    with torch.no_grad():
        return stages_of(module)[name][0](module, slot.parameter)


def gate_of(slot: Slot) -> str | None:
    module, name = slot.readers[0]
    gates = [helper for stage in stages_of(module).get(name, ()) for helper in stage.helpers()]
    return type(gates[0]).__name__ if gates else None


def has_cleared_flag(parameter: Tensor) -> bool:
    hold = hold_of(parameter)
    return hold is not None and hold.cleared_flag and not parameter.requires_grad


def check_has_values(tensor: Tensor, name: str) -> None:
    if not _torch.has_values(local(tensor)):
        raise MaskError(
            f"{name}: is on the meta device, so it has no values. Call model.to_empty(device=...) "
            "or load the model onto a real device first."
        )
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise MaskError(
            f"{name}: is a sparse or quantized tensor, expected a dense one. Convert it, or use "
            'mg.save(only="masks") beside a checkpoint of another kind.'
        )


def _paths(slot: Slot) -> list[str]:
    """The aliases of a parameter, without those that packing and sparse layers add."""
    read = {name for _, name in slot.readers}
    return [alias for alias in slot.aliases if alias.rpartition(".")[2] in read]
