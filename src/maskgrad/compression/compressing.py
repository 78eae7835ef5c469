"""`compress`, which runs the stages on a copy and then gives the model their result."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import Tensor, nn

from maskgrad.compression.batches import Batches
from maskgrad.compression.form import Form, pruned
from maskgrad.compression.measuring import measure_layers
from maskgrad.compression.outputs import Comparison, Runner, has_half_precision, working_copy
from maskgrad.compression.recovery import checked_duration, copy_values, distil
from maskgrad.compression.report import CompressionReport
from maskgrad.compression.shrinking import Shrinking
from maskgrad.compression.sparsifying import Sparsifying
from maskgrad.compression.targets import Target
from maskgrad.compression.timing import evaluating, seconds_of
from maskgrad.compression.trials import Trial, error_factors
from maskgrad.core.masks import mask_state, uninterrupted
from maskgrad.core.running import ExampleInputs, call_model, observing
from maskgrad.core.selection import ParamRef, Params, check_module, choose_params, param_refs
from maskgrad.errors import MaskError
from maskgrad.pruning import (
    Importance,
    check_writable,
    checked_device,
    group_for,
    progress_bar,
    refit_to_original,
    usage_of,
    uses_of,
)

# Calibration takes as many inputs as cost this many multiply-adds, and for a large model so many
# for each weight. It counts work, not seconds, so that the result does not depend on the load.
_CALIBRATION_MACS, _MACS_PER_WEIGHT, _MOST_BATCHES = 1e12, 12_288, 256
_HELD_OUT_SHARE = 0.15


def compress(
    model: nn.Module,
    inputs: Iterable[ExampleInputs],
    speedup: float | None = None,
    *,
    keep_macs: float | None = None,
    sparsity: float | None = None,
    how: str = "shrink",
    exclude: Params = None,
    uniform: bool = False,
    steps: int | None = None,
    minutes: float | None = None,
    evaluate: Callable[[nn.Module], object] | None = None,
    device: torch.device | str | int | None = None,
    progress: bool = True,
) -> CompressionReport:
    """Make a trained model faster in place, and keep its outputs close. Returns a report.

    It measures what each layer costs and how much it matters, prunes where that hurts least, refits
    what stays to the original's activations, shrinks or packs, and ends with `mg.recover`. The work
    is done on a copy, so an error leaves `model` as it was. Ctrl-C during recovery ends that stage
    and keeps the result. Make a new optimizer afterwards.

    Give one of `speedup`, `keep_macs` and `sparsity`. A target out of reach raises.

    Args:
        model: A plain module that returns tensors, alone or in tuples, dicts or the like.
        inputs: Batches without labels, each a tensor, a tuple of arguments or a dict of keyword
            arguments. They are read once, and a tenth is held out. Padding does not count.
        speedup: How many times as fast the model is to be on the first batch. It is timed where the
            model is, with torch's current number of threads.
        keep_macs: The fraction of the first batch's multiply-adds to keep, at most.
        sparsity: The fraction to remove of the elements of all weights that can be pruned.
        how: `"shrink"` removes heads, neurons and channels, and gives smaller plain modules for any
            device. `"sparse"` removes single elements and packs the model, for the CPU. Its speed
            is that of `mg.fuse(model, batch)`.
        exclude: Names or patterns of parameters that are not to be pruned. Nor are those with
            frozen elements, unless the whole model has `requires_grad=False`.
        uniform: Shrink to sizes that the model's config can express, so that `from_pretrained`
            loads it without maskgrad. That costs some accuracy.
        steps: The number of steps of recovery. With it, and a target other than `speedup`, the
            result is the same in every run.
        minutes: The time for recovery. Without either, two minutes or ten passes over the inputs.
        evaluate: Called with the model before, and with its compressed copy. The report shows
            what it returns, such as an accuracy.
        device: Where copies of the model are measured, refitted and trained.
        progress: Whether each long stage shows a bar on a terminal.

    >>> import torch, maskgrad as mg
    >>> from torch import nn
    >>> _ = torch.manual_seed(0)
    >>> model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 4))
    >>> report = mg.compress(model, torch.randn(640, 8).split(32), keep_macs=0.25, steps=20)
    >>> model[0].out_features, report.error < 0.2
    (32, True)
    """
    check_module(model)
    target, place = Target(speedup, keep_macs, sparsity), checked_device(device)
    _check_options(model, how, uniform, evaluate)
    checked_duration(steps, minutes, 0)
    held = _held_parameters(model, exclude)
    stages: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[Callable[[float], None]]:
        start = perf_counter()
        with progress_bar(f"Stage: {name}" if progress else None, 100) as show:
            yield lambda done: show(round(100 * done), "")
        stages[name] = stages.get(name, 0) + perf_counter() - start

    with torch.inference_mode(False):
        with stage("allocate"):
            batches = Batches(inputs)
            example = Runner(model).placed(batches.example)
            comparison = _first_run(model, example)
            usage = usage_of(model, example)
            form: Form = (
                Sparsifying(model, example, held, usage)
                if how == "sparse"
                else Shrinking(model, example, held, target.fraction, uniform)
            )
            target.prepare(form, model, example, usage)
        before = _evaluated(model, evaluate)
        is_converted = place is not None or has_half_precision(model)
        original = working_copy(model, place) if is_converted else model
        calibration, measured = _limit_work(batches, Runner(original), form)

        with stage("measure") as show:
            importance, trials = _measure(original, form, calibration, measured, comparison, show)
            form.scale_errors(
                error_factors(original, trials, batches.validation, comparison, form.tries_blocks)
            )
            del trials
        with stage("allocate") as show:
            plan = target.find_plan(form, model, example, usage, show)
            masks, densities = form.masks(plan)
        with stage("refit") as show:
            student = pruned(working_copy(original, None), masks)
            refit_to_original(student, original, calibration, densities, importance, show)
            del importance
            masks = masks or {
                ref.name: ~mask_state(ref).pruned for ref in param_refs(student) if ref.name in plan
            }
        with stage("pack" if how == "sparse" else "shrink"):
            form.finish(student, Runner(student).placed(example))
        start = perf_counter()
        duration = checked_duration(steps, minutes, len(batches.training))
        taken = distil(student, original, batches, duration, progress)
        stages["recover"] = perf_counter() - start

        result = student
        if is_converted:
            _take_over(result := copy.deepcopy(model), student, form, masks, example)
        with observing(result), observing(model):
            runners = Runner(result), Runner(model)
            agreement, error = comparison.agreement(
                (runners[0](batch), runners[1](batch)) for batch in batches.test
            )
        new_seconds, old_seconds = seconds_of(form.for_timing(result, None), model, example)
        report = CompressionReport(
            how=how,
            speedup=old_seconds / new_seconds,
            seconds=(old_seconds, new_seconds),
            bytes=(_bytes(model), _bytes(result)),
            macs=(form.macs({}), form.macs(plan)),
            agreement=agreement,
            agreement_kind="same top class" if comparison.has_scores else "cosine similarity",
            error=error,
            evaluation=None if evaluate is None else (before, _evaluated(result, evaluate)),
            kept=form.kept(plan),
            steps=taken,
            stages=stages,
        )
        target.check_met(report.speedup)
        _take_over(model, student, form, masks, example)
    return report


def _check_options(model: nn.Module, how: object, uniform: object, evaluate: object) -> None:
    if how not in ("shrink", "sparse"):
        raise MaskError(f"how: got {how!r}, expected 'shrink' or 'sparse'.")
    if not isinstance(uniform, bool) or (uniform and how == "sparse"):
        raise MaskError(
            f"uniform: got {uniform!r} with how={how!r}, expected False, or True with how='shrink'."
        )
    if not (evaluate is None or callable(evaluate)):
        raise MaskError(f"evaluate: got {evaluate!r}, expected a function that takes the model.")
    if group_for(model, None) is not None:
        raise MaskError(
            "model: is spread over ranks, but compress runs in one process. Call it on the bare "
            "model with steps=0, and then mg.recover under DistributedDataParallel."
        )
    for ref in param_refs(model):
        check_writable(ref)
        if how == "sparse" and not ref.parameter.is_cpu:
            raise MaskError(
                f"{ref.name}: is on {ref.parameter.device}, but how='sparse' gives a model for the "
                "CPU. Call model.cpu() first, and pass device= to do the work elsewhere."
            )


def _held_parameters(model: nn.Module, exclude: Params) -> list[str]:
    """List the names of the parameters that are excluded or have frozen elements."""
    refs = param_refs(model)
    has_gradients = any(ref.parameter.requires_grad for ref in refs)
    names = [] if exclude is None else [ref.name for ref in choose_params(model, exclude)]
    for ref in refs:
        state = mask_state(ref)
        if (state.effectively_frozen if has_gradients else state.frozen).any():
            names.append(ref.name)
    return names


def _first_run(model: nn.Module, example: ExampleInputs) -> Comparison:
    with observing(model):
        try:
            call_model(model, example)
        except Exception as error:
            raise MaskError(
                f"inputs: the model fails on the first batch ({type(error).__name__}: {error}). "
                "Each batch has to be a tensor, a tuple of the model's arguments or a dict of its "
                "keyword arguments. Leave out labels: (x for x, y in loader)."
            ) from error
        return Comparison(Runner(model)(example))


def _limit_work(batches: Batches, original: Runner, form: Form) -> tuple[list[ExampleInputs], int]:
    """Bound the work: cut the held-out batches down, and choose those to refit on.

    Returns the latter, and how many of them to measure on.
    """
    weights = sum(original.model.get_parameter(name).numel() for name in form.kept({}))
    budget, macs = max(_CALIBRATION_MACS, _MACS_PER_WEIGHT * weights), max(form.macs({}), 1)
    batches.validation = batches.first(batches.validation, _HELD_OUT_SHARE * budget / macs)
    batches.test = batches.first(batches.test, _HELD_OUT_SHARE * budget / macs)
    # Refitting runs only the blocks that are pruned, and so not a language model's head.
    pruned_macs = max(macs - form.macs(form.smallest()), macs / 4)
    measuring, refitting = form.measuring_work, form.refitting_work
    chosen = batches.first(batches.training, refitting * budget / pruned_macs)[:_MOST_BATCHES]
    return list(map(original.placed, chosen)), len(batches.first(chosen, measuring * budget / macs))


def _measure(
    model: nn.Module,
    form: Form,
    batches: list[ExampleInputs],
    count: int,
    comparison: Comparison,
    show: Callable[[float], None],
) -> tuple[dict[str, Importance], dict[ParamRef, Trial]]:
    refs = [ref for ref in param_refs(model) if ref.name in form.refitted]
    uses, importance, trials = uses_of(model, refs), {}, {}
    for statistics in measure_layers(model, uses, batches, count, comparison, show):
        trials[statistics.ref] = form.add(statistics)
        importance[statistics.ref.name] = statistics.importance()
    return importance, trials


def _take_over(
    model: nn.Module,
    student: nn.Module,
    form: Form,
    masks: Mapping[str, Tensor],
    example: ExampleInputs,
) -> None:
    """Repeat on `model` what has worked on its copy, so that its submodules stay the user's."""
    is_for_inference = not any(parameter.requires_grad for parameter in model.parameters())
    with uninterrupted():
        if is_for_inference:
            model.requires_grad_()
        form.finish(pruned(model, masks), example)
        copy_values(student, model)
        if is_for_inference:
            model.requires_grad_(False)


def _evaluated(model: nn.Module, evaluate: Callable[[nn.Module], object] | None) -> object:
    if evaluate is None:
        return None
    with evaluating(model):
        result = evaluate(model)
    return result.item() if isinstance(result, Tensor) and result.numel() == 1 else result


def _bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
