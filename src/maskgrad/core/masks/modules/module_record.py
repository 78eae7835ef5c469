"""A module's record of its masks, which restores them when torch copies or replaces a parameter."""

import copy
from typing import cast

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import check_replicas, is_sharded
from maskgrad.core.masks.modules.replacing import check_can_follow, is_quantized
from maskgrad.core.masks.tensors import ParamMasks, hook_tensor, in_shared_memory, masks_on
from maskgrad.core.selection import ParamRef

# Pickles of masked modules have this key.
RECORD = "_maskgrad_record"


class MaskRecord:
    """The masks of one module's parameters, by name. Pickles name this class.

    A tensor loses its hooks in a copy, a cast that swaps tensors, `assign=True` and `fully_shard`.
    This record is an attribute of the module, so `deepcopy` and pickle copy it, and `reconnect`
    hooks its masks to the new parameters. Where a tensor has masks of its own, those win.
    """

    def __init__(self, parameters: dict[str, nn.Parameter | None]) -> None:
        # The module's table and not the module, which would be a reference cycle.
        self.parameters = parameters
        self.by_name: dict[str, ParamMasks] = {}
        self.module_is_called = False
        self._switched_off: dict[str, Tensor] = {}
        """The wholly frozen parameters, which `functional_call` takes out of the table."""
        state.module_masks.add(self)

    def __getstate__(self) -> dict[str, object]:
        in_step = [name for name, masks in self.by_name.items() if masks.is_in_step]
        # The parameters may have been copied already, as an interrupted step left them.
        pairs = {name: pair for name in in_step if (pair := self.reconnect_one(name))}
        self.reconnect()
        mended = {name: parameter.data for name, (parameter, _) in pairs.items()}
        return {**self.__dict__, "_switched_off": {}, "mended": mended}

    def __setstate__(self, attributes: dict[str, object]) -> None:
        # Unpickling may be the first use in this process.
        state.install_global_hooks()
        self.__dict__.update(attributes)
        for name, values in self.__dict__.pop("mended", {}).items():
            cast(Tensor, self.parameters[name]).data.copy_(values)
        state.module_masks.add(self)
        self.save_shared_values()

    def reconnect(self) -> list[tuple[Tensor, ParamMasks]]:
        """Give each current parameter its masks, and return the pairs."""
        return [pair for name in list(self.by_name) if (pair := self.reconnect_one(name))]

    def reconnect_one(self, name: str) -> tuple[Tensor, ParamMasks] | None:
        """Give one parameter its masks. None if it has none, or is not in the module now."""
        parameter, masks = self.parameters.get(name), self.by_name.get(name)
        if masks is None or not isinstance(parameter, nn.Parameter):
            return None
        current = masks_on(parameter)
        if current is not masks:
            if _torch.in_functional_call():
                return None
            # Without masks if the hand-over raises, so that it raises only once.
            self.by_name[name] = ParamMasks(masks.name, masks.shape)
            current = current or hand_over(masks, parameter)
        self.add(name, parameter, current)
        current.recover(parameter)
        return parameter, current

    def add(self, name: str, parameter: Tensor, masks: ParamMasks) -> None:
        """Record the masks of the parameter `name`."""
        self.by_name[name] = masks
        if masks.turned_off_grad:
            self._switched_off[name] = parameter
        else:
            self._switched_off.pop(name, None)

    def is_wholly_frozen(self, name: str) -> bool:
        """Whether a mask has turned the parameter's `requires_grad` off, and it still is."""
        return name in self._switched_off and not self._switched_off[name].requires_grad

    def is_stand_in(self, name: str, tensor: Tensor) -> bool:
        """Under `functional_call`: whether the caller has put `tensor` in the parameter's place."""
        return masks_on(tensor) is None and tensor.shape == self.by_name[name].shape

    def has_stand_ins(self) -> bool:
        """Whether `is_stand_in` holds for any masked parameter."""
        tensors = ((name, self.parameters.get(name)) for name in self.by_name)
        return any(t is not None and self.is_stand_in(name, t) for name, t in tensors)

    def rezero(self, watch: bool = False) -> None:
        """Zero what has been written to pruned elements. See `ParamMasks.rezero`."""
        with _torch.outside_transforms():
            for parameter, masks in self.reconnect():
                check_replicas(parameter, masks.name, list(masks.keep_bits.values()))
                shard = _torch.shard_behind(parameter) if masks.sharded else None
                if shard is None:
                    masks.rezero(parameter, thorough=True, watch=watch)
                else:
                    (masks_on(shard) or masks).rezero_gathered(parameter, shard)

    def clamp(self) -> None:
        """Bring values that were written outside a step within their bounds."""
        for name, masks in self.by_name.items():
            if masks.clamp and masks_on(parameter := self.parameters.get(name)) is masks:
                with _torch.outside_transforms():
                    masks.clamp_if_written(cast(Tensor, parameter))

    def save_shared_values(self) -> None:
        """Save frozen values as a worker starts, since later another one may be moving them."""
        for parameter, masks in self.reconnect():
            if "frozen" in masks.keep_bits and in_shared_memory(parameter):
                masks.drop_outdated(parameter)
                masks.save_frozen(parameter)


def hand_over(masks: ParamMasks, parameter: Tensor) -> ParamMasks:
    """Hook the masks to the parameter that has replaced their own."""
    if masks.has_elements and is_quantized(parameter):
        check_can_follow(masks, parameter)
        masks = ParamMasks(masks.name, masks.shape)
    # FSDP2 alternates between two tensors that stand for one parameter, so those share them.
    elif not (masks.sharded or is_sharded(parameter)):
        masks = copy.copy(masks)
    hook_tensor(parameter, masks)
    return masks


def record_of(module: nn.Module) -> MaskRecord | None:
    """The record of a module that has masks of its own."""
    return module.__dict__.get(RECORD)


def masks_of(ref: ParamRef) -> ParamMasks | None:
    """The masks of a parameter, fetched from its modules if the tensor has lost them."""
    for module, name in ref.owners:
        if record := record_of(module):
            record.reconnect_one(name)
    if masks := masks_on(ref.parameter):
        masks.recover(ref.parameter)
    return masks
