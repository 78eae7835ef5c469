"""Undoes what a forward pass changes: buffers, cached attributes and the random state."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from maskgrad import _torch
from maskgrad.core.computed import evaluating
from maskgrad.core.selection import storage_buffers


@contextmanager
def without_side_effects(model: nn.Module, *, restore_rng: bool = True) -> Iterator[None]:
    """Let `model` run within the block, in its current mode, and leave it as it was.

    On exit, its buffers are restored, and so is each attribute that now holds a tensor or a
    number, `training` included. Within the block, compiled code runs eagerly and DDP does not
    communicate. Parameters, their gradients, masks and hooks are left to the caller.

    Args:
        model: The module that will run.
        restore_rng: Also restore the random state of torch, NumPy and Python. Pass False where
            the user expects another call to draw other batches or other dropout masks.
    """
    with ExitStack() as stack:
        if restore_rng:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(fork_rng(t.device for t in (*model.parameters(), *model.buffers())))
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                # Its broadcast of buffers would hang ranks with unequal numbers of batches.
                flag = "require_forward_param_sync"
                stack.callback(setattr, module, flag, getattr(module, flag))
                setattr(module, flag, False)
                stack.enter_context(module.no_sync())
            if isinstance(module, DistributedDataParallel | LazyModuleMixin):
                # What these two note in their first call stays true afterwards.
                stack.callback(setattr, module, "training", module.training)
            else:
                stack.callback(_restore_attributes, module, dict(vars(module)))
        stack.enter_context(_scratch_buffers(model))
        stack.enter_context(_torch.without_compilation())
        yield


@contextmanager
def observing(model: nn.Module, *, restore_rng: bool = True) -> Iterator[None]:
    """Like `without_side_effects`, in `eval()` and under `no_grad()`, for hooks and tracers.

    Every layer is called: the fast path of torch's transformer layers, which skips their
    children and turns padded batches into nested tensors, is switched off.
    """
    fast_path = torch.backends.mha
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_side_effects(model, restore_rng=restore_rng))
        stack.enter_context(evaluating(model.modules()))
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        yield


@contextmanager
def fork_rng(devices: Iterable[torch.device]) -> Iterator[None]:
    """Restore torch's generators on exit: that of the CPU, and those of `devices`."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in set(devices):
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def _scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Swap in copies of the buffers. Writing old values back would invalidate a graph."""
    copies: dict[int, Tensor] = {}
    with ExitStack() as undo:
        for module in model.modules():
            buffers, constant = _torch.own_buffers(module), storage_buffers(module)
            for name, buffer in list(buffers.items()):
                if buffer is not None and not buffer.requires_grad:
                    undo.callback(buffers.__setitem__, name, buffer)  # TorchScript's is no dict.
                    if name not in constant:
                        buffers[name] = copies.setdefault(id(buffer), buffer.clone())
        yield


def _restore_attributes(module: nn.Module, before: dict[str, object]) -> None:
    # A cache in a buffer often has its length in an attribute, so the two must go back together.
    attributes = vars(module)
    for name, value in list(attributes.items()):
        if isinstance(value, Tensor | int | float):
            if name in before:
                attributes[name] = before[name]
            elif not isinstance(value, bool):  # A flag may say that hooks are now installed.
                del attributes[name]
