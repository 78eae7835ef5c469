"""Gradient hooks, the state of a backward pass, and activation checkpoints."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from maskgrad._torch.shared import HOOK_KEY, running_calls


def set_gradient_hooks(
    tensor: Tensor, incoming: Callable[..., Any] | None, accumulated: Callable[..., Any] | None
) -> None:
    """Install or remove the library's two hooks, first in line, whatever `requires_grad` is."""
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


def register_first_gradient_hook(tensor: Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    """Have `hook` see the gradient before the library's own hook masks it."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    # Autograd reads the table as a plain dict, on which `move_to_end` has no effect.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def only_accumulation_follows(hook: Callable[..., Any]) -> bool:
    """Inside a leaf's gradient hook: whether the gradient goes to `.grad` and nowhere else."""
    node: Any = torch._C._current_autograd_node()
    if not hasattr(node, "variable") or list(node.variable._backward_hooks.values()) != [hook]:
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


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes; this is the next one's number."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, as opposed to `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autograd_context() -> tuple[bool, Any]:
    """Differs between the inside and the outside of either kind of checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.is_grad_enabled(), hooks and hooks[0]


def running_checkpoints() -> list[tuple[Any, str]]:
    """For checkpoints now in their forward pass, where each keeps the function to run again."""
    found: list[tuple[Any, str]] = []
    grad_enabled, pack_hook = autograd_context()
    if getattr(pack_hook, "__qualname__", "").startswith("_checkpoint_hook."):
        cell = pack_hook.__closure__[pack_hook.__code__.co_freevars.index("frame")]
        found.append((cell.cell_contents, "recompute_fn"))
    if not grad_enabled:
        for frame in running_calls("torch.utils.checkpoint", "forward"):
            found.append((frame.f_locals["ctx"], "run_function"))
    return found


def in_recomputation() -> bool:
    return torch._C._current_graph_task_id() != -1 and any(
        any(running_calls("torch.utils.checkpoint", name)) for name in ("backward", "recompute_fn")
    )
