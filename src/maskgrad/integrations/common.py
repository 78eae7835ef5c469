"""What the callbacks share: checking arguments, starting a schedule, and wrapping a method."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, Protocol, TypeAlias

from torch import nn
from torch.optim import Optimizer

from maskgrad.errors import MaskError, warn
from maskgrad.pruning import shrunk_sizes


class Steppable(Protocol):
    """What a callback needs of a schedule."""

    def step(self) -> None: ...

    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state_dict: Mapping[str, object], /) -> None: ...


MakeSchedule: TypeAlias = Callable[[nn.Module, Optimizer], Steppable]

_METHODS = ("step", "state_dict", "load_state_dict")
_EXAMPLE = "lambda model, optimizer: mg.schedules.Gradual(model, optimizer, 0.9, end=1000)"


def checked_maker(make: MakeSchedule | None) -> MakeSchedule | None:
    """Return `make`, or raise unless it is a function or None."""
    if make is not None and not callable(make):
        raise MaskError(
            f"schedule: got {reprlib.repr(make)}, expected a function, since the trainer makes the "
            f"optimizer. For example: {_EXAMPLE}."
        )
    return make


def checked_scope(only: object) -> Literal["trainable", "masks"]:
    """Translate a callback's `only` to the scope of the file that it saves."""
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
    """Make the schedule, if there is one, and load its `saved` state from training step `step`."""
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
            f"Training resumes at step {step} from a checkpoint that has no schedule. The "
            "schedule starts here, and counts its steps from 0."
        )
    return schedule


def whole_if_shrunk(model: nn.Module, scope: str) -> str:
    """Widen a scope of masks to the whole model, if a full-size one must be cut to resume it."""
    return "all" if scope == "masks" and shrunk_sizes(model) else scope


def wrap_method(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Have `owner.name(...)` call `wrapper(owner, method, ...)`, unless it does already.

    Only this instance changes, and not its class.
    """
    method = getattr(owner, name)
    if getattr(method, "func", None) is not wrapper:
        setattr(owner, name, partial(wrapper, owner, method))
