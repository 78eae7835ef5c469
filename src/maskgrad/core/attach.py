"""Putting holds on parameters and taking them off, and the global hooks that this needs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

from maskgrad import _torch
from maskgrad.core.anchor import anchor, follow_copies, hold_of, remove_anchor
from maskgrad.core.distributed import check_same_on_all_ranks
from maskgrad.core.hold import Hold
from maskgrad.core.protocol import Owner
from maskgrad.core.read_only import ReadOnlyWeight
from maskgrad.core.record import forget, hand_over, record_of, remember
from maskgrad.core.slots import slots_of
from maskgrad.core.stages import all_stages
from maskgrad.core.stepping import before_step
from maskgrad.errors import MaskError, warn


@functools.cache
def install_global_hooks() -> None:
    register_optimizer_step_pre_hook(before_step)
    install_module_hooks()


@functools.cache
def install_module_hooks() -> None:
    """All that gates need, which spares their optimizers the step hook."""
    register_module_parameter_registration_hook(_on_registration)
    register_module_module_registration_hook(_on_wrapping)


def attach(parameter: Tensor, hold: Hold, owners: Sequence[Owner]) -> None:
    install_global_hooks()
    is_new = hold_of(parameter) is not hold
    if is_new:
        anchor(parameter, hold)
    for module, name in owners:
        remember(module, name, hold)
    if is_new and not owners:
        follow_copies(parameter, attach_bare)


def attach_bare(tensor: Tensor, hold: Hold) -> Tensor:
    """Pickles name this function."""
    attach(tensor, hold, owners=())
    return tensor


def detach(parameter: Tensor, owners: Sequence[Owner]) -> None:
    if hold := hold_of(parameter):
        # Emptied, since a module that is tied to this parameter elsewhere still records it.
        hold.set_sieves({})
        hold.cleared_flag = False
        remove_anchor(parameter)
    for module, name in owners:
        forget(module, name)


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Pass a parameter's masks on to the one that takes its place."""
    if parameter is None:
        return
    if isinstance(parameter, ReadOnlyWeight):
        raise MaskError(
            f"{type(module).__name__}.{name}: got a computed weight, which would not follow its "
            "gate or packed values. Tie weights before gating or packing them, or assign "
            "nn.Parameter(weight.detach().clone())."
        )
    record = record_of(module)
    old = hold_of(_torch.own_parameters(module).get(name)) or (record and record.holds.get(name))
    new = hold_of(parameter)
    if old and (new is None or not new.sieves):
        old.check_shape(parameter)
        new = hand_over(old, parameter)
    elif old and new and old.sieves and not _same_masks(old, new):
        warn(
            f"{old.name}: was replaced by a parameter with other masks, which apply from now on. "
            "To keep the earlier ones, save mg.masks(model) first and pass it to mg.set_masks."
        )
    if new:
        remember(module, name, new)


def _on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP makes the ranks' parameters and buffers equal, but knows nothing of masks."""
    if model is None or not isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return
    slots, stages = slots_of(model), all_stages(model)
    holds = [hold for slot in slots if (hold := hold_of(slot.parameter))]
    masks = [hold.sieves[kind] for hold in holds for kind in sorted(hold.sieves)]
    masks += [tensor for stage in stages for tensor in stage.fingerprint()]
    masks += [slot.layout.positions() for slot in slots if slot.layout and not slot.is_packed]
    if masks:
        group, device = wrapper.process_group, slots[0].parameter.device
        check_same_on_all_ranks(masks, group, device, type(model).__name__)
        for stage in stages:
            stage.synchronize(group)


def _same_masks(first: Hold, second: Hold) -> bool:
    return first is second or (
        first.sieves.keys() == second.sieves.keys()
        and all(
            torch.equal(sieve, second.sieves[kind].to(sieve.device))
            for kind, sieve in first.sieves.items()
        )
    )
