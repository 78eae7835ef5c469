"""Sparse training: every so often, the smallest weights give way to as many new ones."""

import math
import weakref
from abc import abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.distributed import check_same_on_all_ranks, is_sharded
from maskgrad.core.masks import MaskChange, apply_changes, mask_state, parameters_of, rewire
from maskgrad.core.selection import ParamRef, Params, Selections
from maskgrad.errors import MaskError, warn
from maskgrad.gating import gate_of
from maskgrad.kernels import Pattern
from maskgrad.layer_types import connects_units
from maskgrad.pruning import ranks, scores
from maskgrad.pruning.arguments import checked_fraction, checked_int, checked_scale, density_of
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.schedules.allowed import allowed_places, check_within, free_count, within
from maskgrad.pruning.schedules.base import Schedule, budget, not_frozen
from maskgrad.pruning.schedules.dense_gradient import Collector, collector_for
from maskgrad.pruning.schedules.growth import Occupancy, largest_free, random_free
from maskgrad.pruning.selecting import select

# How far `sparsity=` may be from that of sparse layers, whose patterns are often drawn at random.
_SPARSITY_TOLERANCE = 0.01


class _Dynamic(Schedule):
    """What SET and RigL share: all but how many connections move, and where they go."""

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
        """`count` indices into the `allowed` places, or into all, that are not `taken`."""

    def _grow(self, ref: ParamRef, taken: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """`count` allowed positions that are not `taken`."""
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
        """One for each step, so that every rank and every resumed run draws the same."""
        return torch.Generator().manual_seed(hash((self.seed, step)) % 2**63)

    def _first_masks(self, sparsity: float | None, scope: str) -> dict[str, Tensor]:
        if sparsity is None:
            if self.density == 1:
                raise MaskError(
                    "sparsity: got None, which starts from the current masks, but no weight is "
                    "pruned or absent. Pass the fraction to remove, such as sparsity=0.9."
                )
            return {}
        refs = self._refs()
        dense = [ref for ref in refs if not ref.storage]
        packed = [ref for ref in refs if ref.has_fixed_masks]
        stored = not_frozen([ref for ref in refs if ref.sparse])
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
        """The number of places that `sparsity` is a fraction of."""
        if ref.name in self._allowed:
            return free_count(ref, self._allowed[ref.name])
        return budget([ref], 0.0)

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
            drawn = [_drawn(*pair, init_std, generator) for pair in newcomers.items()]
            apply_changes(self.model, drawn)


def _drawn(ref: ParamRef, places: Tensor, std: float, generator: torch.Generator) -> MaskChange:
    """The change that gives normal values to the flat `places` of the stored parameter."""
    shape, dtype = ref.parameter.shape, ref.parameter.dtype
    values = torch.zeros(shape, dtype=dtype, device=places.device)
    noise = torch.randn(len(places), generator=generator, dtype=torch.float32, device="cpu")
    values.view(-1)[places] = (std * noise).to(values)
    if ref.has_fixed_masks:
        ref = ParamRef(ref.name, ref.parameter, owners=ref.owners)
    return MaskChange(ref, mask_state(ref), (values != 0, values))


class SET(_Dynamic):
    """Sparse evolutionary training (Mocanu et al., 2018): drop the smallest, grow at random.

    Dense weights are masked. Packed weights and `SparseLinear` layers are rewired in place. Each
    layer keeps its number of connections. A new one starts with fresh optimizer state.

    Args:
        model: The module to train.
        optimizer: The optimizer of its weights.
        sparsity: Start from a random mask that removes this fraction of all weights, counting
            what sparse and packed ones lack. None starts from the current masks and patterns.
        end: The step from which nothing moves any more; by default, none.
        every: The steps between two updates. The authors take one epoch.
        fraction: The share of each layer's connections that an update drops.
        init_std: New weights are normal with this standard deviation; by default, zero.
        scope: How the first mask shares the weights among layers, as in `mg.select`.
        seed: For the first mask and all growth; by default, drawn from torch's global generator.
        params: Names or patterns; by default, the weights of linear, convolution, recurrent and
            attention layers.
        exclude: Names or patterns to leave out of those.
        among: The only places where connections may start and grow, as a selection over the dense
            weights. `sparsity` is then a fraction of these. A weight that it does not name is free.
        process_group: The ranks that train together; by default, those of DDP or FSDP2.

    >>> import torch, maskgrad as mg
    >>> layer = mg.SparseLinear(10, 10, torch.eye(10))
    >>> schedule = mg.schedules.SET(layer, torch.optim.SGD(layer.parameters()), every=1)
    >>> schedule.step()
    >>> schedule.density, bool(layer.dense_weight().diagonal().all())
    (0.1, False)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        sparsity: float | None = None,
        end: int | None = None,
        every: int = 100,
        *,
        fraction: float = 0.3,
        init_std: float = 0.0,
        scope: str = "erk",
        seed: int | None = None,
        params: Params = None,
        exclude: Params = None,
        among: Selections | None = None,
        process_group: Group = None,
    ) -> None:
        self.end = None if end is None else checked_int(end, "end", 1)
        self.init_std = checked_scale(init_std, "init_std")
        super().__init__(
            model,
            optimizer,
            sparsity,
            every,
            fraction,
            scope,
            seed,
            params,
            process_group,
            exclude,
            among,
        )

    def _advance(self, step: int) -> None:
        if step % self.every == 0 and (self.end is None or step < self.end):
            self._rewire(step, self.fraction, self._refs(), self.init_std)

    def _pick(
        self,
        ref: ParamRef,
        allowed: Tensor | None,
        taken: Tensor,
        count: int,
        generator: torch.Generator,
    ) -> Tensor:
        size = math.prod(ref.shape) if allowed is None else len(allowed)
        return random_free(size, taken, count, generator)


class RigL(_Dynamic):
    """RigL (Evci et al., 2020): drop the smallest weights, grow where the gradient is largest.

    It works like `SET` and takes its arguments, but `end` is required, `fraction` decays to zero
    along a cosine until then, and new weights start at zero.

    The gradient is the sum over all backward passes since the last `step()` and over all ranks. If
    it is not finite, as when a `GradScaler` overflows, the update waits for the next step.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(10, 10)
    >>> optimizer = torch.optim.Adam(layer.parameters())
    >>> schedule = mg.schedules.RigL(layer, optimizer, sparsity=0.9, end=20, every=5)
    >>> for x in torch.randn(20, 10):
    ...     optimizer.zero_grad()
    ...     layer(x).square().sum().backward()
    ...     optimizer.step()
    ...     schedule.step()
    >>> int(layer.weight.count_nonzero())
    10
    """

    _SAVED = ("steps", "seed", "postponed")
    end: int

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        sparsity: float | None = None,
        end: int | None = None,
        every: int = 100,
        *,
        fraction: float = 0.3,
        scope: str = "erk",
        seed: int | None = None,
        params: Params = None,
        exclude: Params = None,
        among: Selections | None = None,
        process_group: Group = None,
    ) -> None:
        self.end = checked_int(end, "end (the step at which the masks stop moving)", 1)
        self.postponed = 0
        """For how many steps an update has been waiting for a usable gradient."""
        self._collectors: dict[str, Collector] = {}
        super().__init__(
            model,
            optimizer,
            sparsity,
            every,
            fraction,
            scope,
            seed,
            params,
            process_group,
            exclude,
            among,
        )

    def fraction_at(self, step: int) -> float:
        """The share of each layer's connections that an update at `step` drops."""
        return self.fraction / 2 * (1 + math.cos(math.pi * min(step / self.end, 1)))

    def _is_due(self, step: int) -> bool:
        return step < self.end and (step % self.every == 0 or self.postponed > 0)

    def _check(self, ref: ParamRef) -> None:
        super()._check(ref)
        layer = ref.owners[0][0]
        if is_sharded(ref.parameter) or (ref.sparse and not connects_units(type(layer), "values")):
            what = "sharded" if is_sharded(ref.parameter) else f"in a {type(layer).__name__}"
            raise MaskError(
                f"{ref.name}: is {what}, where RigL cannot see the gradient of absent weights. "
                "Use SET, or leave it out with params=."
            )

    def _prepare(self) -> None:
        for ref in () if self._collectors else self._refs():
            collector = self._collectors[ref.name] = collector_for(ref)
            weakref.finalize(self, collector.close)
        for name, collector in self._collectors.items():
            collector.stop()
            if self.steps >= self.end or name not in self._names:
                collector.close()
        if self._is_due(self.steps + 1):
            for ref in self._refs():
                self._collectors[ref.name].start(ref)

    def _advance(self, step: int) -> None:
        if not self._is_due(step):
            return
        refs = self._refs()
        collectors = [self._collectors[ref.name] for ref in refs]
        counts = [sum(not collector.is_finite() for collector in collectors)]
        counts += [len(collector.tensors) for collector in collectors]
        overflows, *reached = ranks.summed_counts(counts, self._device, self._group)
        if any(reached) and not overflows:
            refs = [ref for ref, count in zip(refs, reached, strict=True) if count]
            self._rewire(step, self.fraction_at(step), refs)
            self.postponed = 0
            return
        if not overflows and not self.postponed:
            warn(
                f"RigL: no backward pass came before step {step}, so its update waits for one. "
                "Call schedule.step() once after each optimizer step."
            )
        self.postponed += 1

    def _pick(
        self,
        ref: ParamRef,
        allowed: Tensor | None,
        taken: Tensor,
        count: int,
        generator: torch.Generator,
    ) -> Tensor:
        tiles = self._collectors[ref.name].tiles(ref, self._group)
        return largest_free(tiles if allowed is None else within(tiles, allowed), taken, count)
