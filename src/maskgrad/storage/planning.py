"""Checking a file against a model, and working out every write before the first is made."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from maskgrad.core.distributed import is_sharded, local, placed_like, whole
from maskgrad.core.masks import MaskState, decode_mask, decode_positions, is_empty, mask_state
from maskgrad.core.selection import ParamRef, SparseStorage, moved
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers import PackedWeight, SparseLinear
from maskgrad.storage.bases import fingerprint, is_same_base
from maskgrad.storage.container import Contents
from maskgrad.storage.inventory import Inventory, check_has_values, gate_name, norms_of
from maskgrad.storage.limits import decode_bounds
from maskgrad.storage.manifest import Entry
from maskgrad.storage.pieces import Patch, compacted
from maskgrad.storage.writes import LoadPlan, SparsePart, Write, form_of

_NAMES_SHOWN = 5


class Planner:
    """Shapes come from the model and lengths from the file, never from what a manifest claims.

    Attributes:
        is_task: Whether the file goes on top of the model, whose pruned elements then stay.
        same_base: For each parameter that the file has a fingerprint of, what `is_same_base` says.
    """

    def __init__(self, inventory: Inventory, contents: Contents, *, is_task: bool) -> None:
        self.is_task = is_task
        self.same_base: dict[str, bool | None] = {}
        self.base, self.release = contents.base or {}, contents.release
        self.inventory = inventory
        self.manifest = contents.manifest
        self.tensors = contents.tensors
        self.used: set[str] = set()
        self.others: dict[str, object] = {}

    def plan(self) -> LoadPlan:
        """All the writes, or an error if the file does not fit the model."""
        entries = self._matched_entries()
        if self.manifest.scope != "masks":
            self._plan_others()
        writes = {
            self.inventory.names[ref][0]: self._plan_write(ref, entry)
            for ref, entry in entries.items()
        }
        if unused := self.tensors.keys() - self.used:
            raise MaskError(
                f"has the tensors {_listed(unused)}, which its manifest does not account for. Use "
                "an undamaged file."
            )
        return LoadPlan(
            writes, self.others, self.release, self.is_task, frozen_norms=self.manifest.frozen_norms
        )

    def _take(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise MaskError(f"lacks the tensor {key!r} of its manifest. Use an undamaged file.")
        self.used.add(key)
        return self.tensors[key]

    def _matched_entries(self) -> dict[ParamRef, Entry]:
        by_name = {name: entry for entry in self.manifest.parameters for name in entry.names}
        if len(by_name) != sum(len(entry.names) for entry in self.manifest.parameters):
            raise MaskError("its manifest lists a parameter twice. Use an undamaged file.")
        own = [name for names in self.inventory.names.values() for name in names]
        _check_same_names(by_name, own, "parameters")
        matched = {}
        for ref, names in self.inventory.names.items():
            entry = matched[ref] = by_name[names[0]]
            if any(by_name[name] is not entry for name in names):
                raise MaskError(
                    f"{_listed(names)}: are tied in the model, but separate in the file. Untie "
                    "them, or save from a tied model."
                )
            if tuple(entry.shape) != ref.shape or (ref.sparse is None) != (entry.pattern is None):
                raise MaskError(
                    f"{names[0]}: is {_described(entry.shape, entry.pattern)} in the file, "
                    f"expected {_described(ref.shape, ref.sparse)}. Build it as it was saved."
                )
            if entry.gate != gate_name(ref):
                raise MaskError(
                    f"{names[0]}: was saved with the gate {entry.gate!r}, but has "
                    f"{gate_name(ref)!r} now. Add the same gates before loading."
                )
        return matched

    def _plan_others(self) -> None:
        saved: dict[str, object] = {name: self._take(name) for name in self.manifest.buffers}
        saved.update(self.manifest.extra_state)
        _check_same_names(saved, self.inventory.others, "buffers")
        for name, value in saved.items():
            current = self.inventory.state[self.inventory.others[name]]
            if isinstance(current, Tensor) and isinstance(value, Tensor):
                check_has_values(current, name)
                _check_dtype(value, current, name)
                value = placed_like(value, current) if is_sharded(current) else value
            self.others[name] = value

    def _plan_write(self, ref: ParamRef, entry: Entry) -> Write:
        parameter, shape = ref.parameter, ref.mask_shape
        if not ref.is_maskable and (entry.frozen or entry.pruned or entry.requires_grad):
            ref.check_maskable()
        sparse = self._sparse_part(ref, ref.sparse, entry) if ref.sparse else None
        frozen, pruned = (self._mask(entry, kind, shape) for kind in ("frozen", "pruned"))
        patches = self._patches(ref, entry, frozen, pruned)
        more = _pruned_in_model_alone(ref, sparse, pruned) if self.is_task else None
        if not (sparse and ref.sparse and sparse.pattern is not ref.sparse.pattern):
            self._compare_base(ref, entry, MaskState(frozen, pruned, entry.requires_grad), more)
        if more is not None:
            patches, pruned = [_without(patch, more) for patch in patches], pruned | more
        if ref.has_fixed_masks:
            pattern = _packed_pattern(ref, frozen, pruned)
            patches = self._for_packed(ref, pattern, ~(frozen | pruned), patches)
            sparse = sparse or (SparsePart(pattern, None) if patches else None)
        elif sparse and ref.sparse and self.manifest.scope != "all":
            needed = ~pruned & (frozen | (not entry.requires_grad))
            patches = self._moved_values(ref, ref.sparse, sparse.pattern, needed) + patches
        if is_sharded(parameter):
            patches = [_local_part(patch, parameter) for patch in patches]
        device = ref.mask_device
        state = MaskState(frozen.to(device), pruned.to(device), entry.requires_grad)
        bounds = decode_bounds(ref, entry, self._take, self.tensors) if entry.bounded else None
        statistics = self._mask(entry, "statistics", shape) if entry.statistics else None
        if entry.statistics and not norms_of(ref):
            raise MaskError(
                f"{ref.name}: has frozen statistics in the file, but its layer keeps none. Build "
                "it as it was saved."
            )
        return Write(form_of(ref), state, entry.cleared_flag, patches, sparse, bounds, statistics)

    def _compare_base(
        self, ref: ParamRef, entry: Entry, masks: MaskState, pruned_since: Tensor | None
    ) -> None:
        if (saved := self.base.get(entry.names[0])) and (own := fingerprint(ref, masks)):
            self.same_base[ref.name] = is_same_base(saved, own, pruned_since)

    def _mask(self, entry: Entry, kind: str, shape: tuple[int, ...]) -> Tensor:
        if (used := getattr(entry, kind)) is None:
            return torch.zeros((), dtype=torch.bool, device="cpu").expand(shape)
        return decode_mask(used, self._take(entry.key(kind)), shape, entry.key(kind))

    def _patches(self, ref: ParamRef, entry: Entry, frozen: Tensor, pruned: Tensor) -> list[Patch]:
        # For each tensor, the elements that it leaves out.
        places: dict[str, Tensor | None] = {}
        scope, trainable = self.manifest.scope, entry.key("trainable")
        if scope == "all" and entry.pruned:
            places[entry.key("unpruned")] = pruned
        elif scope == "all":
            places[entry.names[0]] = None
        if (scope == "all" and trainable in self.tensors) or (
            scope == "trainable" and entry.requires_grad
        ):
            places[trainable] = frozen | pruned if entry.frozen or entry.pruned else None
        patches = []
        for key, absent in places.items():
            values = self._take(key)
            count = frozen.numel() - (0 if absent is None else int(absent.count_nonzero()))
            expected = frozen.shape if key == entry.names[0] else (count,)
            if values.shape != expected:
                raise MaskError(
                    f"{key}: has shape {tuple(values.shape)}, expected {tuple(expected)} by its "
                    "masks. Use an undamaged file."
                )
            check_has_values(ref.parameter, ref.name)
            _check_dtype(values, ref.parameter, key)
            if absent is not None and key != trainable:
                patches.append(Patch(absent, values, is_inverted=True))
            else:
                where = None if absent is None else compacted(~absent)
                patches.append(Patch(where, values.view(frozen.shape) if where is None else values))
        return patches

    def _sparse_part(self, ref: ParamRef, storage: SparseStorage, entry: Entry) -> SparsePart:
        layer, key = ref.readers[0][0], entry.key("pattern")
        positions = decode_positions(
            str(entry.pattern), self._take(key), math.prod(storage.shape), key
        )
        if len(positions) != len(storage.pattern):
            raise MaskError(
                f"{ref.name}: has {len(positions):,} connections in the file, expected the "
                f"layer's {len(storage.pattern):,}. Build the layer with as many as were saved."
            )
        names = storage.axis_names
        if isinstance(layer, SparseLinear) and entry.key("names") in self.tensors:
            names = layer.check_saved_names(self._take(entry.key("names")), entry.key("names"))
        elif names is not None and any(axis is not None for axis in names):
            raise MaskError(
                f"{ref.name}: has no names in the file, but the layer has, so its weights could "
                "land on other edges. Load it into a layer without names."
            )
        if positions.equal(storage.pattern.positions):
            return SparsePart(storage.pattern, names)
        if ref.has_fixed_masks:
            raise _packed_error(ref)
        return SparsePart(Pattern(positions, storage.pattern.shape), names)

    def _moved_values(
        self, ref: ParamRef, storage: SparseStorage, pattern: Pattern, needed: Tensor
    ) -> list[Patch]:
        """Keep each of the model's values on its connection, as the layer takes `pattern`."""
        if pattern is storage.pattern or ref.parameter.is_meta:
            return []
        sources = storage.sources(pattern)
        if self.manifest.scope == "trainable" and ((sources < 0) & needed).any():
            raise MaskError(
                f"{ref.name}: lacks connections that are frozen in the file, which does not hold "
                "their values. Load it into the model that it was trained from."
            )
        return [Patch(None, moved(whole(ref.parameter.detach()).cpu(), sources))]

    def _for_packed(
        self, ref: ParamRef, pattern: Pattern, free: Tensor, patches: list[Patch]
    ) -> list[Patch]:
        if not patches:
            nothing = free.new_zeros(())
            return self._moved_values(ref, ref.storage, pattern, nothing) if ref.storage else []
        if self.manifest.scope == "all":
            weight = _spread(patches[0], ref.mask_shape)
            # The frozen elements are no parameter, and have this key if there are any.
            for name in filter(self.inventory.keys.get, self.inventory.names[ref]):
                self.others[name] = weight
            if len(patches) == 1:
                return [Patch(None, weight[free])]
        return [Patch(None, patches[-1].values.flatten())]


