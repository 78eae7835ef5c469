"""Masks on a module, which bring them back when torch copies or replaces a parameter."""

import copy
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import check_replicas, is_sharded, local
from maskgrad.core.masks import bits
from maskgrad.core.masks.param_masks import ParamMasks, in_shared_memory, warn_of_discarded
from maskgrad.core.masks.replacing import (
    can_follow,
    check_departed,
    inherited,
    is_quantized,
    on_replacing_child,
)
from maskgrad.core.masks.replicas import on_wrapping, rezero_replica
from maskgrad.core.masks.stepping import before_step
from maskgrad.core.masks.tensor_hooks import follow_copies, hook_tensor, masks_on, unhook_tensor
from maskgrad.core.selection import ComputedWeight, Owner, ParamRef
from maskgrad.errors import MaskError, warn

# Pickles of masked modules have this key.
_MASKS = "_maskgrad_record"

on_first_use: list[Callable[[], None]] = []
"""What files above this one want installed together with the global hooks."""
_CHAINS = "_maskgrad_parametrizations"


class ModuleMasks:
    """The masks of one module's parameters, by name. Pickles name this class.

    The masks on a tensor are the truth. These are for when it has lost them: after a copy, a cast
    that swaps tensors, `assign=True` or `fully_shard`. They are an attribute of the module, so
    `deepcopy` and pickle copy them with it, and `__setstate__` hooks them to the new parameters.
    """

    def __init__(self, parameters: dict[str, nn.Parameter | None]) -> None:
        # The module's table and not the module, which would be a reference cycle.
        self.parameters = parameters
        self.by_name: dict[str, ParamMasks] = {}
        self.module_is_called = False
        state.module_masks.add(self)

    def __getstate__(self) -> dict[str, object]:
        in_step = [name for name, masks in self.by_name.items() if masks.is_in_step]
        # The parameters may have been copied already, as an interrupted step left them.
        pairs = {name: pair for name in in_step if (pair := self.reconnect_one(name))}
        self.reconnect()
        return {**self.__dict__, "mended": {name: pair[0].data for name, pair in pairs.items()}}

    def __setstate__(self, attributes: dict[str, object]) -> None:
        # Unpickling may be the first use in this process.
        install_global_hooks()
        self.__dict__.update(attributes)
        for name, values in self.__dict__.pop("mended", {}).items():
            cast(Tensor, self.parameters[name]).data.copy_(values)
        state.module_masks.add(self)
        _save_shared(self.reconnect())

    def reconnect(self) -> list[tuple[Tensor, ParamMasks]]:
        """Give each current parameter its masks, and return the pairs."""
        return [pair for name in list(self.by_name) if (pair := self.reconnect_one(name))]

    def reconnect_one(self, name: str) -> tuple[Tensor, ParamMasks] | None:
        """The same for one name. None if that has no masks or no parameter."""
        parameter, masks = self.parameters.get(name), self.by_name.get(name)
        if masks is None or not isinstance(parameter, nn.Parameter):
            return None
        current = masks_on(parameter)
        if current is not masks:
            # The caller's own tensors stand in for the parameters only during that call.
            if _torch.in_functional_call():
                return None
            current = self.by_name[name] = current or _hand_over(masks, parameter)
        current.recover(parameter)
        return parameter, current

    def rezero(self, watch: bool = False) -> None:
        """Zero what has been written to pruned elements, and say so."""
        with _torch.outside_transforms():
            for parameter, masks in self.reconnect():
                check_replicas(parameter, masks.name, list(masks.keep_bits.values()))
                shard = _torch.shard_behind(parameter) if masks.sharded else None
                if shard is None:
                    masks.rezero(parameter, thorough=True, watch=watch)
                else:
                    (masks_on(shard) or masks).rezero_gathered(parameter, shard)

    def before_load(self, state_dict: dict[str, object], prefix: str, *_: object) -> None:
        """Cut pruned elements from a copy, since `assign=True` keeps the caller's memory."""
        self.reconnect()
        for name, masks in self.by_name.items():
            source = state_dict.get(prefix + name)
            if "pruned" not in masks.keep_bits or not isinstance(source, Tensor):
                continue
            if source.shape != masks.shape or not _torch.has_values(local(source)):
                continue
            if is_sharded(source):
                keep = masks.keep_bits_for("pruned", source)
            else:
                keep = masks.keep_bits["pruned"].to(source.device)
            if count := bits.count_dropped(local(source), keep):
                warn_of_discarded(prefix + name, count)
                source = state_dict[prefix + name] = source.detach().clone()
                bits.zero_dropped_(local(source), keep)


