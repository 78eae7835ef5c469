"""Gradient hooks, the state of a backward pass, and activation checkpoints."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from maskgrad._torch.checks import checked_once
from maskgrad._torch.shared import HOOK_KEY, running_calls


def set_gradient_hooks(
    tensor: Tensor,
    incoming: Callable[..., object] | None,
    accumulated: Callable[..., object] | None,
) -> None:
    """Install or remove the library's two hooks, first in line, whatever `requires_grad` is."""
    _check_gradient_hooks()
    for attribute, hook in (
        ("_backward_hooks", incoming),
        ("_post_accumulate_grad_hooks", accumulated),
    ):
        hooks = getattr(tensor, attribute) or OrderedDict()
        others = {key: other for key, other in hooks.items() if key != HOOK_KEY}
        # Autograd goes by the order of insertion, and ignores `move_to_end`.
        hooks.clear()
        hooks.update({HOOK_KEY: hook} if hook else {})
        hooks.update(others)
        # Assigning also reconnects a table that `swap_tensors` has cut off from autograd.
        setattr(tensor, attribute, hooks)


@checked_once("frozen and pruned elements may get a gradient, which clipping would count")
def _check_gradient_hooks() -> bool:
    order: list[str] = []
    tensor = torch.ones(1, requires_grad=True)
    tensor.register_hook(lambda _: order.append("other"))
    set_gradient_hooks(tensor, lambda _: order.append("first"), lambda _: order.append("last"))
    tensor.sum().backward()
    return order == ["first", "other", "last"]


def register_first_gradient_hook(tensor: Tensor, hook: Callable[..., object]) -> RemovableHandle:
    """Have `hook` see the gradient before the library's own hook masks it."""
    handle = tensor.register_hook(hook)
    hooks = tensor._backward_hooks or {}
    # Autograd reads the table as a plain dict, on which `move_to_end` has no effect.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def only_accumulation_follows(hook: Callable[..., object]) -> bool:
    """Inside a leaf's gradient hook: whether the gradient goes to `.grad` and nowhere else."""
    node = torch._C._current_autograd_node()
    leaf = getattr(node, "variable", None)
    if leaf is None or list(leaf._backward_hooks.values()) != [hook]:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf whose gradient `autograd.grad` returns.
        return False


def is_needed(ctx: torch.autograd.function.FunctionCtx, position: int) -> bool:
    """Whether this backward pass will use the gradient of a Function's input at `position`.

    `needs_input_grad` alone would also compute what `autograd.grad(inputs=...)` did not ask for.
    """
    if not ctx.needs_input_grad[position]:  # type: ignore[attr-defined]
        return False
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[position][0])  # type: ignore[attr-defined]
    except RuntimeError:  # Raised for a leaf whose gradient `autograd.grad` returns.
        return True


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a gradient hook: run `callback` when this backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes; this is the next one's number."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    """The number that `next_node_number` gave out for this node."""
    return node._sequence_nr()


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, as opposed to `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autograd_context() -> tuple[bool, FunctionType | None]:
    """Differs between the inside and the outside of either kind of checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.is_grad_enabled(), cast(FunctionType, hooks[0]) if hooks else None


def running_checkpoints() -> list[tuple[object, str]]:
    """For checkpoints now in their forward pass, where each keeps the function to run again."""
    # A checkpoint imports Dynamo, which takes too long to do just for the check.
    if "torch._dynamo" in sys.modules:
        _check_checkpoints()
    found: list[tuple[object, str]] = []
    grad_enabled, pack_hook = autograd_context()
    is_checkpoint = getattr(pack_hook, "__qualname__", "").startswith("_checkpoint_hook.")
    if is_checkpoint and pack_hook and pack_hook.__closure__:
        cell = pack_hook.__closure__[pack_hook.__code__.co_freevars.index("frame")]
        found.append((cell.cell_contents, "recompute_fn"))
    if not grad_enabled:
        for frame in running_calls("torch.utils.checkpoint", "forward"):
            found.append((frame.f_locals["ctx"], "run_function"))
    return found


def in_recomputation() -> bool:
    """Whether a checkpoint is running its function again, in a backward pass."""
    return torch._C._current_graph_task_id() != -1 and any(
        any(running_calls("torch.utils.checkpoint", name)) for name in ("backward", "recompute_fn")
    )


@checked_once(
    "a checkpoint that is recomputed outside its mg.masked or mg.fixed_draw block goes unnoticed, "
    "and gives wrong gradients"
)
def _check_checkpoints() -> bool:
    from torch.utils.checkpoint import checkpoint

    seen = []

    def function(x: Tensor) -> Tensor:
        is_inside = any(hasattr(*place) for place in running_checkpoints())
        seen.append("again" if in_recomputation() else is_inside)
        return x.sin()

    for reentrant in (True, False):
        x = torch.ones((), requires_grad=True)
        checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
    return seen == [True, "again"] * 2
