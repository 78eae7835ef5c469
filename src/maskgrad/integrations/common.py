"""What the callbacks share: making a schedule, and acting just before a framework does."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, Protocol, TypeAlias

from torch import nn
from torch.optim import Optimizer

from maskgrad.errors import MaskError, warn


class Steppable(Protocol):
    """What a callback needs of a schedule."""

    def step(self) -> None: ...

    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state_dict: Mapping[str, object], /) -> None: ...


MakeSchedule: TypeAlias = Callable[[nn.Module, Optimizer], Steppable]

_METHODS = ("step", "state_dict", "load_state_dict")
_EXAMPLE = "lambda model, optimizer: mg.schedules.Gradual(model, optimizer, 0.9, end=1000)"


def checked_maker(make: MakeSchedule | None) -> MakeSchedule | None:
    """`make`, if it is a function or None."""
    if make is not None and not callable(make):
        raise MaskError(
            f"schedule: got {reprlib.repr(make)}, expected a function, since the trainer makes the "
            f"optimizer. For example: {_EXAMPLE}."
        )
    return make


def checked_scope(only: object) -> Literal["trainable", "masks"]:
    """What a checkpoint's file holds, given a callback's `only`."""
    if only is None:
        return "masks"
    if isinstance(only, str) and only == "trainable":
        return "trainable"
    raise MaskError(f'only: got {reprlib.repr(only)}, expected "trainable" or None.')


def start_schedule(
    make: MakeSchedule | None,
    model: nn.Module,
    optimizer: Optimizer,
    saved: Mapping[str, object] | None,
    step: int,
) -> Steppable | None:
    """The schedule, if there is one, where `saved` left it after `step` steps."""
    if make is None:
        return None
    schedule = make(model, optimizer)
    if not all(callable(getattr(schedule, method, None)) for method in _METHODS):
        raise MaskError(
            f"schedule: returned {reprlib.repr(schedule)}, expected an object with the methods "
            f"{', '.join(_METHODS)}. For example: {_EXAMPLE}."
        )
    if saved is not None:
        schedule.load_state_dict(saved)
    elif step:
        warn(
            f"Training resumes at step {step}, but the checkpoint has no schedule, so the schedule "
            "starts from its own step 0. To continue one, save with the same MaskCallback."
        )
    return schedule


def run_around(owner: object, method: str, action: Callable[..., object]) -> None:
    """Replace this object's method by `action`, which gets that method before the arguments."""
    setattr(owner, method, partial(action, getattr(owner, method)))


def run_before(owner: object, method: str, action: Callable[..., None]) -> None:
    """Call `action` with the same arguments before each call of this object's method."""
    run_around(owner, method, partial(_in_turn, action))


def _in_turn(
    action: Callable[..., None],
    method: Callable[..., object],
    /,
    *arguments: object,
    **keywords: object,
) -> object:
    action(*arguments, **keywords)
    return method(*arguments, **keywords)
