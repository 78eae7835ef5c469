"""`how="sparse"`: each weight gets a sparsity of its own, and the model is packed."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from maskgrad.compression.allocation import Choices, Plan
from maskgrad.compression.curves import sparse_errors
from maskgrad.compression.form import Form, cheapest
from maskgrad.compression.measuring import LayerStatistics
from maskgrad.compression.trials import Trial, sparse_trial
from maskgrad.core.masks import mask_state, prune
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import ParamRef, choose_params, highest
from maskgrad.errors import MaskError
from maskgrad.inference import fuse
from maskgrad.layers import pack
from maskgrad.pruning import Usage, heads_and_routers, uses_of

# Steps of a hundredth, and finer ones where each is a large part of what is left.
_DENSITIES = [n / 100 for n in range(100, 20, -1)] + [n / 400 for n in range(80, 1, -1)]
# A sparse product takes about this much longer for each element than a dense one.
_OVERHEAD = 1.5


class Sparsifying(Form):
    """Prunes single elements of the weights of linear layers, convolutions and experts."""

    # Here the refit also chooses what stays, and overfits most. Measuring only sets the densities.
    measuring_work, refitting_work = 0.5, 1.5
    # A block has so many pruned weights that a trial for each would take too long.
    tries_blocks = True

    def __init__(
        self, model: nn.Module, example: ExampleInputs, exclude: list[str], usage: Usage
    ) -> None:
        refs = choose_params(model, None, exclude or None)
        spared = heads_and_routers(model, refs)
        self._refs: dict[str, ParamRef] = {
            ref.name: ref
            for ref, uses in uses_of(model, refs).items()
            if len({use.layout for use in uses}) == 1
            and not any(module in spared for module, _ in ref.readers)
        }
        if not self._refs:
            raise MaskError(
                "model: has no linear layer, convolution or expert that how='sparse' can prune."
            )
        self.refitted = list(self._refs)
        self._example, self._usage, self._errors = example, usage, dict[str, Tensor]()
        self._macs = sum(usage.other_macs[:1]) + sum(
            count * model.get_parameter(name).numel() for name, count in usage.uses.items()
        )
        self._unpruned = {
            name: 1 - int(mask_state(ref).pruned.sum()) / ref.parameter.numel()
            for name, ref in self._refs.items()
        }

    def leave_whole(self, costs: Mapping[str, float], allowance: float) -> None:
        whole = cheapest({name: costs[name] for name in self.refitted}, allowance)
        self.refitted = [name for name in self.refitted if name not in whole]

    def _densities(self, name: str) -> list[float]:
        # Each output keeps an input, on average.
        parameter, most = self._refs[name].parameter, self._unpruned[name]
        least = min(len(parameter), parameter.shape[1]) / parameter.numel()
        return [most, *(density for density in _DENSITIES if least <= density < most)]

    def add(self, statistics: LayerStatistics) -> Trial:
        ref = statistics.ref
        densities = torch.tensor(self._densities(ref.name), dtype=torch.float64, device="cpu")
        self._errors[ref.name] = sparse_errors(statistics, densities)
        return sparse_trial(statistics, densities, self._errors[ref.name])

    def scale_errors(self, factors: Mapping[str, float]) -> None:
        for name, factor in factors.items():
            self._errors[name] *= factor

    def choices(self, costs: Mapping[str, float], is_time: bool) -> dict[str, Choices]:
        found = {}
        for name, errors in self._errors.items():
            densities = self._densities(name)
            shares = [min(_OVERHEAD * d, 1) for d in densities] if is_time else densities
            found[name] = Choices(densities, errors.tolist(), [costs[name] * s for s in shares])
        return found

    def smallest(self) -> Plan:
        return {name: self._densities(name)[-1] for name in self.refitted}

    def macs(self, plan: Plan) -> int:
        return round(
            self._macs
            - sum(
                (1 - density) * self._usage.uses.get(name, 0) * self._refs[name].parameter.numel()
                for name, density in plan.items()
            )
        )

    def kept(self, plan: Plan) -> dict[str, float]:
        sizes = {name: ref.parameter.numel() for name, ref in self._refs.items()}
        return {
            name: round((self._unpruned | plan)[name] * size) / size for name, size in sizes.items()
        }

    def masks(self, plan: Plan) -> tuple[Mapping[str, Tensor], dict[str, float]]:
        return {}, plan

    def finish(self, model: nn.Module, example: ExampleInputs) -> None:
        pack(model)

    def for_timing(self, model: nn.Module, plan: Plan | None) -> nn.Module:
        if plan is not None:
            model, masks = copy.deepcopy(model), {}
            for name, density in plan.items():
                weight = model.get_parameter(name).detach()
                masks[name] = highest(weight.abs(), torch.tensor(round(density * weight.numel())))
            pack(prune(model, keep=masks))
        return fuse(model, self._example)