def masks_of(ref: ParamRef) -> ParamMasks | None:
    """The masks of a parameter, fetched from its modules if the tensor has lost them."""
    for module, name in ref.owners:
        if kept := _masks_in(module):
            kept.reconnect_one(name)
    if masks := masks_on(ref.parameter):
        masks.recover(ref.parameter)
    return masks


def attach_masks(parameter: Tensor, masks: ParamMasks, owners: Sequence[Owner]) -> None:
    """Put `masks` on the tensor and on each of its modules."""
    install_global_hooks()
    is_new = masks_on(parameter) is not masks
    if is_new:
        hook_tensor(parameter, masks)
    masks.leave_device_with(parameter)
    for module, name in owners:
        _remember(module, name, masks)
    if is_new and not owners:
        follow_copies(parameter, attach_bare)


def attach_bare(tensor: Tensor, masks: ParamMasks) -> Tensor:
    """Put `masks` on a tensor without a module. Pickles name this function."""
    attach_masks(tensor, masks, owners=())
    return tensor


def detach_masks(parameter: Tensor, owners: Sequence[Owner]) -> None:
    """Undo `attach_masks`."""
    if masks := masks_on(parameter):
        # Emptied, since a module that is tied to this parameter elsewhere still has them.
        masks.set_keep_bits({})
        masks.turned_off_grad, masks.clamp = False, None
        unhook_tensor(parameter)
    for module, name in owners:
        _forget(module, name)


def forget_departed(model: nn.Module) -> None:
    """Drop the masks of parameters that their modules no longer have."""
    for module in model.modules():
        for name in _departed(module):
            _forget(module, name)


def watch_children(root: nn.Module) -> None:
    """Hook each module under `root` that may read a masked child's weight without calling it."""
    for module in root.modules():
        _note_parametrizations(module)
        if _masks_in(module) is None and _torch.has_forward(module):
            calls_all = type(module).forward is nn.Sequential.forward
            needed = not calls_all and any(_masks_in_children(module))
            _torch.set_module_hooks(module, before_forward=before_forward if needed else None)


def look_after(target: Tensor | nn.Module) -> None:
    """After a call on `target`: have the modules around the new masks know of them."""
    if isinstance(target, nn.Module):
        watch_children(target)
    else:
        state.reconnect_all()


def before_forward(module: nn.Module, arguments: object) -> None:
    """A masked module's forward pre-hook. Pickles name this function."""
    if torch.compiler.is_dynamo_compiling():
        _torch.run_before_compiled_calls(_prepare_forward, module)
    elif not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        _prepare_forward(module)


def rezero_module(module: nn.Module, *_: object) -> None:
    """The hook before `state_dict` and after `load_state_dict`. Pickles name this function."""
    if kept := _masks_in(module):
        kept.rezero()


@functools.cache
def install_global_hooks() -> None:
    """On first use, so that importing the library changes nothing in torch."""
    register_optimizer_step_pre_hook(before_step)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork)
    if "schedulefree" in sys.modules:
        # Their `eval()` moves weights, and may come before the first step that we see.
        for thing in gc.get_objects():
            if issubclass(type(thing), torch.optim.Optimizer):
                state.step_of(thing)
    install_module_hooks()
    for install in on_first_use:
        install()


@functools.cache
def install_module_hooks() -> None:
    """All that gates need, which spares their optimizers the step hook."""
    register_module_parameter_registration_hook(_on_registration)
    register_module_module_registration_hook(on_wrapping)
    register_module_module_registration_hook(on_replacing_child)


def _before_fork() -> None:
    for kept in list(state.module_masks):
        _save_shared(cast(ModuleMasks, kept).reconnect())


def _save_shared(pairs: list[tuple[Tensor, ParamMasks]]) -> None:
    """Save frozen values as a worker starts, since later another one may be moving them."""
    for parameter, masks in pairs:
        if "frozen" in masks.keep_bits and in_shared_memory(parameter):
            masks.drop_outdated(parameter)
            masks.save_frozen(parameter)


def _masks_in(module: nn.Module) -> ModuleMasks | None:
    return module.__dict__.get(_MASKS)


