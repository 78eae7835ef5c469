"""The hooks that keep a module's masks through forward passes, checkpoints and assignments."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cache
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
from maskgrad.core.masks.modules import checkpoints
from maskgrad.core.masks.modules.functional import refuse_compiled_transform, stop_held_gradients
from maskgrad.core.masks.modules.loading import cut_to_own_masks, incoming_masks
from maskgrad.core.masks.modules.module_record import (
    RECORD,
    MaskRecord,
    hand_over,
    record_of,
)
from maskgrad.core.masks.modules.parametrizing import check_added, check_departed, check_original
from maskgrad.core.masks.modules.replacing import inherited, is_quantized, on_replacing_child
from maskgrad.core.masks.modules.replicas import on_wrapping, rezero_replica
from maskgrad.core.masks.optimizers import before_step
from maskgrad.core.masks.tensors import (
    ParamMasks,
    follow_copies,
    hook_tensor,
    masks_on,
    unhook_tensor,
)
from maskgrad.core.selection import ComputedWeight, Owner
from maskgrad.errors import MaskError, warn

# Pickles of masked modules have this key.
_CHAINS = "_maskgrad_parametrizations"


def attach_masks(parameter: Tensor, masks: ParamMasks, owners: Sequence[Owner]) -> None:
    """Put `masks` on the tensor and on each of its modules."""
    state.install_global_hooks()
    is_new = masks_on(parameter) is not masks
    if is_new:
        hook_tensor(parameter, masks)
    masks.leave_device_with(parameter)
    for module, name in owners:
        _add_to_record(module, name, parameter, masks)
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
        _remove_from_record(module, name)


def forget_departed(model: nn.Module) -> None:
    """Drop the masks of parameters that their modules no longer have."""
    for module in model.modules():
        for name in _departed(module):
            _remove_from_record(module, name)


def watch_children(root: nn.Module) -> None:
    """Hook the modules under `root` that have no masks themselves, but need to know of some.

    A module may read a masked child's weight without calling the child. And `root` checks a whole
    checkpoint before torch loads the first part of it.
    """
    state.adapt_parents(root)
    for module in root.modules():
        _note_parametrizations(module)
        if record_of(module):
            continue
        is_target = module is root or _torch.has_load_hook(module)
        has_masks_below = is_target and any(map(record_of, module.modules()))
        if is_target:
            hook_loads(module, has_masks_below)
        if _torch.has_forward(module):
            calls_all = type(module).forward is nn.Sequential.forward
            needed = not calls_all and (has_masks_below or any(_records_of_children(module)))
            _torch.set_module_hooks(module, before_forward=before_forward if needed else None)


def register_parent_hooks(target: Tensor | nn.Module) -> None:
    """After a call on `target`: hook the modules around the parameters that it has masked."""
    if isinstance(target, nn.Module):
        watch_children(target)
    else:
        state.reconnect_all()


def hook_loads(module: nn.Module, is_on: bool = True) -> None:
    """Have `load_state_dict` on `module` take masks over from the checkpoint, or stop that."""
    hooks = {"before_load": before_load, "after_state_dict": after_state_dict}
    _torch.set_module_hooks(module, **(hooks if is_on else dict.fromkeys(hooks)))


def hook_module(module: nn.Module, is_on: bool = True) -> None:
    """Install or remove all hooks of a module with masks of its own."""
    hooks = {
        "before_forward": before_forward,
        "before_state_dict": before_state_dict,
        "after_state_dict": after_state_dict,
        "before_load": before_load,
        "after_load": after_load,
    }
    _torch.set_module_hooks(module, **(hooks if is_on else dict.fromkeys(hooks)))


def _register_global_hooks() -> None:
    register_optimizer_step_pre_hook(before_step)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork)
    install_module_hooks()


@cache
def install_module_hooks() -> None:
    """The global hooks that gates need too. Their optimizers do without the step hook."""
    register_module_parameter_registration_hook(_on_registration)
    for hook in (on_wrapping, on_replacing_child, check_added):
        register_module_module_registration_hook(hook)


state.first_use_hooks.append(_register_global_hooks)


def before_forward(module: nn.Module, arguments: object) -> None:
    """A masked module's forward pre-hook. Pickles name this function."""
    if torch.compiler.is_dynamo_compiling():
        _torch.run_before_compiled_calls(_prepare_forward, module)
        if _torch.in_func_gradient() and hasattr(module, RECORD):
            refuse_compiled_transform(module, getattr(module, RECORD))
    elif not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        _prepare_forward(module)
        if _may_read_stand_ins(module) and _torch.in_functional_call():
            stop_held_gradients(module, [(m, r) for m in module.modules() if (r := record_of(m))])


def after_renorm(module: nn.Module, *_: object) -> None:
    """The forward hook of an embedding with `max_norm`. Pickles name this function."""
    if not torch.compiler.is_compiling() and (record := record_of(module)):
        record.reconnect()


def before_state_dict(module: nn.Module, *_: object) -> None:
    """Zero what has been written to pruned elements. Pickles name this function."""
    if record := record_of(module):
        record.rezero()


def after_state_dict(
    module: nn.Module, state_dict: object, prefix: str, metadata: checkpoints.Metadata
) -> None:
    """Add the module's pruned elements to its metadata. Pickles name this function."""
    if record := record_of(module):
        with _torch.outside_transforms():
            checkpoints.write_pruned(metadata, record.by_name)
    checkpoints.write_children(module, state_dict, prefix, metadata)


