"""What a model holds, under the names that a file uses."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from maskgrad import _torch
from maskgrad.core.distributed import local, replica_groups, shard_groups
from maskgrad.core.masks import frozen_statistics, has_statistics, masks_of
from maskgrad.core.selection import ParamRef, check_module, param_refs, unwrapped
from maskgrad.errors import MaskError
from maskgrad.gating import gate_of


class Inventory:
    """A model's parameters, and the rest of its `state_dict`.

    Names are those of the model unwrapped and unpacked, so that one file serves all its forms.

    Attributes:
        plain: From a name in the model to that in a file.
        names: Those of each parameter; a tied one has several.
        keys: For each name in a file, the key in `state`.
        others: The part of `keys` that is buffers and extra state.
    """

    def __init__(self, model: nn.Module, *, with_state: bool = True) -> None:
        check_module(model)
        self.model = model
        refs = param_refs(model)
        for ref in refs:
            if nn.parameter.is_lazy(ref.parameter):
                ref.check_maskable()
        paths = {ref: _paths(ref) for ref in refs}
        counts = Counter(unwrapped(path) for listed in paths.values() for path in listed)
        # A model's own child may be called `module`, and only then can two names become one.
        self.plain = str if max(counts.values(), default=1) > 1 else unwrapped
        self.names = {ref: list(map(self.plain, listed)) for ref, listed in paths.items()}
        if with_state:
            self.read_state()

    def read_state(self) -> None:
        """Set `state`, `keys` and `others`. This passes over all pruned and packed weights."""
        refs = self.names
        self.state = self.model.state_dict(keep_vars=True)
        self.keys = {self.plain(key): key for key in self.state}
        covered = {key for ref in refs for key in self._keys_covered_by(ref)}
        parameters = {id(ref.parameter) for ref in refs}
        self.others = {
            name: key
            for name, key in self.keys.items()
            if name not in covered and id(self.state[key]) not in parameters
        }

    def buffers(self) -> dict[str, Tensor]:
        """The model's buffers, by their names in a file."""
        found = self.model.named_buffers(remove_duplicate=False)
        return {self.plain(name): buffer for name, buffer in found}

    def unscaled_norms(self) -> dict[str, nn.Module]:
        """The layers with running statistics but no scale, by the name of their running mean."""
        return {
            self.plain(f"{path}.running_mean".lstrip(".")): module
            for path, module in self.model.named_modules()
            if has_statistics(module) and getattr(module, "weight", None) is None
        }

    def frozen_norms(self) -> list[str]:
        """Those of `unscaled_norms` whose statistics are frozen."""
        norms = self.unscaled_norms().items()
        return [name for name, norm in norms if frozen_statistics(norm) is not None]

    def groups(self, *, replicas: bool) -> list[ProcessGroup]:
        """The process groups that share the parameters, in the same order on all ranks."""
        found = [group for ref in self.names for group in shard_groups(ref.parameter)]
        found += replica_groups(self.model).values() if replicas else ()
        return list(dict.fromkeys(found))

    def _keys_covered_by(self, ref: ParamRef) -> Iterator[str]:
        keys = [
            key for _, name in ref.owners if ref.storage for key in ref.storage.state_keys(name)
        ]
        keys += ref.sparse.state_keys(ref.readers[0][1]) if ref.sparse else []
        for name in self.names[ref]:
            yield name
            yield from (sibling(name, key) for key in keys)


def sibling(name: str, ending: str) -> str:
    """The name of another item in the same module."""
    return "".join(name.rpartition(".")[:2]) + ending


def gate_name(ref: ParamRef) -> str | None:
    """The class of a parameter's gate, by which a file can tell that one is missing."""
    transform = gate_of(ref)
    return None if transform is None else type(transform.gate).__name__


def norms_of(ref: ParamRef) -> list[nn.Module]:
    """The layers with running statistics whose scale this is."""
    return [module for module, name in ref.readers if name == "weight" and has_statistics(module)]


def statistics_of(ref: ParamRef) -> Tensor | None:
    """The channels whose running statistics are frozen along with this scale, if any."""
    return next(map(frozen_statistics, norms_of(ref)), None)


def has_cleared_flag(ref: ParamRef) -> bool:
    """Whether it was this library that turned the parameter's `requires_grad` off."""
    masks = masks_of(ref)
    return masks is not None and masks.turned_off_grad and not ref.parameter.requires_grad


def check_has_values(tensor: Tensor, name: str) -> None:
    """Raise unless this is a dense tensor with data."""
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


def _paths(ref: ParamRef) -> list[str]:
    """The aliases of a parameter, without those that packing and sparse layers add."""
    read = {name for _, name in ref.readers}
    return [alias for alias in ref.aliases if alias.rpartition(".")[2] in read]
