"""Prunes a copy of a model so that each layer reproduces the outputs of the original's.

`prune_oneshot` fits a layer to what its own weights make of its inputs. Given the original, a layer
can also repair the errors of the layers before it. One whose output joins a residual sum is fitted
to that sum, as in K-prune (Park et al., 2024), which repairs the errors of earlier blocks too.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskgrad.core.masks import MaskChange, apply_changes, mask_state
from maskgrad.core.running import ExampleInputs, call_model, observing, tensors_in
from maskgrad.core.selection import ParamRef, param_refs
from maskgrad.pruning.oneshot.admm import Admm
from maskgrad.pruning.oneshot.fitting import Fitter
from maskgrad.pruning.oneshot.moments import Moments, joined, sampled_rows
from maskgrad.pruning.oneshot.residuals import OnSum, ResidualSums
from maskgrad.pruning.oneshot.walk import BlockVisit, visit_blocks
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import ModuleCall, RowFilter, Use, uses_of


class Importance(NamedTuple):
    """How much errors in one layer's outputs matter to the model's.

    Attributes:
        outputs: For each output, as (matrices, outputs).
        rows: For each of the `sampled_rows`, by the number of the batch and of the layer's call.
    """

    outputs: Tensor
    rows: Mapping[tuple[int, int], Tensor]


@dataclass
class _Target:
    """What the original's layer gave in one call, by the first matrix as in `joined`."""

    outputs: dict[int, Tensor]
    has_residual: bool = False


@dataclass
class _Targets:
    """Those of one block.

    Attributes:
        calls: By the weight's name, for each batch, for each call.
        stages: The names in the order of their first calls. Layers of one stage share their input.
    """

    calls: dict[str, list[list[_Target]]]
    stages: list[list[str]] = field(default_factory=list)


class _StageDone(BaseException):
    """Ends a pass early. The model's own `except Exception` lets it through."""


def refit_to_original(
    model: nn.Module,
    original: nn.Module,
    batches: list[ExampleInputs],
    densities: Mapping[str, float],
    importance: Mapping[str, Importance],
    show: Callable[[float], None],
) -> None:
    """Prune each named weight of `model` to at most its density, and refit it and its bias.

    `model` is a copy of `original` and may be pruned already. `show` gets the fraction done.
    """

    def visits(which: nn.Module) -> Iterator[BlockVisit[ExampleInputs]]:
        refs = [ref for ref in param_refs(which) if ref.name in densities]
        uses = uses_of(which, refs)
        weights = [ChosenWeight(ref, uses[ref], densities[ref.name]) for ref in refs]
        return visit_blocks(which, weights, partial(call_model, which), batches, None)

    biases = {owner: ref for ref in param_refs(model) for owner in ref.owners}
    done = 0
    with observing(original), observing(model):
        teachers = visits(original)
        for student in visits(model):
            # A block whose units are all pruned may be skipped, and then comes last.
            teacher = next((visit for visit in teachers if visit.name == student.name), None)
            if teacher is None:
                break
            targets = _record_targets(teacher, len(batches))
            weights = {weight.ref.name: weight for weight in student.weights}
            # A layer that the batches do not reach is pruned by magnitude.
            reached = {name for stage in targets.stages for name in stage}
            for names in [*targets.stages, [name for name in weights if name not in reached]]:
                stage = {weights[name]: _bias_of(weights[name], biases) for name in names}
                for weight, moments in _measure(student, stage, targets, importance).items():
                    name = weight.ref.name
                    apply_changes(model, _fit(weight, stage[weight], moments, importance.get(name)))
                    show((done := done + 1) / len(densities))


def _outputs_of(
    weight: ChosenWeight, use: Use, call: ModuleCall, output: object, rows: RowFilter
) -> dict[int, Tensor]:
    if use.channel_axis is not None:
        first = tensors_in(output)[0]
        return {0: use.outputs(first, use.output_rows(first, call, rows))}
    # Each model routes its own tokens to an expert, so experts have no rows in common.
    if weight.layout.axes.experts is not None:
        return {}
    matrices = weight.layout.as_matrices(weight.ref.parameter)
    inputs = joined(use.inputs(call, rows))
    return {first: x @ matrices[first : first + len(x)].mT for first, x in inputs.items()}


def _record_targets(visit: BlockVisit[ExampleInputs], count: int) -> _Targets:
    targets = _Targets({weight.ref.name: [[] for _ in range(count)] for weight in visit.weights})
    sums, staged, last_input = ResidualSums(), set(), None

    def record(call: ModuleCall, uses: list[tuple[ChosenWeight, Use]]) -> object:
        nonlocal last_input
        output = call.run()
        for weight, use in uses:
            name, rows = weight.ref.name, sampled_rows(visit.padding, weight.layout, number, count)
            if name not in staged:
                if call.input is not last_input or len(uses) > 1:
                    targets.stages.append([])
                targets.stages[-1].append(name)
                staged.add(name)
                last_input = call.input
            target = _Target(_outputs_of(weight, use, call, output, rows))
            targets.calls[name][number].append(target)
            if use.channel_axis is not None:
                first = tensors_in(output)[0]
                mask = use.output_rows(first, call, rows)
                sums.follow(first, partial(add_residual, target, use, mask))
        return output

    def add_residual(target: _Target, use: Use, mask: Tensor | None, residual: Tensor) -> None:
        target.outputs[0] += use.outputs(residual, mask)
        target.has_residual = True

    with visit.watching(visit.weights, record), sums:
        for number in range(count):
            visit.run(number)
            sums.clear()
    return targets