def before_load(
    module: nn.Module,
    state_dict: dict[str, object],
    prefix: str,
    metadata: checkpoints.Metadata,
    *_: object,
) -> None:
    """Check the checkpoint of all parameters under `module`, and prepare to take over its masks.

    On a call's target this refuses a checkpoint before any layer has loaded. It runs again on each
    masked layer, which cannot tell whether the load began above it, and whose own metadata the
    target may not have been given. Pickles name this function.
    """
    if checkpoints.is_rewinding():
        cut_to_own_masks(module, state_dict, prefix)
        return
    incoming = incoming_masks(module, state_dict, prefix, metadata)
    for ref, keep in incoming.items():
        masks = masks_on(ref.parameter) or ParamMasks(ref.name, ref.parameter.shape)
        masks.begin_load(keep, moves=ref.storage is not None)
        attach_masks(ref.parameter, masks, ref.owners)
    if incoming:
        watch_children(module)
    for hook in state.metadata_hooks:
        hook(module, prefix, checkpoints.visible_metadata(state_dict, prefix, metadata))


def after_load(module: nn.Module, *_: object) -> None:
    """Put the checkpoint's masks on the values that have been loaded. Pickles name this."""
    if record := record_of(module):
        record.rezero()


def _may_read_stand_ins(module: nn.Module) -> bool:
    """Whether `functional_call` may have replaced a masked weight that `module` reads.

    That writes to `_parameters` and runs no hook, as FSDP2 and `to_empty` do. Only the call stack
    tells its temporary tensors from their lasting ones, so this decides when to look there.
    """
    # A call's target may read a weight from any depth, as a tied head does. Looking at the stack
    # costs less than looking at each of those weights.
    if _torch.has_load_hook(module) and _torch.own_children(module):
        return True
    records = filter(None, (record_of(module), *_records_of_children(module)))
    return any(record.has_stand_ins() for record in records)


def _before_fork() -> None:
    for record in list(state.module_masks):
        cast(MaskRecord, record).save_shared_values()


def _records_of_children(module: nn.Module) -> Iterator[MaskRecord]:
    for child in _torch.own_children(module).values():
        if child is not None:
            if record := record_of(child):
                yield record
            if not _torch.has_forward(child):
                yield from _records_of_children(child)


def _add_to_record(module: nn.Module, name: str, parameter: Tensor, masks: ParamMasks) -> None:
    record = record_of(module)
    if record is None:
        _torch.make_compiled_code_notice_hooks(module)
        record = module.__dict__[RECORD] = MaskRecord(_torch.own_parameters(module))
        hook_module(module)
    record.add(name, parameter, masks)


def _remove_from_record(module: nn.Module, name: str) -> None:
    record = record_of(module)
    if record is None:
        return
    record.by_name.pop(name, None)
    if not record.by_name:
        del module.__dict__[RECORD]
        hook_module(module, False)
        _torch.set_module_hooks(module, after_forward=None)


def _departed(module: nn.Module) -> dict[str, ParamMasks]:
    """The masks of the parameters that `module` no longer has."""
    record = record_of(module)
    if record is None:
        return {}
    return {name: m for name, m in record.by_name.items() if record.parameters.get(name) is None}


def _prepare_forward(module: nn.Module) -> None:
    """Bring the weights that `module` may read in line with their masks."""
    # In training each step writes anyway. Other threads could clear the mark as it is being set.
    watch = not torch.is_grad_enabled() and threading.current_thread() is threading.main_thread()
    for child in _records_of_children(module):
        if not child.module_is_called:
            child.rezero(watch)
            child.clamp()
    if record := record_of(module):
        record.module_is_called = True
        for name, masks in _departed(module).items():
            check_departed(module, name, masks)
            _remove_from_record(module, name)
        record.rezero(watch)
        record.clamp()
        rezero_replica(module, record.by_name)
        if module.__dict__.get("max_norm") is not None:
            # Such an embedding rescales, in place, the rows that it looks up.
            for parameter, masks in record.reconnect():
                masks.hold_until_next_use(parameter)
            _torch.set_module_hooks(module, after_forward=after_renorm)


def _take_originals(module: nn.Module, name: str) -> list[ParamMasks]:
    """The masks of the parameters that a weight or spectral norm of `name` has just given up."""
    gone = {key: m for key, m in _departed(module).items() if key.rpartition("_")[0] == name}
    for key in gone:
        _remove_from_record(module, key)
    chain = module.__dict__.get(_CHAINS, {}).pop(name, None)
    if not module.__dict__.get(_CHAINS):
        module.__dict__.pop(_CHAINS, None)
    return [*gone.values(), *(chain.by_name.values() if chain else ())]


def _note_parametrizations(module: nn.Module) -> None:
    """Keep the masks of their originals, which are gone by the time a removal sets the weight."""
    chains = _torch.own_children(module).get("parametrizations")
    found = {name: record_of(chain) for name, chain in chains.named_children()} if chains else {}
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
    check_original(module, parameter)
    record = record_of(module)
    old = masks_on(_torch.own_parameters(module).get(name))
    old = old or (record.by_name.get(name) if record else None)
    new = masks_on(parameter)
    if not (old or new):
        old = inherited(_take_originals(module, name), parameter)
    if old and (new is None or not new.has_elements):
        if not is_quantized(parameter):
            old.check_shape(parameter)
        new = hand_over(old, parameter)
    elif old and new and old.has_elements and not old.equals(new):
        warn(
            f"{old.name}: was replaced by a parameter with other masks, which apply from now on. "
            "To keep the earlier ones, save mg.masks(model) first and pass it to mg.set_masks."
        )
    if new:
        _add_to_record(module, name, parameter, new)