def _packed_pattern(ref: ParamRef, frozen: Tensor, pruned: Tensor) -> Pattern:
    """The pattern for a file's masks, which may differ from the model's by a rewiring."""
    packed, now, held = ref.storage, mask_state(ref), frozen | pruned
    assert isinstance(packed, PackedWeight)
    if now.pruned.cpu().equal(pruned) and (now.frozen | now.pruned).cpu().equal(held):
        return packed.pattern
    pattern = Pattern((~held).flatten().nonzero().flatten(), packed.pattern.shape)
    is_alike = now.frozen.cpu().equal(frozen) and now.pruned.cpu()[frozen].equal(pruned[frozen])
    if ref.sparse or not (is_alike and packed.can_take(pattern)):
        raise _packed_error(ref)
    return pattern


def _pruned_in_model_alone(
    ref: ParamRef, sparse: SparsePart | None, pruned: Tensor
) -> Tensor | None:
    """The elements that are pruned in the model and not in the file, if there are any."""
    own = mask_state(ref).pruned
    if is_empty(own):
        return None
    own = own.cpu()
    if sparse and ref.sparse:
        own = moved(own, ref.sparse.sources(sparse.pattern))
    own = own & ~pruned
    return None if is_empty(own) else own


def _without(patch: Patch, dropped: Tensor) -> Patch:
    mask = patch.mask(dropped.shape)
    where = ~dropped if mask is None else mask & ~dropped
    return Patch.read(_spread(patch, dropped.shape), compacted(where))