def _bias_of(
    weight: ChosenWeight, refs: Mapping[tuple[nn.Module, str], ParamRef]
) -> ParamRef | None:
    """Return the bias that is added to this weight's outputs alone, if it can be changed."""
    ref = refs.get((weight.ref.owners[0][0], "bias"))
    is_own = ref and len(ref.owners) == len(weight.uses) == 1 and weight.uses[0].channel_axis
    return ref if ref and is_own and ref.parameter.requires_grad and not ref.storage else None


def _measure(
    visit: BlockVisit[ExampleInputs],
    stage: Mapping[ChosenWeight, ParamRef | None],
    targets: _Targets,
    importance: Mapping[str, Importance],
) -> dict[ChosenWeight, Moments]:
    """Run the pruned block as far as these layers, and sum their inputs and their errors."""
    moments = {}
    for weight, bias in stage.items():
        is_read = ~weight.layout.as_matrices(mask_state(weight.ref).pruned).all(1).all(0)
        columns = None if is_read.all() else is_read.nonzero().flatten()
        moments[weight] = Moments(weight.layout, weight.ref.parameter, bias is not None, columns)
    wanted = {weight: targets.calls.pop(weight.ref.name) for weight in stage}
    count, sums = max(map(len, wanted.values()), default=0), ResidualSums()

    def measure(call: ModuleCall, uses: list[tuple[ChosenWeight, Use]]) -> object:
        output = call.run()
        for weight, use in uses:
            index = calls[weight] = calls.get(weight, -1) + 1
            if index >= len(wanted[weight][number]):
                continue
            target = wanted[weight][number][index]
            rows = sampled_rows(visit.padding, weight.layout, number, count)
            outputs = _outputs_of(weight, use, call, output, rows)
            add = partial(add_rows, weight, index, joined(use.inputs(call, rows)), outputs)
            if target.has_residual:
                first = tensors_in(output)[0]
                sums.follow(first, partial(add_sum, add, use, use.output_rows(first, call, rows)))
            else:
                add(0)
        return output

    def add_sum(add: OnSum, use: Use, mask: Tensor | None, residual: Tensor) -> None:
        add(use.outputs(residual, mask))

    def add_rows(
        weight: ChosenWeight,
        index: int,
        inputs: dict[int, Tensor],
        outputs: dict[int, Tensor],
        residual: Tensor | int,
    ) -> None:
        nonlocal pending
        target, name = wanted[weight][number][index].outputs, weight.ref.name
        weights = importance[name].rows.get((number, index)) if name in importance else None
        for first, x in inputs.items():
            # A model that selects among its tokens may have selected others than the original.
            is_alike = first in target and target[first].shape == outputs[first].shape
            errors = target[first] - outputs[first] - residual if is_alike else None
            fits = weights is not None and len(weights) == x.shape[1]
            moments[weight].add(first, x, weights if fits else None, errors)
        if not (pending := pending - 1):
            raise _StageDone

    with visit.watching(list(stage), measure), sums:
        for number in range(count):
            calls: dict[ChosenWeight, int] = {}
            if pending := sum(len(batches[number]) for batches in wanted.values()):
                with suppress(_StageDone):
                    visit.run(number)
            sums.clear()
    return moments


def _fit(
    weight: ChosenWeight, bias: ParamRef | None, moments: Moments, importance: Importance | None
) -> list[MaskChange]:
    layout, columns = weight.layout, moments.columns
    read = slice(None) if columns is None else columns
    old = layout.as_matrices(weight.ref.parameter.detach())
    target, shifts = old.clone(), old.new_zeros(old.shape[:2])
    grams = old.new_zeros(layout.count, layout.features, layout.features)
    for number in range(layout.count):
        gram = moments.gram(number)
        grams[number, read if columns is None else columns[:, None], read] = gram
        if moments.has_errors:
            change, shifts[number] = moments.correction(number, gram)
            target[number][:, read] += change
    target.masked_fill_(layout.as_matrices(mask_state(weight.ref).pruned), 0)
    fitter = Fitter(Admm, min(map(moments.damping, range(layout.count))), None)
    change = fitter.fit(weight, grams, target, importance.outputs if importance else None).change
    if bias is None or change.values is None:
        return [change]
    written, values = map(layout.as_matrices, change.values)
    new = torch.where(written, values, old * ~layout.as_matrices(change.state.pruned))
    for number in range(layout.count):
        shifts[number] -= (new - old)[number][:, read] @ moments.mean(number)
    state = mask_state(bias)
    return [change, MaskChange(bias, state, (state.trainable, bias.parameter + shifts.flatten()))]
