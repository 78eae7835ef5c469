"""Opacus: per-sample gradients of gated, packed and sparse layers.

Their classes join Opacus's registry of samplers when a `GradSampleModule` wraps a model with such
layers. That one wrapper is also told to accept our buffers, and to leave gates to their layers.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from maskgrad import _torch
from maskgrad.core.computed import transforms_of
from maskgrad.core.selection import helper_modules
from maskgrad.core.sparse import storage_buffers, storages_of

_batch_axes: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
"""The axis of each layer's input that counts the samples. Opacus does not pass it to a sampler."""


@functools.cache
def watch_opacus() -> None:
    """Notice each `GradSampleModule` from now on, as it takes its model."""
    register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    opacus = sys.modules.get("opacus.grad_sample")
    if model is None or not isinstance(wrapper, getattr(opacus, "GradSampleModule", ())):
        return
    if classes := {type(module) for module in model.modules() if _is_ours(module)}:
        opacus.register_grad_sampler(list(classes))(_per_sample_gradients)  # type: ignore[union-attr]
        vars(wrapper)["validate"] = functools.partial(_validate, type(wrapper).validate)  # type: ignore[attr-defined]
        vars(wrapper)["iterate_submodules"] = functools.partial(_hooked_modules, wrapper)


def _is_ours(module: nn.Module) -> bool:
    return bool(transforms_of(module) or storages_of(module))


def _validate(validate: Callable[..., object], module: nn.Module, *, strict: bool) -> object:
    """Opacus refuses any buffer, since statistics would mix samples. Ours never see the data."""
    gates, tables = helper_modules(module), {}
    try:
        for each in module.modules():
            buffers = _torch.own_buffers(each)
            tables[each] = dict(buffers)
            buffers.update(dict.fromkeys(buffers if each in gates else storage_buffers(each)))
        return validate(module, strict=strict)
    finally:
        for each, table in tables.items():
            _torch.own_buffers(each).update(table)


def _hooked_modules(wrapper: nn.Module, module: nn.Module) -> Iterator[nn.Module]:
    if not _is_ours(module):
        yield from type(wrapper).iterate_submodules(wrapper, module)  # type: ignore[attr-defined]
    elif any(parameter.requires_grad for parameter in module.parameters()):
        _batch_axes[module] = 0 if wrapper.batch_first else 1
        yield module  # Its sampler covers its children too.


class _WithoutHooks(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> object:
        return self.layer.forward(x)


def _per_sample_gradients(
    layer: nn.Module, activations: list[Tensor], gradients: Tensor
) -> dict[nn.Parameter, Tensor]:
    bare, axis, inputs = _WithoutHooks(layer), _batch_axes.get(layer, 0), activations[0]
    parameters = {name: each for name, each in bare.named_parameters() if each.requires_grad}
    dtype = next(iter(parameters.values())).dtype
    inputs = inputs.to(gradients.dtype) if inputs.is_floating_point() else inputs
    is_mixed = inputs.is_floating_point() and inputs.dtype != dtype

    def loss(tensors: dict[str, Tensor], x: Tensor, gradient: Tensor) -> Tensor:
        with torch.autocast(x.device.type, x.dtype if is_mixed else None, enabled=is_mixed):
            y = torch.func.functional_call(bare, tensors, x.unsqueeze(axis))
        return (y * gradient.unsqueeze(axis)).sum()

    detached = {name: parameter.detach() for name, parameter in parameters.items()}
    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(detached, inputs, gradients)
    return {parameter: found[name] for name, parameter in parameters.items()}
