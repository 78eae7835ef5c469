"""A target's parameters, each with every name it goes by and every module that reads it."""

import reprlib
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.selection.indexing import Shape
from maskgrad.core.sparse import Owner, SparseStorage, storages_of
from maskgrad.errors import MaskError

# Set on a module, such as a gate, that the library has added to a model.
_HELPER = "_maskgrad_helper"


class ComputedWeight(Tensor):
    """A gated or packed weight, as it reads outside a forward pass. It is no parameter.

    Attributes:
        is_whole: False for a view of such a weight.
    """

    owner: Owner
    is_whole: bool


@dataclass(eq=False)
class ParamRef:
    """One parameter of a target.

    Attributes:
        name: As in `named_parameters()`; for a packed parameter, as it was before packing.
        aliases: Every name by which users may mean it.
        owners: Each module that holds the parameter, with the name in its table.
        storage: Present if the parameter holds only some elements of a weight.
    """

    name: str
    parameter: Tensor
    aliases: list[str] = field(default_factory=list)
    owners: list[Owner] = field(default_factory=list)
    storage: SparseStorage | None = None

    @property
    def readers(self) -> list[Owner]:
        """Each module that computes with it, with the attribute that it reads."""
        if self.storage is None:
            return self.owners
        return [(module, self.storage.attribute(name)) for module, name in self.owners]

    @property
    def sparse(self) -> SparseStorage | None:
        """The storage of the sparse layer whose `values` this is, be they packed or not."""
        if self.storage is None:
            return None
        module, name = self.readers[0]
        return storages_of(module).get(name)

    @property
    def shape(self) -> Shape:
        """The dense shape, which selections address."""
        return self.sparse.shape if self.sparse else self.mask_shape

    @property
    def mask_shape(self) -> Shape:
        """The shape of its masks, and of the tensor that its modules compute with."""
        return self.storage.mask_shape if self.storage else tuple(self.parameter.shape)

    @property
    def mask_device(self) -> torch.device:
        """Where its masks live, since they need values even if the parameter has none."""
        return torch.device("cpu") if self.parameter.is_meta else self.parameter.device

    @property
    def has_fixed_masks(self) -> bool:
        """Whether its masks are built into its storage, so that no verb can change them."""
        return self.storage is not None and self.storage.has_fixed_masks

    @property
    def is_maskable(self) -> bool:
        """Whether its dtype can have a gradient."""
        return self.parameter.is_floating_point() or self.parameter.is_complex()

    def weight(self) -> Tensor:
        """The tensor that its modules compute with, before any gate."""
        if self.storage is None:
            return self.parameter
        return self.storage.read(*self.owners[0], self.parameter)

    def check_maskable(self) -> None:
        """Raise unless masks can be put on it."""
        tensor = self.parameter
        if nn.parameter.is_lazy(tensor):
            problem = "has no shape yet. Run one forward pass first."
        elif not tensor.is_leaf or isinstance(tensor, ComputedWeight):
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
        """Raise unless its modules can be made to read a computed weight in its place."""
        if any(isinstance(module, torch.fx.GraphModule) for module, _ in self.owners):
            raise MaskError(
                f"{self.name}: belongs to an fx.GraphModule, which rebuilds its class and would "
                "lose a gate, a mask or packed values. Do this to the module before tracing it."
            )


def param_refs(target: object) -> list[ParamRef]:
    """The parameters of a module in the order of `named_parameters()`, or a tensor by itself."""
    if isinstance(target, Tensor):
        return [ParamRef("tensor", target)]
    if not isinstance(target, nn.Module):
        raise MaskError(f"target: got {reprlib.repr(target)}, expected a leaf tensor or a module.")
    _torch.reshard(target)
    refs: dict[int, ParamRef] = {}
    for path, module in target.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        storages = storages_of(module)
        bases = {
            storage.attribute(name) for name, storage in storages.items() if storage.has_fixed_masks
        }
        for name, parameter in _torch.own_parameters(module).items():
            # The frozen base of a packed weight is a parameter only for FSDP2.
            if parameter is None or name in bases:
                continue
            storage = storages.get(name)
            read_as = storage.attribute(name) if storage else name
            ref = refs.setdefault(id(parameter), ParamRef(prefix + read_as, parameter))
            ref.storage = ref.storage or storage
            if not any(owner is module and held == name for owner, held in ref.owners):
                ref.owners.append((module, name))
            ref.aliases.append(prefix + name)
            # Twice over for the packed values of a sparse layer.
            while name in storages:
                name = storages[name].weight_name(name)
                ref.aliases.append(prefix + name)
    return list(refs.values())


def check_module(model: object) -> None:
    """Raise unless `model` is a module."""
    if not isinstance(model, nn.Module):
        raise MaskError(f"model: got a {type(model).__name__}, expected a torch.nn.Module.")


def mark_helper(module: nn.Module, is_helper: bool = True) -> None:
    """Say whether `module` is the library's addition to a model, and so none of its layers."""
    module.__dict__.pop(_HELPER, None)
    if is_helper:
        module.__dict__[_HELPER] = True


def helper_modules(model: nn.Module) -> set[nn.Module]:
    """The modules under `model`, such as gates, that the library has added."""
    helpers = (m for m in model.modules() if _HELPER in m.__dict__ and m is not model)
    return {module for helper in helpers for module in helper.modules()}
