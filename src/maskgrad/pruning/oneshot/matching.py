"""Prunes a copy of a model so that each layer reproduces the outputs of the original's.

`prune_oneshot` fits a layer to what its own weights make of its inputs. Given the original, a layer
can also repair the errors of the layers before it. One whose output joins a residual sum is fitted
to that sum, as in K-prune (Park et al., 2024), which repairs the errors of earlier blocks too.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from maskgrad.core.masks import MaskChange, apply_changes, mask_state
from maskgrad.core.running import ExampleInputs, call_model, observing, tensors_in
from maskgrad.core.selection import Owner, ParamRef, param_refs
from maskgrad.pruning.oneshot.admm import Admm, CoupledAdmm
from maskgrad.pruning.oneshot.fitting import Fitter, Method
from maskgrad.pruning.oneshot.moments import joined, sampled_rows
from maskgrad.pruning.oneshot.regression import Regression
from maskgrad.pruning.oneshot.residuals import OnSum, ResidualSums
from maskgrad.pruning.oneshot.walk import BlockVisit, visit_blocks
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import ModuleCall, RowFilter, Use, uses_of

# One batch in this many serves to choose the damping, before it joins the others.
_CHECKED = 5


@dataclass
class Importance:
    """How much errors in one layer's outputs matter to the model's.

    Attributes:
        outputs: For each output, as (matrices, outputs).
        rows: For each of the `sampled_rows`, by the number of the batch and of the layer's call.
        correlations: Those between the effects of errors in any two outputs, if they are known.
    """

    outputs: Tensor
    rows: Mapping[tuple[int, int], Tensor]
    correlations: Tensor | None

    @cached_property
    def _typical_row(self) -> float:
        return float(torch.cat(list(self.rows.values())).median()) if self.rows else 1.0

    def row_weights(self, key: tuple[int, int], x: Tensor) -> Tensor:
        """Return the weights of the rows of `x`. Rows that were not measured count as typical."""
        known = self.rows.get(key)
        if known is None or len(known) != x.shape[1]:
            return x.new_full((x.shape[1],), self._typical_row)
        return known


@dataclass
class _LayerCall:
    """What a layer gave in one call, on the sampled rows.

    Attributes:
        outputs: As (matrices, rows, outputs), by the number of the first matrix.
        is_summed: Whether the other term of a residual sum has been added to them.
        is_rectified: Whether that sum goes into a ReLU or the like.
    """

    outputs: dict[int, Tensor]
    is_summed: bool = False
    is_rectified: bool = False


# The original's calls of each weight, by its name and the number of the batch.
_Targets: TypeAlias = dict[tuple[str, int], list[_LayerCall]]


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

    owned = {owner: ref for ref in param_refs(model) for owner in ref.owners}
    done, last = 0, next(reversed(list(densities)), None)
    with observing(original), observing(model):
        teachers = visits(original)
        for student in visits(model):
            # A block whose units are all pruned may be skipped, and then comes last.
            teacher = next((visit for visit in teachers if visit.name == student.name), None)
            if teacher is None:
                break
            stages, targets = _record_targets(teacher, len(batches))
            weights = {weight.ref.name: weight for weight in student.weights}
            # A layer that the batches do not reach is pruned by magnitude.
            stages.append([name for name in weights if not any(name in stage for stage in stages)])
            for names in stages:
                stage = [weights[name] for name in names]
                fitting, checking = (
                    {w: _new_regression(w, owned, targets, w.ref.name == last) for w in stage}
                    for _ in range(2)
                )
                for number in range(len(batches)):
                    part = checking if number % _CHECKED == _CHECKED - 1 else fitting
                    _add_errors(student, part, targets, importance, number, len(batches))
                for weight in stage:
                    moments = fitting.pop(weight)
                    damping = moments.best_damping(checking[weight])
                    moments.absorb(checking.pop(weight))
                    if weight.ref.name == last and moments.has_few_rows and moments.columns is None:
                        # A fit would favour the classes that the batches have, so go by magnitude.
                        change = Fitter(Admm, damping, None).fit(weight, None).change
                    else:
                        change = _fit(weight, moments, damping, importance.get(weight.ref.name))
                    bias = _bias_of(weight, owned)
                    shifts = [_fit_bias(bias, weight, change, moments)] if bias else []
                    apply_changes(model, [change, *shifts])
                    show((done := done + 1) / len(densities))


def _read_call(
    weight: ChosenWeight, use: Use, call: ModuleCall, output: object, rows: RowFilter
) -> _LayerCall:
    if use.channel_axis is not None:
        first = tensors_in(output)[0]
        return _LayerCall({0: use.outputs(first, use.output_rows(first, call, rows))})
    # Each model routes its own tokens to an expert, so experts have no rows in common.
    if weight.layout.axes.experts is not None:
        return _LayerCall({})
    matrices = weight.layout.as_matrices(weight.ref.parameter)
    inputs = joined(use.inputs(call, rows))
    return _LayerCall(
        {first: x @ matrices[first : first + len(x)].mT for first, x in inputs.items()}
    )


def _add_residual(found: _LayerCall, use: Use, rows: Tensor | None, residual: Tensor) -> None:
    found.outputs[0] += use.outputs(residual, rows)
    found.is_summed = True


def _record_targets(
    visit: BlockVisit[ExampleInputs], count: int
) -> tuple[list[list[str]], _Targets]:
    """Run the original's block on all batches. Returns the stages, and what each layer gave.

    A stage names the layers that share an input, and so can be measured in one pass.
    """
    stages: list[list[str]] = []
    targets: _Targets = {}
    followed: dict[OnSum, _LayerCall] = {}
    last_input = None

    def record(number: int, call: ModuleCall, uses: list[tuple[ChosenWeight, Use]]) -> object:
        nonlocal last_input
        output = call.run()
        for weight, use in uses:
            name, rows = weight.ref.name, sampled_rows(visit.padding, weight.layout, number, count)
            if not any(name in stage for stage in stages):
                if call.input is not last_input or len(uses) > 1:
                    stages.append([])
                stages[-1].append(name)
                last_input = call.input
            found = _read_call(weight, use, call, output, rows)
            targets.setdefault((name, number), []).append(found)
            if use.channel_axis is not None:
                first = tensors_in(output)[0]
                mask = use.output_rows(first, call, rows)
                sums.follow(first, on_sum := partial(_add_residual, found, use, mask))
                followed[on_sum] = found
        return output

    for number in range(count):
        with visit.watching(visit.weights, partial(record, number)), ResidualSums() as sums:
            visit.run(number, is_last=True)
        for on_sum in sums.rectified:
            followed[on_sum].is_rectified = True
    return stages, targets


def _add_errors(
    visit: BlockVisit[ExampleInputs],
    moments: Mapping[ChosenWeight, Regression],
    targets: _Targets,
    importance: Mapping[str, Importance],
    number: int,
    count: int,
) -> None:
    """Run the pruned block on one batch as far as these layers, and add their inputs and errors."""
    waiting = {weight: targets.pop((weight.ref.name, number), []) for weight in moments}
    calls, sums = Counter[ChosenWeight](), ResidualSums()
    pending = sum(map(len, waiting.values()))

    def measure(call: ModuleCall, uses: list[tuple[ChosenWeight, Use]]) -> object:
        output = call.run()
        for weight, use in uses:
            if calls[weight] < len(waiting[weight]):
                measure_use(weight, use, call, output)
        return output

    def measure_use(weight: ChosenWeight, use: Use, call: ModuleCall, output: object) -> None:
        index, rows = calls[weight], sampled_rows(visit.padding, weight.layout, number, count)
        calls[weight] += 1
        target, found = waiting[weight][index], _read_call(weight, use, call, output, rows)
        inputs, known = joined(use.inputs(call, rows)), importance.get(weight.ref.name)

        def finish() -> None:
            nonlocal pending
            for first, x in inputs.items():
                row_weights = known.row_weights((number, index), x) if known else None
                moments[weight].add(number, first, x, row_weights)
                made, wanted = found.outputs.get(first), target.outputs.get(first)
                # A model that selects among its tokens may select more or fewer than the original.
                if made is not None and wanted is not None and made.shape == wanted.shape:
                    moments[weight].add_outputs(first, x, row_weights, made, wanted)
            if not (pending := pending - 1):
                raise _StageDone

        def finish_with(residual: Tensor) -> None:
            _add_residual(found, use, mask, residual)
            finish()

        if target.is_summed:
            mask = use.output_rows(first := tensors_in(output)[0], call, rows)
            sums.follow(first, finish_with)
        else:
            finish()

    if pending:
        with suppress(_StageDone), visit.watching(list(moments), measure), sums:
            visit.run(number)


def _new_regression(
    weight: ChosenWeight, owned: Mapping[Owner, ParamRef], targets: _Targets, is_last: bool
) -> Regression:
    is_read = ~weight.layout.as_matrices(mask_state(weight.ref).pruned).all(1).all(0)
    columns = None if is_read.all() else is_read.nonzero().flatten()
    has_bias = _bias_of(weight, owned) is not None
    # In a plain residual stream and at the end no activation follows, so the least error is best.
    keeps_variance = any(
        call.is_rectified if call.is_summed else not is_last
        for call in targets.get((weight.ref.name, 0), ())
    )
    return Regression(weight.layout, weight.ref.parameter, has_bias, columns, keeps_variance)


def _bias_of(weight: ChosenWeight, refs: Mapping[Owner, ParamRef]) -> ParamRef | None:
    """Return the bias that is added to this weight's outputs alone, if it can be changed."""
    ref = refs.get((weight.ref.owners[0][0], "bias"))
    is_own = ref and len(ref.owners) == len(weight.uses) == 1 and weight.uses[0].channel_axis
    return ref if ref and is_own and ref.parameter.requires_grad and not ref.storage else None