def _masks_in_children(module: nn.Module) -> Iterator[ModuleMasks]:
    for child in _torch.own_children(module).values():
        if child is not None:
            if kept := _masks_in(child):
                yield kept
            if not _torch.has_forward(child):
                yield from _masks_in_children(child)


def _remember(module: nn.Module, name: str, masks: ParamMasks) -> None:
    kept = _masks_in(module)
    if kept is None:
        _torch.make_compiled_code_notice_hooks(module)
        kept = module.__dict__[_MASKS] = ModuleMasks(_torch.own_parameters(module))
        _torch.set_module_hooks(
            module,
            before_forward=before_forward,
            before_state_dict=rezero_module,
            before_load=kept.before_load,
            after_load=rezero_module,
        )
    kept.by_name[name] = masks


def _forget(module: nn.Module, name: str) -> None:
    kept = _masks_in(module)
    if kept is None:
        return
    kept.by_name.pop(name, None)
    if not kept.by_name:
        del module.__dict__[_MASKS]
        _torch.set_module_hooks(
            module, before_forward=None, before_state_dict=None, before_load=None, after_load=None
        )


def _departed(module: nn.Module) -> dict[str, ParamMasks]:
    kept = _masks_in(module)
    if kept is None:
        return {}
    return {name: m for name, m in kept.by_name.items() if kept.parameters.get(name) is None}


def _prepare_forward(module: nn.Module) -> None:
    # In training each step writes anyway. Other threads could clear the mark as it is being set.
    watch = not torch.is_grad_enabled() and threading.current_thread() is threading.main_thread()
    if kept := _masks_in(module):
        kept.module_is_called = True
        for name, masks in _departed(module).items():
            check_departed(module, name, masks)
            _forget(module, name)
        kept.rezero(watch)
        rezero_replica(module, kept.by_name)
    for child in _masks_in_children(module):
        if not child.module_is_called:
            child.rezero(watch)


def _hand_over(masks: ParamMasks, parameter: Tensor) -> ParamMasks:
    """Hook the masks to the parameter that has replaced their own."""
    if not can_follow(masks, parameter):
        masks = ParamMasks(masks.name, masks.shape)
    # FSDP2 alternates between two tensors that stand for one parameter, so those share them.
    elif not (masks.sharded or is_sharded(parameter)):
        masks = copy.copy(masks)
    hook_tensor(parameter, masks)
    return masks


def _take_originals(module: nn.Module, name: str) -> list[ParamMasks]:
    """The masks of the parameters that a weight or spectral norm of `name` has just given up."""
    gone = {key: m for key, m in _departed(module).items() if key.rpartition("_")[0] == name}
    for key in gone:
        _forget(module, key)
    chain = module.__dict__.get(_CHAINS, {}).pop(name, None)
    if not module.__dict__.get(_CHAINS):
        module.__dict__.pop(_CHAINS, None)
    return [*gone.values(), *(chain.by_name.values() if chain else ())]


def _note_parametrizations(module: nn.Module) -> None:
    """Their masks are in children, which are gone by the time a removal gives us the weight."""
    chains = _torch.own_children(module).get("parametrizations")
    found = {name: _masks_in(chain) for name, chain in chains.named_children()} if chains else {}
    module.__dict__.pop(_CHAINS, None)
    if any(found.values()):
        module.__dict__[_CHAINS] = found


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Pass a parameter's masks on to the one that is assigned in its place."""
    if parameter is None:
        return
    if isinstance(parameter, ComputedWeight):
        raise MaskError(
            f"{type(module).__name__}.{name}: got a computed weight, which would not follow its "
            "gate or packed values. Tie weights before gating or packing them, or assign "
            "nn.Parameter(weight.detach().clone())."
        )
    kept = _masks_in(module)
    old = masks_on(_torch.own_parameters(module).get(name)) or (kept and kept.by_name.get(name))
    new = masks_on(parameter)
    if not (old or new):
        old = inherited(_take_originals(module, name), parameter)
    if old and (new is None or not new.has_elements):
        if not is_quantized(parameter):
            old.check_shape(parameter)
        new = _hand_over(old, parameter)
    elif old and new and old.has_elements and not old.equals(new):
        warn(
            f"{old.name}: was replaced by a parameter with other masks, which apply from now on. "
            "To keep the earlier ones, save mg.masks(model) first and pass it to mg.set_masks."
        )
    if new:
        _remember(module, name, new)
