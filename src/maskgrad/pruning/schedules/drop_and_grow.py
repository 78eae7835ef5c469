"""What SET and RigL share: the first masks, and one update of the connections."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.distributed import check_same_on_all_ranks
from maskgrad.core.masks import MaskChange, apply_changes, mask_state, parameters_of, rewire
from maskgrad.core.selection import ParamRef, Params, Selections
from maskgrad.errors import MaskError
from maskgrad.gating import gate_of
from maskgrad.kernels import Pattern
from maskgrad.pruning import ranks, scores
from maskgrad.pruning.arguments import checked_fraction, checked_int, density_of
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.schedules.allowed import allowed_places, check_within, free_count
from maskgrad.pruning.schedules.base import Schedule, count_not_frozen, kept_count
from maskgrad.pruning.schedules.growth import Occupancy
from maskgrad.pruning.selecting import select

# How far `sparsity=` may be from that of sparse layers, whose patterns are often drawn at random.
_SPARSITY_TOLERANCE = 0.01


class DropAndGrow(Schedule):
    """The base of `SET` and `RigL`, which decide when connections move, how many, and where."""

    _SAVED: tuple[str, ...] = ("steps", "seed")
    optimizer: Optimizer
    end: int | None
    _allowed: Mapping[str, Tensor] = MappingProxyType({})

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        sparsity: float | None,
        every: int,
        fraction: float,
        scope: str,
        seed: int | None,
        params: Params,
        process_group: Group,
        exclude: Params,
        among: Selections | None,
    ) -> None:
        self.every = checked_int(every, "every", 1)
        self.fraction = checked_fraction(fraction, "fraction")
        if optimizer is None:
            raise MaskError("optimizer: got None, expected the one whose state follows the masks.")
        super().__init__(model, optimizer, params, process_group, exclude)
        seed = int(torch.randint(2**31, ())) if seed is None else checked_int(seed, "seed", 0)
        drawn = torch.tensor(seed % 2**63, device=self._device)
        self.seed = int(ranks.from_first_rank(drawn, self._group))
        if among is not None:
            self._allowed = allowed_places(model, among, self._refs())
        for ref in self._refs() if self._allowed else ():
            allowed = self._allowed.get(ref.name)
            if self._group is not None:
                check_same_on_all_ranks(
                    [allowed], self._group, self._device, f"among= of {ref.name}"
                )
            if allowed is not None and (ref.storage or sparsity is None):
                check_within(ref, allowed)
        masks = self._first_masks(sparsity, scope)
        if self.end is not None and self.every >= self.end:
            raise MaskError(
                f"every: got {every}, expected less than end={self.end}, since nothing moves from "
                "that step on. Both count optimizer steps, not epochs."
            )
        self._begin(masks)

    @abstractmethod
    def _pick(
        self,
        ref: ParamRef,
        allowed: Tensor | None,
        taken: Tensor,
        count: int,
        generator: torch.Generator,
    ) -> Tensor:
        """Choose `count` indices, not `taken`, into the `allowed` places or else into all."""

    def _grow(self, ref: ParamRef, taken: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Choose `count` allowed positions that are not `taken`."""
        if ref.name not in self._allowed:
            return self._pick(ref, None, taken, count, generator)
        allowed = self._allowed[ref.name].to(taken.device)
        taken = torch.isin(allowed, taken).nonzero().flatten()
        return allowed[self._pick(ref, allowed, taken, count, generator)]

    def _check(self, ref: ParamRef) -> None:
        if ref.sparse and ref.has_fixed_masks:
            problem = "is packed inside a sparse layer, and cannot be rewired. Call mg.unpack first"
        elif ref.sparse and gate_of(ref):
            problem = "is gated, and a gate cannot follow the rewiring. Call mg.remove_gates first"
        elif ref.sparse and len(ref.owners) > 1:
            problem = "is shared by several sparse layers, which have a pattern each. Untie it"
        else:
            return
        raise MaskError(f"{ref.name}: {problem}, or leave it out with params=.")

    def _refs(self) -> list[ParamRef]:
        refs, optimized = super()._refs(), set(parameters_of(self.optimizer))
        for ref in refs:
            if ref.parameter.requires_grad and ref.parameter not in optimized:
                raise MaskError(
                    f"{ref.name}: is not in the optimizer, whose state has to follow the masks. "
                    "Add it, or leave it out with params=."
                )
        return refs

    def _generator(self, step: int) -> torch.Generator:
        """Seed a generator from the step, so that all ranks and resumed runs draw the same."""
        return torch.Generator().manual_seed(hash((self.seed, step)) % 2**63)

    def _first_masks(self, sparsity: float | None, scope: str) -> dict[str, Tensor]:
        if sparsity is None:
            if self.density == 1:
                raise MaskError(
                    "sparsity: got None, which starts from the current masks, but no weight is "
                    "pruned or absent. Pass the fraction to remove, such as sparsity=0.9."
                )
            return {}
        # Sparse and packed weights keep their counts, and the dense ones share what is left.
        refs = self._refs()
        dense = [ref for ref in refs if not ref.storage]
        packed = [ref for ref in refs if ref.has_fixed_masks]
        stored = count_not_frozen([ref for ref in refs if ref.sparse])
        stored += sum(ref.parameter.numel() for ref in packed if ref.parameter.requires_grad)
        sizes = {ref: self._candidates(ref) for ref in refs}
        size, room = sum(sizes.values()), sum(sizes[ref] for ref in dense)
        left = round(density_of(sparsity) * size) - stored
        slack = 0 if room else _SPARSITY_TOLERANCE * size
        if not -slack <= left <= room + slack:
            if packed:
                raise MaskError(
                    f"{packed[0].name}: is packed, so its number of weights cannot change, and "
                    f"sparsity={sparsity} does not fit it. Prune before mg.pack, and leave "
                    "sparsity out."
                )
            raise MaskError(
                f"sparsity: got {sparsity}, which keeps {left + stored} weights, but the sparse "
                f"layers keep their {stored} and the dense ones have room for {room}. Leave "
                "sparsity out, or choose one that fits."
            )
        if not (room or (self._allowed and dense)):
            return {}
        names, generator = [ref.name for ref in dense], self._generator(0)
        drawn = scores.random(self.model, names, generator=generator, process_group=self._group)
        density = left / max(room, 1) if len(dense) < len(refs) else density_of(sparsity)
        frozen = {ref.name: mask_state(ref).effectively_frozen for ref in dense}
        among = {name: ~mask.contiguous() for name, mask in frozen.items()}
        for name in among.keys() & self._allowed.keys():
            allowed = torch.zeros_like(among[name])
            allowed.view(-1)[self._allowed[name]] = True
            among[name] &= allowed
        kept = select(drawn, density=density, among=among, scope=scope)
        return {name: kept[name] | frozen[name] for name in kept}

    def _candidates(self, ref: ParamRef) -> int:
        """Count the places that `sparsity` is a fraction of."""
        if ref.name in self._allowed:
            return free_count(ref, self._allowed[ref.name])
        return kept_count([ref], 0.0)

    def _rewire(
        self, step: int, fraction: float, refs: list[ParamRef], init_std: float = 0
    ) -> None:
        generator = self._generator(step)
        changes, patterns, newcomers = [], {}, {}
        for ref in refs:
            before = Occupancy(ref)
            # Rounded first, since 0.29 * 100 is just under 29 in binary.
            count = math.floor(round(fraction * before.active, 6))
            if count == 0 or len(before.taken) == before.size:
                continue
            survivors = before.survivors(count)
            grown = self._grow(ref, survivors, count, generator)
            positions = torch.cat([survivors, grown])
            if ref.storage:
                positions = before.stored_among(positions)
                patterns[ref] = Pattern(positions, ref.storage.pattern.shape)
            else:
                changes.append(before.mask_change(positions))
            if init_std:
                new = grown[~torch.isin(grown, before.taken)].sort().values
                newcomers[ref] = torch.searchsorted(positions, new) if ref.storage else new
        apply_changes(self.model, changes, self.optimizer)
        for ref, pattern in patterns.items():
            rewire(ref, pattern, self.optimizer)
        if newcomers:
            drawn = [_random_values(*pair, init_std, generator) for pair in newcomers.items()]
            apply_changes(self.model, drawn)


def _random_values(
    ref: ParamRef, places: Tensor, std: float, generator: torch.Generator
) -> MaskChange:
    """Build the change that writes normal values to the flat `places` of the stored parameter."""
    shape, dtype = ref.parameter.shape, ref.parameter.dtype
    values = torch.zeros(shape, dtype=dtype, device=places.device)
    noise = torch.randn(len(places), generator=generator, dtype=torch.float32, device="cpu")
    values.view(-1)[places] = (std * noise).to(values)
    if ref.has_fixed_masks:
        ref = ParamRef(ref.name, ref.parameter, owners=ref.owners)
    return MaskChange(ref, mask_state(ref), (values != 0, values))
