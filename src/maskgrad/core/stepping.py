"""Holding elements still through `optimizer.step()`, whatever decay and momentum do."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from maskgrad import _torch
from maskgrad.core import bits
from maskgrad.core.anchor import hold_of, is_bare
from maskgrad.core.distributed import local
from maskgrad.core.hold import Hold
from maskgrad.core.optimizer_state import (
    drop_history_that_moves_held,
    lift_zero_variances,
    parameters_of,
)
from maskgrad.core.record import reconnect_all
from maskgrad.errors import MaskError

_RETIRED = "_maskgrad_retired"


class _Snapshot:
    """The frozen values of one parameter, kept for the length of a step."""

    def __init__(self, parameter: Tensor, hold: Hold) -> None:
        self.parameter = parameter
        self.hold = hold
        values = local(parameter)
        self.sieve = None
        if not parameter.requires_grad:
            self.sieve = values.new_zeros((), dtype=torch.int8).expand(values.shape)
        elif "frozen" in hold.sieves:
            self.sieve = hold.sieve_for("frozen", parameter)
        self.saved = [] if self.sieve is None else bits.save_stopped(values, self.sieve)

    def restore(self) -> None:
        if self.sieve is not None:
            # Through `.data`: a pending backward pass needs no warning about values put back.
            bits.put_back_(local(self.parameter).data, self.sieve, self.saved)
        self.hold.zero_pruned(self.parameter)


# Taken anew for each step, because between steps a user's write to a frozen element counts.
_snapshots: "weakref.WeakKeyDictionary[Optimizer, list[_Snapshot]]" = weakref.WeakKeyDictionary()


def retire(parameter: Tensor, message: str) -> None:
    """Have any optimizer that still holds `parameter` refuse to step."""
    parameter.__dict__[_RETIRED] = message


@_torch.never_compiled
def before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if _is_nested(optimizer):
        return None
    # Left over if the last step raised.
    _snapshots.pop(optimizer, None)
    reconnect_all()
    _take_snapshots(optimizer)
    if isinstance(optimizer, LBFGS):
        drop_history_that_moves_held(optimizer)
    if callable(keywords.get("closure")):
        return arguments, {**keywords, "closure": _guarded(keywords["closure"], optimizer)}
    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], _guarded(arguments[1], optimizer), *arguments[2:]), keywords
    return None


def join_running_steps() -> None:
    """Cover masks set during a step, by a hook or by a closure that began before the first use."""
    for optimizer in _torch.running_steps():
        if optimizer not in _in_closure:
            _take_snapshots(optimizer)


def settle_running_steps() -> None:
    """Undo what steps under way have done to held elements, before the masks change."""
    for optimizer in _torch.running_steps():
        _restore(optimizer)


_in_closure: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def _guarded(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    def guarded_closure(*arguments: Any, **keywords: Any) -> Any:
        # The closure is the user's time: it sees the held values, and may write to them or mask.
        _before_closure(optimizer)
        try:
            loss = closure(*arguments, **keywords)
        finally:
            _in_closure.discard(optimizer)
        _take_snapshots(optimizer)
        return loss

    return guarded_closure


@_torch.never_compiled
def _before_closure(optimizer: Optimizer) -> None:
    _restore(optimizer)
    _snapshots.pop(optimizer, None)
    _in_closure.add(optimizer)


@_torch.never_compiled
def _take_snapshots(optimizer: Optimizer) -> None:
    _snapshots[optimizer] = [_Snapshot(*pair) for pair in _held_by(optimizer)]
    if _snapshots[optimizer]:
        # Global post-hooks would come too late for an EMA hook on the optimizer.
        _torch.set_first_step_post_hook(optimizer, _after_step)


def _held_by(optimizer: Optimizer) -> Iterator[tuple[Tensor, Hold]]:
    for parameter in parameters_of(optimizer):
        if message := getattr(parameter, _RETIRED, None):
            raise MaskError(message)
        hold = hold_of(parameter)
        if hold is None or not _torch.has_values(local(parameter)):
            continue
        hold.sweep(parameter, thorough=is_bare(parameter))
        # Only a left-over gradient or the history of LBFGS moves a wholly frozen parameter.
        if parameter.requires_grad or parameter.grad is not None or isinstance(optimizer, LBFGS):
            lift_zero_variances(optimizer, parameter, hold)
            yield parameter, hold


@_torch.never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _restore(optimizer)
    if not _is_nested(optimizer):
        _snapshots.pop(optimizer, None)


def _restore(optimizer: Optimizer) -> None:
    with torch.no_grad():
        for snapshot in _snapshots.get(optimizer, ()):
            snapshot.restore()


def _is_nested(optimizer: Optimizer) -> bool:
    return sum(running is optimizer for running in _torch.running_steps()) > 1
