"""Sparse training: every so often, the smallest weights give way to as many new ones."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.distributed import is_sharded
from maskgrad.core.selection import ParamRef, Params, Selections
from maskgrad.errors import MaskError, warn
from maskgrad.layer_types import connects_units
from maskgrad.pruning import ranks
from maskgrad.pruning.arguments import checked_int, checked_scale
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.schedules.allowed import within
from maskgrad.pruning.schedules.dense_gradient import Collector, collector_for
from maskgrad.pruning.schedules.drop_and_grow import DropAndGrow
from maskgrad.pruning.schedules.growth import largest_free, random_free


class SET(DropAndGrow):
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


class RigL(DropAndGrow):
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
        self._watched: list[ParamRef] = []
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

    def __getstate__(self) -> dict[str, object]:
        collected = {name: collector.tensors for name, collector in self._collectors.items()}
        return {**vars(self), "_collectors": {}, "_collected": collected}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Hook the copied weights, since neither pickle nor `deepcopy` copies such hooks."""
        vars(self).update(attributes, _collectors={})
        collected = vars(self).pop("_collected", {})
        if "_watched" not in attributes:  # Pickled by 0.2 or earlier.
            self._watched = self._refs() if self._is_due(self.steps + 1) else []
        # Not looked up in the model, which is still incomplete if it holds this schedule.
        for ref in self._watched:
            self._collector_of(ref).start(ref)
            self._collector_of(ref).tensors = collected.get(ref.name, [])

    def fraction_at(self, step: int) -> float:
        """Return the share of each layer's connections that an update at `step` drops."""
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
        # All are made at the start, so that their forward hooks exist before anything is compiled.
        for ref in () if self._collectors else self._refs():
            self._collector_of(ref)
        for name, collector in self._collectors.items():
            collector.stop()
            if self.steps >= self.end or name not in self._names:
                collector.close()
        self._watched = self._refs() if self._is_due(self.steps + 1) else []
        for ref in self._watched:
            self._collector_of(ref).start(ref)

    def _collector_of(self, ref: ParamRef) -> Collector:
        if ref.name not in self._collectors:
            self._collectors[ref.name] = collector_for(ref)
            weakref.finalize(self, self._collectors[ref.name].close)
        return self._collectors[ref.name]

    def _advance(self, step: int) -> None:
        if not self._is_due(step):
            return
        refs = self._refs()
        collectors = [self._collector_of(ref) for ref in refs]
        # Summed over the ranks, which must all take the same branch.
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
