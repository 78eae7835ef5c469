"""The sparse weight of sparse layers and packed modules alike, with its checkpoint code."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded, local, placed_like, whole
from maskgrad.core.masks import (
    adopt_copied,
    adopt_pattern,
    checked_sources,
    hook_loads,
    is_rewinding,
)
from maskgrad.core.selection import ParamRef, param_refs
from maskgrad.core.sparse import Owner, SparseStorage, as_pattern_tensor
from maskgrad.errors import MaskError
from maskgrad.interop import is_placeholder
from maskgrad.kernels import Pattern
from maskgrad.layers.saved_names import encode_names, merge_names


class Keys(NamedTuple):
    """The keys of one sparse weight in its module's `state_dict`. None where it has no such key."""

    values: str
    positions: str
    dense: str | None = None
    shape: str | None = None
    names: str | None = None
    rewired: str | None = None


LAYER_KEYS = Keys("values", "positions", shape="dense_shape", names="names")


def packed_keys(weight: str) -> Keys:
    """The keys of a packed weight with this name."""
    return Keys(f"{weight}_values", f"{weight}_positions", weight, rewired=f"{weight}_rewired")


class SparseWeight(SparseStorage):
    """A pattern whose values are a module's 1-D parameter. Pickles name this class.

    A sparse layer uses it as it is, and `PackedWeight` adds the elements that stay fixed. Either
    loads the other's checkpoints, and takes over a checkpoint's pattern if that has as many entries
    and changes no frozen element.
    """

    def keys(self, name: str) -> Keys:
        """The keys that it is saved under, if its parameter is called `name`."""
        return LAYER_KEYS

    def state_keys(self, name: str) -> list[str]:
        return [key for key in self.keys(name) if key]

    def added_keys(self, name: str) -> list[str]:
        keys = self.keys(name)
        names = keys.names if any(each is not None for each in self.axis_names or ()) else None
        return [
            key
            for key in (keys.positions, keys.shape, names, self.is_rewired and keys.rewired)
            if key
        ]

    def save(self, owner: Owner, state_dict: dict[str, Tensor], prefix: str) -> None:
        def add(key: str, entry: Tensor, on_copy: Callable[[Tensor], None]) -> None:
            state_dict[prefix + key] = as_pattern_tensor(entry, prefix + key, on_copy)

        keys = self.keys(owner[1])
        add(keys.positions, self.pattern_in(*owner).positions, self._on_positions_copy)
        if keys.shape:
            add(keys.shape, torch.tensor(self.shape, device="cpu"), self._check_shape)
        if keys.names and self.axis_names and keys.names in self.added_keys(owner[1]):
            add(keys.names, encode_names(self.axis_names), self._on_names_copy)
        if keys.rewired and self.is_rewired:
            # Only the key matters. A float survives code that averages a `state_dict`.
            state_dict[prefix + keys.rewired] = torch.ones((), device="cpu")

    def prepare_load(
        self, owner: Owner, state_dict: dict[str, Tensor], prefix: str
    ) -> Callable[[bool], list[str]]:
        own, keys = self.keys(owner[1]), self._keys_in(owner, state_dict, prefix)
        found = {
            field: state_dict[prefix + key]
            for field, key in keys._asdict().items()
            if key and prefix + key in state_dict and not is_placeholder(state_dict[prefix + key])
        }
        if "dense" in found and is_placeholder(state_dict.get(prefix + keys.positions)):
            found.pop("values", None)  # `set_model_state_dict` has filled in the model's own.
        present = {getattr(own, field) for field in found} | {
            own.rewired,
            *_torch.own_parameters(owner[0]),
        }
        if keys != own or ("dense" in found and "values" not in found):
            present |= {own.positions, own.shape}
        missing = [prefix + key for key in self.added_keys(owner[1]) if key not in present]

        # Names before the shape, since their error says which input or output differs.
        names = self.axis_names
        if "names" in found and own.names and len(self.shape) == 2:
            names = merge_names(names, found["names"], self.shape, f"{prefix}{keys.names}")
        if "shape" in found:
            self._check_shape(found["shape"], f"{prefix}{keys.shape}")
        pattern = self._saved_pattern(found.get("positions"), prefix + keys.positions)
        values, dense = found.get("values"), found.get("dense")
        if pattern is not self.pattern and self.has_fixed_masks and is_rewinding():
            # Rewinding keeps the model's masks, and those of a packed weight are its pattern.
            _check_entry(values, (len(pattern),), prefix + keys.values)
            values = self.pattern.gather(pattern.to_dense(whole(found["values"].detach())))
            pattern = self.pattern
        if pattern is not self.pattern:
            self.check_pattern(pattern, prefix + keys.positions)
            _check_parameters_fit(owner, state_dict, prefix, {own.values: keys.values})
        if "values" in found:
            _check_entry(values, (len(pattern),), prefix + keys.values)
        if "dense" in found:
            _check_entry(dense, self.shape, f"{prefix}{keys.dense}")
            self._check_zero_where_pruned(found["dense"], pattern, f"{prefix}{keys.dense}")

        def load(assign: bool) -> list[str]:
            # Torch gives each module a copy of the dict, and calls what is left in it unexpected.
            for key in {*keys, *own} - {None}:
                if key not in _torch.own_parameters(owner[0]) or key == own.values:
                    state_dict.pop(f"{prefix}{key}", None)
            if pattern is not self.pattern:
                had_hook = _torch.has_load_hook(owner[0])
                adopt_pattern(self.values_ref(), pattern, self.sources(pattern))
                if had_hook:
                    # It went if all masked connections did, but has yet to load the new masks.
                    hook_loads(owner[0])
            self.axis_names = names
            self.is_rewired |= "rewired" in found
            new_values = values
            if new_values is None and dense is not None:
                new_values = pattern.gather(whole(dense.detach()))
            if new_values is not None:
                like = _torch.own_parameters(owner[0]).get(own.values)
                state_dict[prefix + own.values] = sharded_like(new_values, like)
            self.load_fixed(owner, dense, state_dict, prefix, assign)
            return missing

        return load

    def load_fixed(
        self,
        owner: Owner,
        dense: Tensor | None,
        state_dict: dict[str, Tensor],
        prefix: str,
        assign: bool,
    ) -> None:
        """Load the elements outside the pattern from the checkpoint's dense weight, if any."""

    def pruned_under(self, pattern: Pattern) -> Tensor:
        """The elements that would be zero for good if the weight had this pattern."""
        return ~pattern.to_mask().view(self.shape)

    def check_pattern(self, pattern: Pattern, key: str) -> None:
        """Raise unless the weight can take this pattern."""
        checked_sources(self.values_ref(), pattern, key)

    def adopt_copied(self, pattern: Pattern) -> None:
        self.check_pattern(pattern, "positions")
        adopt_copied(self.values_ref(), pattern)

    def values_ref(self) -> ParamRef:
        """The parameter that holds the values."""
        for ref in param_refs(self.owners()[0][0]):
            if "values" in ref.aliases:
                return ref
        raise MaskError(
            "values: is computed from other parameters, which would not follow new connections. "
            "Call remove_weight_norm or its like first."
        )

    def _keys_in(self, owner: Owner, state_dict: dict[str, Tensor], prefix: str) -> Keys:
        """Its own keys, unless the checkpoint has only those of the other kind of layer."""
        module, name = owner
        own = self.keys(name)
        other = packed_keys("weight") if own == LAYER_KEYS else LAYER_KEYS
        is_other = (
            self.weight_name(name) == "weight"
            and other.values not in _torch.own_parameters(module)
            and prefix + own.positions not in state_dict
            and {prefix + other.values, prefix + other.positions} <= state_dict.keys()
        )
        return other if is_other else own

    def _saved_pattern(self, positions: Tensor | None, key: str) -> Pattern:
        """The pattern at these positions: `self.pattern` itself, if they are the same."""
        if positions is None:
            return self.pattern
        pattern = Pattern(positions, self.pattern.shape, key)
        return self.pattern if pattern.equals(self.pattern) else pattern

    def _check_zero_where_pruned(self, dense: Tensor, pattern: Pattern, key: str) -> None:
        if is_rewinding() or not _torch.has_values(local(dense)):
            return
        pruned = placed_like(self.pruned_under(pattern), dense)
        # Summed over all shards, so that every rank raises.
        if count := int(whole(((dense != 0) & pruned).sum())):
            raise MaskError(
                f"{key}: the checkpoint has {count:,} non-zero values where this {self.kind} "
                "weight is pruned, expected zeros. Load it with mg.rewind to cut them, or call "
                "mg.unpack and mg.unprune first to keep them."
            )

    def _check_shape(self, saved: object, key: str = "dense_shape") -> None:
        saved = tuple(saved.flatten().tolist()) if isinstance(saved, Tensor) else saved
        if saved != self.shape:
            raise MaskError(
                f"{key}: got {saved}, expected the layer's {self.shape}. Load the checkpoint into "
                "a layer of its own shape."
            )

    def _on_positions_copy(self, positions: Tensor) -> None:
        self.adopt_copied(Pattern(positions, self.pattern.shape))

    def _on_names_copy(self, saved: Tensor) -> None:
        merge_names(self.axis_names, saved, self.shape, "names")


def sharded_like(full: Tensor, like: Tensor | None) -> Tensor:
    """`full`, sharded if `like` is. It keeps its values even if `like` is on the meta device."""
    if like is None or is_sharded(full) or not is_sharded(like):
        return full
    return placed_like(full, torch.empty_like(like, device=full.device) if like.is_meta else like)


def _check_entry(entry: object, shape: tuple[int, ...], key: str) -> None:
    if not isinstance(entry, Tensor) or entry.shape != shape:
        got = f"shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else repr(entry)
        raise MaskError(
            f"{key}: got {got} from the checkpoint, expected a tensor of shape {shape}. Load a "
            "pattern together with its own values, into the model that it was saved from."
        )


def _check_parameters_fit(
    owner: Owner, state_dict: dict[str, Tensor], prefix: str, renamed: dict[str, str]
) -> None:
    """Torch would skip a parameter that does not fit, and leave it under the new pattern."""
    for name, parameter in _torch.own_parameters(owner[0]).items():
        key = prefix + renamed.get(name, name)
        if parameter is not None and (key in state_dict or name.startswith(owner[1])):
            _check_entry(state_dict.get(key), tuple(parameter.shape), key)
