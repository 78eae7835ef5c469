"""`audit`: records a step, and runs every check on it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks import parameters_of, trainable
from maskgrad.core.selection import check_module
from maskgrad.diagnostics.auditing.checks import (
    EMPTY_LAYER,
    check_drift,
    check_finite,
    check_membership,
    check_pruned,
    check_registered,
    check_shared_memory,
    check_stale,
    check_statistics,
    explain_absent,
    explain_zero,
    loose_attributes,
    measure_output,
    nothing_trains,
)
from maskgrad.diagnostics.auditing.recording import (
    GradLevel,
    LayerCalls,
    Sandbox,
    TracedStep,
    check_tracing,
)
from maskgrad.diagnostics.auditing.report import CODES, Finding, Report
from maskgrad.errors import MaskError

_MAX_RUNS = 8


def audit(
    model: nn.Module,
    closure: Callable[[], object],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Report:
    """Explain one training step: what gets no gradient, a zero or a NaN one, and why.

    It also finds masks that do more or less than they seem to, such as a pruned filter with a
    live bias. Gradients, buffers, attributes, random state and the optimizer are left as they were.

    Args:
        model: The module to check.
        closure: Runs the model and returns the loss; it may call `backward()` and edit gradients,
            but not step. If it returns `(loss, output, keep)`, the report also says how much
            gradient reaches the kept and the masked elements of `output`. It runs again, up to 8
            times in all, where that tells a fault from a temporary state, so give it a fixed
            batch. Before torch 2.13, call `loss.backward()` and not `torch.autograd.backward`.
        optimizer: One or several, to check against the model too.

    The closure's writes to parameters, and to anything outside the model, are not undone. Compiled
    models run eagerly. Under DDP, call it on every rank; gradients are not synchronised.

    These are not findings:

    - A zero gradient that ends after a step, as that of LoRA's A behind a zero B. The audit moves
      the zeros that do get a gradient, runs again, and reports only what stays zero.
    - A layer skipped or a gate closed by chance. A random step is tried with other draws.
    - A bias that has no effect, as before a batch norm or on an attention key.
    - The -inf of an attention mask, unless a wholly masked row becomes NaN.
    - A unit that unstructured pruning or a triangular mask happens to empty, and a pruned unit's
      trainable bias that gets no gradient.
    - Running statistics behind gates that train, and those of a new batch norm that is frozen
      behind weights that train in part.
    - Unused embedding rows and dead units that weight decay moves.

    >>> import torch, maskgrad as mg
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    >>> report = mg.audit(model, lambda: model[1](model[0](torch.ones(2)).detach()))
    >>> report.ok, [(finding.code, finding.name) for finding in report.findings]
    (False, [('no-grad', '0.weight'), ('no-grad', '0.bias')])
    """
    optimizers = _check_arguments(model, closure, optimizer)
    check_tracing()
    with torch.inference_mode(False), torch.enable_grad(), Sandbox(model) as sandbox:
        held = [parameter for each in optimizers for parameter in parameters_of(each)]
        sandbox.open([*model.parameters(), *held])
        attributes = loose_attributes(model)
        calls = LayerCalls(model)
        with calls.watching():
            step = TracedStep(model, closure, sandbox)
            mask_findings = [
                *check_pruned(calls),
                *check_statistics(model, calls),
                *check_shared_memory(calls),
            ]
        output = measure_output(step.losses, *step.output) if step.output else None
        findings = [
            *mask_findings,
            *check_finite(step),
            *check_stale(step, attributes),
            *check_registered(step, attributes),
            *explain_absent(step, _trainable_at(step, GradLevel.ABSENT)),
            *explain_zero(
                step,
                _trainable_at(step, GradLevel.ZERO),
                [f for f in mask_findings if f.code == EMPTY_LAYER],
            ),
        ]
        if not (step.parameters or any(loss.requires_grad for loss in step.losses)):
            findings.append(nothing_trains(type(model).__name__))
        if optimizers:
            findings += [*check_membership(model, step, optimizers), *check_drift(step, optimizers)]
        left_behind = {
            name: value
            for name, value in loose_attributes(model).items()
            if isinstance(value, Tensor) and not value.is_leaf and value is not attributes.get(name)
        }
        findings = _confirm_with_more_runs(step, sandbox, findings, left_behind)
    # One row for each cause: a zero gradient behind an empty layer names that layer's weight.
    messages = " ".join(finding.message for finding in findings if finding.code == "zero-grad")
    findings = [f for f in findings if f.code != EMPTY_LAYER or f" {f.name} " not in messages]
    return Report(tuple(sorted(findings, key=lambda finding: CODES.index(finding.code))), output)


def _confirm_with_more_runs(
    step: TracedStep, sandbox: Sandbox, findings: list[Finding], left_behind: dict[str, Tensor]
) -> list[Finding]:
    """Run further steps, to drop temporary findings and add those that appear only then.

    A factor that starts at zero, like LoRA's B, blocks its partner for one step only. Chance can
    skip a layer or close a gate. A tensor left in an attribute is stale if the next step uses it.
    """
    unconfirmed = {finding for finding in findings if _may_be_temporary(step, finding)}
    reported = {finding.name for finding in findings if finding.code == "stale-graph"}
    for _ in range(_MAX_RUNS - 1):
        is_blocked = any(step.level(finding.name) == GradLevel.ZERO for finding in unconfirmed)
        nudged = is_blocked and sandbox.nudge_zeros()
        if not (nudged or (unconfirmed and step.was_random) or left_behind):
            break
        step = step.again()
        resolved = {finding for finding in unconfirmed if step.level(finding.name) > GradLevel.ZERO}
        stale = [f for f in check_stale(step, left_behind, carried=True) if f.name not in reported]
        findings = [finding for finding in findings if finding not in resolved] + stale
        unconfirmed, left_behind = unconfirmed - resolved, {}
    return findings


def _trainable_at(step: TracedStep, level: GradLevel) -> dict[str, Tensor]:
    return {
        name: parameter
        for name, parameter in step.parameters.items()
        if step.level(name) == level
        and id(parameter) not in step.behind_stale
        and trainable(parameter).any()
    }


def _may_be_temporary(step: TracedStep, finding: Finding) -> bool:
    if finding.code == "no-grad" and finding.name in step.parameters:
        return id(step.parameters[finding.name]) not in step.trace.first_uses
    return finding.code == "zero-grad"


def _check_arguments(model: nn.Module, closure: object, optimizer: object) -> list[Optimizer]:
    check_module(model)
    if not callable(closure):
        raise MaskError(
            f"closure: got a {type(closure).__name__}, expected a function that runs the model "
            "and returns the loss, such as lambda: criterion(model(x), y)."
        )
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in given if isinstance(each, Optimizer)]
    if optimizer is not None and len(optimizers) < len(given):
        raise MaskError(
            f"optimizer: got a {type(optimizer).__name__}, expected a torch.optim.Optimizer or a "
            "list of them."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or not _torch.has_values(tensor):
            raise MaskError(f"{name}: has no values yet. Initialise the model before the audit.")
        if is_sharded(tensor):
            raise MaskError(f"{name}: is sharded. Audit the model before fully_shard.")
    return optimizers