def _spread(patch: Patch, shape: tuple[int, ...]) -> Tensor:
    """The values in their places, with zeros between."""
    if patch.where is None:
        return patch.values
    spread = patch.values.new_zeros(shape)
    patch.write(spread)
    return spread


def _local_part(patch: Patch, parameter: Tensor) -> Patch:
    where, spread = patch.mask(parameter.shape), _spread(patch, parameter.shape)
    if where is None:
        return Patch(None, local(placed_like(spread, parameter)).cpu())
    here = local(placed_like(where, parameter)).cpu()
    return Patch(here, local(placed_like(spread, parameter)).cpu()[here])


def _check_dtype(saved: Tensor, own: Tensor, name: str) -> None:
    floats = saved.is_floating_point() and own.is_floating_point()
    if not (saved.dtype == own.dtype or floats or (saved.is_complex() and own.is_complex())):
        raise MaskError(
            f"{name}: is {saved.dtype} in the file, expected a dtype like the model's {own.dtype}. "
            "Build the model as it was saved."
        )


def _check_same_names(saved: Collection[str], own: Collection[str], what: str) -> None:
    differences = {
        "only in the file": set(saved).difference(own),
        "only in the model": set(own).difference(saved),
    }
    found = [f"{_listed(names)} {side}" for side, names in differences.items() if names]
    if found:
        raise MaskError(
            f"has other {what} than the model: {'; '.join(found)}. Build the model as it was "
            "saved, and add any gates before loading."
        )


def _packed_error(ref: ParamRef) -> MaskError:
    return MaskError(
        f"{ref.name}: is packed with other masks than the file's. Call mg.unpack(model), load, "
        "and pack again."
    )


def _described(shape: Sequence[int], sparse: object) -> str:
    return f"{'a' if sparse is None else 'a sparse'} weight of shape {tuple(shape[:16])}"


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(repr(name[:200]) for name in sorted(names)[:_NAMES_SHOWN]) + more