def _fit(
    weight: ChosenWeight, moments: Regression, damping: float, importance: Importance | None
) -> MaskChange:
    """Find the dense weight that best removes the errors, and then the pruned one nearest to it."""
    layout, columns = weight.layout, moments.columns
    read = slice(None) if columns is None else columns
    target = layout.as_matrices(weight.ref.parameter.detach()).clone()
    grams = target.new_zeros(layout.count, layout.features, layout.features)
    for number in range(layout.count):
        gram = moments.gram(number)
        grams[number, read if columns is None else columns[:, None], read] = gram
        target[number][:, read] = moments.fitted(number, target[number][:, read], gram, damping)
    target.masked_fill_(layout.as_matrices(mask_state(weight.ref).pruned), 0)
    method: Method = Admm
    if importance and importance.correlations is not None:
        method = partial(CoupledAdmm, correlations=importance.correlations)
    # `damping` suits the noise in the errors. What the pruned elements gave is free of that noise.
    fitter = Fitter(method, moments.damping(0), None)
    return fitter.fit(weight, grams, target, importance.outputs if importance else None).change


def _fit_bias(
    bias: ParamRef, weight: ChosenWeight, change: MaskChange, moments: Regression
) -> MaskChange:
    """Let the bias take up the mean error that is left after the weight's `change`."""
    assert change.values is not None
    layout, read = weight.layout, slice(None) if moments.columns is None else moments.columns
    old = layout.as_matrices(weight.ref.parameter.detach())
    written, values = map(layout.as_matrices, change.values)
    new = torch.where(written, values, old * ~layout.as_matrices(change.state.pruned))
    shifts = [
        moments.mean_error(number) - (new[number] - old[number])[:, read] @ moments.mean(number)
        for number in range(layout.count)
    ]
    state = mask_state(bias)
    return MaskChange(bias, state, (state.trainable, bias.parameter + torch.cat(shifts)))
