"""The optimizer hooks that run the projections around each `optimizer.step()`."""

import operator
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import local
from maskgrad.core.masks.optimizers.optimizer_state import (
    align_weight_copies,
    drop_history_that_moves_held,
    lift_zero_variances,
    parameters_of,
)
from maskgrad.core.masks.optimizers.projections import PROJECTIONS
from maskgrad.core.masks.optimizers.releasing import reset_waiting
from maskgrad.core.masks.tensors import ParamMasks, StepId, is_bare, masks_on
from maskgrad.errors import MaskError

_RETIRED = "_maskgrad_retired"
_LOST_MASKS = "_maskgrad_lost_masks"


@_torch.never_compiled
def before_step(
    optimizer: Optimizer, arguments: tuple[object, ...], keywords: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """Prepare the projections. This is a global hook, so that no optimizer needs wrapping."""
    _torch.check_inside_step(optimizer)
    _torch.check_compiled_code()
    if _is_nested(optimizer):
        return None
    _prepare_new_parameters(optimizer)
    _recover(optimizer)
    _prepare_projections(optimizer)
    if isinstance(optimizer, LBFGS):
        drop_history_that_moves_held(optimizer)
    if callable(closure := keywords.get("closure")):
        return arguments, {**keywords, "closure": _guarded(closure, optimizer)}
    if len(arguments) > 1 and callable(closure := arguments[1]):
        return (arguments[0], _guarded(closure, optimizer), *arguments[2:]), keywords
    return None


@_torch.never_compiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    _project(optimizer)
    if not _is_nested(optimizer):
        _finish(optimizer)
        align_weight_copies(optimizer)


def settle_running_steps() -> None:
    """Undo what steps under way have done to held elements, before the masks change."""
    for optimizer in _torch.running_steps():
        _project(optimizer)


def join_running_steps() -> None:
    """Make the steps under way hold masks that a hook or a closure has just set."""
    for optimizer in _torch.running_steps():
        if not state.step_of(optimizer).in_closure:
            _prepare_projections(optimizer)


def retire(parameter: Tensor, message: str) -> None:
    """Have any optimizer that still holds `parameter` refuse to step, with this message."""
    parameter.__dict__[_RETIRED] = message


def require_new_masks(parameter: Tensor, event: str) -> None:
    """Have optimizers refuse `parameter`, which has lost its masks, until a call sets new ones."""
    parameter.__dict__[_LOST_MASKS] = (
        f"{event}, which its masks and bounds cannot follow. Mask it again before training, or "
        "call mg.unfreeze on its layer to train all of it."
    )


def accept_masks(parameter: Tensor) -> None:
    """Undo `require_new_masks`."""
    parameter.__dict__.pop(_LOST_MASKS, None)


def _prepare_new_parameters(optimizer: Optimizer) -> None:
    """A parameter's first step: it may have lost its masks in a cast, or been released before."""
    step, tables = state.step_of(optimizer), [p.__dict__ for p in parameters_of(optimizer)]
    if len(tables) != len(step.seen) or not all(map(operator.is_, tables, step.seen)):
        state.reconnect_all()
        reset_waiting(optimizer)
        step.seen = list(tables)


def _recover(optimizer: Optimizer) -> None:
    """Put held elements back if the optimizer's last step raised before its projections ran."""
    step = state.step_of(optimizer)
    if step.finishers:
        step.projections, step.finishers = [], []
        for parameter in parameters_of(optimizer):
            if masks := masks_on(parameter):
                masks.recover(parameter, ended=_step_id(optimizer))


@_torch.never_compiled
def _prepare_projections(optimizer: Optimizer) -> None:
    _finish(optimizer)
    step, step_id = state.step_of(optimizer), _step_id(optimizer)
    for parameter, masks in list(_masked_parameters(optimizer)):
        step.finishers.append(partial(masks.end_step, parameter, step_id))
        masks.begin_step(parameter, step_id)
        step.projections += filter(None, (prepare(parameter, masks) for prepare in PROJECTIONS))
    if step.finishers:
        # Global post-hooks would come too late for an EMA hook on the optimizer.
        _torch.set_first_step_post_hook(optimizer, _after_step)
    if state.without_optimizer:
        _hold_parameters_with_copies()


def _hold_parameters_with_copies() -> None:
    """Parameters with a gradient that no optimizer has claimed may be copied over after this step.

    That is how float32 master weights train a half-precision model.
    """
    for record in list(state.module_masks):
        for parameter in record.parameters.values():
            if (masks := masks_on(parameter)) and masks in state.without_optimizer:
                masks.hold_until_next_use(cast(Tensor, parameter))
    state.without_optimizer.clear()


def _finish(optimizer: Optimizer) -> None:
    step = state.step_of(optimizer)
    step.projections = []
    for finish in step.finishers:
        finish()
    step.finishers = []


def _step_id(optimizer: Optimizer) -> StepId:
    return threading.get_ident(), id(optimizer)


def _project(optimizer: Optimizer) -> None:
    with torch.no_grad():
        for projection in state.step_of(optimizer).projections:
            projection()


def _masked_parameters(optimizer: Optimizer) -> Iterator[tuple[Tensor, ParamMasks]]:
    for parameter in parameters_of(optimizer):
        if message := parameter.__dict__.get(_RETIRED) or parameter.__dict__.get(_LOST_MASKS):
            raise MaskError(message)
        masks = masks_on(parameter)
        if masks is None or not _torch.has_values(local(parameter)):
            continue
        masks.note_optimizer()
        masks.rezero(parameter, thorough=is_bare(parameter))
        # Only a left-over gradient or the history of LBFGS moves a wholly frozen parameter.
        if parameter.requires_grad or parameter.grad is not None or isinstance(optimizer, LBFGS):
            lift_zero_variances(optimizer, parameter, masks)
            yield parameter, masks


def _guarded(closure: Callable[..., object], optimizer: Optimizer) -> Callable[..., object]:
    """Put held values back before each call of the closure, which may read, write or mask them.

    Lightning runs all user code in it, and LBFGS moves parameters between its calls.
    """

    def guarded_closure(*arguments: object, **keywords: object) -> object:
        step = _enter_closure(optimizer)
        try:
            loss = closure(*arguments, **keywords)
        finally:
            step.in_closure = False
        _prepare_projections(optimizer)
        return loss

    return guarded_closure


@_torch.never_compiled
def _enter_closure(optimizer: Optimizer) -> state.Step:
    _project(optimizer)
    step = state.step_of(optimizer)
    _finish(optimizer)
    step.in_closure = True
    return step


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether this is the inner call under `super().step()`, which fires the hooks again."""
    return sum(running is optimizer for running in _torch.running_steps()) > 1
