"""Steps under way, and the order of step hooks."""

from collections.abc import Callable

from torch.optim import Optimizer

from maskgrad._torch.checks import refuse_this_torch
from maskgrad._torch.shared import HOOK_KEY, running_calls


def running_steps(thread: int | None = None) -> list[Optimizer]:
    """The optimizer of each `step()` under way on a thread: twice under `super().step()`.

    The stack is the only count that stays right when a step raises, since no hook runs then.
    """
    frames = running_calls("torch.optim.optimizer", "wrapper", thread)
    return [frame.f_locals["self"] for frame in frames]


def check_inside_step(optimizer: Optimizer) -> None:
    """In a step hook: raise if `running_steps` does not see the step that called it."""
    if not any(running is optimizer for running in running_steps()):
        refuse_this_torch(
            "masks that change during a step, or a step that calls super().step(), may let "
            "frozen elements move"
        )


def set_first_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Run `hook` after each step, before the optimizer's other hooks see the parameters."""
    hooks = optimizer._optimizer_step_post_hooks
    if next(iter(hooks), None) != HOOK_KEY:
        hooks[HOOK_KEY] = hook
        hooks.move_to_end(HOOK_KEY, last=False)  # type: ignore[attr-defined]
