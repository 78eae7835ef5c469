"""A target's parameters, each with every name it goes by and every module that reads it."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.indexing import Shape
from maskgrad.core.protocol import Layout, Owner, SparseModule
from maskgrad.core.read_only import ReadOnlyWeight
from maskgrad.core.record import record_of
from maskgrad.core.selection import AxisNames
from maskgrad.core.stages import stages_of
from maskgrad.errors import MaskError


@dataclass(eq=False)
class Slot:
    """One parameter of a target."""

    name: str
    """As in `named_parameters()`; for a packed parameter, as it was before packing."""
    parameter: Tensor
    aliases: list[str] = field(default_factory=list)
    owners: list[Owner] = field(default_factory=list)
    """Each module that holds the parameter, with the name in its table."""
    layout: Layout | None = None
    axis_names: AxisNames | None = None

    @property
    def shape(self) -> Shape:
        """The shape that selections address."""
        return self.layout.shape if self.layout else tuple(self.parameter.shape)

    @property
    def is_packed(self) -> bool:
        return self.layout is not None and self.layout.fixed_masks is not None

    @property
    def readers(self) -> list[Owner]:
        """Each module that reads the weight, with the attribute it reads."""
        if not self.is_packed:
            return self.owners
        return [(module, _layouts(module)[name].weight) for module, name in self.owners]

    @property
    def is_maskable(self) -> bool:
        return self.parameter.is_floating_point() or self.parameter.is_complex()

    def check_maskable(self) -> None:
        tensor = self.parameter
        if nn.parameter.is_lazy(tensor):
            problem = "has no shape yet. Run one forward pass first."
        elif not tensor.is_leaf or isinstance(tensor, ReadOnlyWeight):
            problem = (
                "is computed from other tensors, expected a leaf. Mask the parameter it comes from "
                "by name, or use mg.stop_grad to block the gradient of some of its elements."
            )
        elif any(isinstance(module, torch.jit.ScriptModule) for module, _ in self.owners):
            problem = "belongs to a scripted module. Pass the parameter itself as the target."
        elif not self.is_maskable:
            problem = f"has dtype {tensor.dtype}, expected a floating or complex one."
        elif tensor.layout != torch.strided:
            problem = f"has layout {tensor.layout}, expected a dense tensor. See mg.SparseLinear."
        elif any(
            step == 0 and size > 1 and tensor.numel()
            for step, size in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            problem = "is expanded, so its elements share memory. Make it from a .clone()."
        else:
            return
        raise MaskError(f"{self.name}: {problem}")

    def check_computable(self) -> None:
        if any(isinstance(module, torch.fx.GraphModule) for module, _ in self.owners):
            raise MaskError(
                f"{self.name}: belongs to an fx.GraphModule, which rebuilds its class and would "
                "lose a gate, a mask or packed values. Do this to the module before tracing it."
            )


def slots_of(target: Any) -> list[Slot]:
    """In the order of `named_parameters()`."""
    if isinstance(target, Tensor):
        return [Slot("tensor", target)]
    if not isinstance(target, nn.Module):
        raise MaskError(f"target: got {reprlib.repr(target)}, expected a leaf tensor or a module.")
    slots: dict[int, Slot] = {}
    for path, module in target.named_modules(remove_duplicate=False):
        _torch.reshard(module)
        if record := record_of(module):
            record.reconnect()
        prefix = f"{path}." if path else ""
        layouts = _layouts(module)
        for name, parameter in _torch.own_parameters(module).items():
            if parameter is None:
                continue
            slot = slots.setdefault(id(parameter), Slot(prefix + name, parameter))
            slot.aliases.append(prefix + name)
            if not any(owner is module and held == name for owner, held in slot.owners):
                slot.owners.append((module, name))
            if layout := layouts.get(name):
                slot.aliases.append(prefix + layout.weight)
                if layout.weight in layouts:
                    # The packed values of a sparse layer.
                    slot.aliases.append(prefix + layouts[layout.weight].weight)
                if slot.layout is None:
                    slot.layout = layout
                    if slot.is_packed:
                        slot.name = prefix + layout.weight
                    elif isinstance(module, SparseModule):
                        slot.axis_names = module.axis_names()
    return list(slots.values())


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise MaskError(f"model: got a {type(model).__name__}, expected a torch.nn.Module.")


def _layouts(module: nn.Module) -> dict[str, Layout]:
    layouts = [stages[0].layout(name) for name, stages in stages_of(module).items()]
    if isinstance(module, SparseModule):
        layouts.append(module.layout())
    return {layout.parameter: layout for layout in layouts if layout}
