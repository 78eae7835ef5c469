"""How a layer with a computed or sparse weight meets tools that know only torch's own layers.

They choose by a module's exact class, take its buffers for running statistics, or expect each key
of its `state_dict` to be an attribute.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed.transforms import transforms_of
from maskgrad.core.masks import before_forward
from maskgrad.core.selection import helper_modules, storage_buffers, storages_of
from maskgrad.errors import MaskError

_PLACEHOLDER = "_maskgrad_placeholder"


class Derived:
    """An attribute that `read(module)` derives, unless the module has its own of that name.

    Unlike a property, it can be assigned. `read` returns None if there is no such attribute.
    """

    def __init__(self, read: Callable[[nn.Module], Tensor | None]) -> None:
        self.read, self.name = read, ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> object:
        if module is None:
            return self
        tables = (_torch.own_parameters, _torch.own_buffers, _torch.own_children)
        found = self.read(module)
        for table in tables:
            if self.name in table(module):
                return table(module)[self.name]
        if found is None:
            raise AttributeError(self.name)
        return found


def buffer_overrides(base: type[nn.Module]) -> dict[str, Callable[..., object]]:
    """Methods for a subclass of `base` that list its buffers as each tool needs them."""

    def buffers(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
        found = base.buffers(module, recurse)
        if not _torch.is_opacus(sys._getframe(1)):
            return found
        # Opacus refuses any buffer, for fear that it mixes samples. Ours never see the data.
        ours = {id(m.get_buffer(name)) for m in module.modules() for name in storage_buffers(m)}
        ours |= {id(b) for gate in helper_modules(module) for _, b in gate.named_buffers()}
        return (buffer for buffer in found if id(buffer) not in ours)

    def named_buffers(
        module: nn.Module, *arguments: object, **keywords: object
    ) -> Iterator[tuple[str, Tensor]]:
        found = base.named_buffers(module, *arguments, **keywords)  # type: ignore[arg-type]
        if not _torch.is_checkpoint_walk(sys._getframe(1)):
            return found
        # Only listed keys get a wrapper's prefix back, or are sent from rank 0.
        keys = {key for name, s in storages_of(module).items() for key in s.state_keys(name)}
        keys -= _torch.own_parameters(module).keys()
        device = next(module.parameters()).device if keys else None
        entries = [
            (key, t.detach().to(device)) for key, t in _torch.own_state(module) if key in keys
        ]
        for _, entry in entries:
            entry.__dict__[_PLACEHOLDER] = True
        return iter([*found, *entries])

    return {"buffers": buffers, "named_buffers": named_buffers}


def is_placeholder(entry: object) -> bool:
    """Whether `set_model_state_dict` passes the module's own entry for one that it did not get."""
    return hasattr(entry, _PLACEHOLDER)


def tool_attribute(module: nn.Module, name: str, value: object) -> object:
    """What to assign when a tool sets this attribute. Raises if the tool would skip the layer."""
    if name == _torch.OPACUS_SAMPLER:
        # Its own would run a copy of the layer on the meta device, without base or later patterns.
        return partial(_per_sample_gradients, module, _torch.opacus_batch_axis())
    if name == "qconfig":
        asked = [kind for kind in _torch.dynamically_quantized_types() if isinstance(kind, type)]
        if value is not None or isinstance(module, tuple(asked)):
            raise MaskError(
                f"{type(module).__name__}: is gated, packed or sparse, so torch.ao.quantization "
                "would leave it in floating point. Call mg.unpack, mg.bake or to_dense() first, or "
                "leave it out with layer.qconfig = None."
            )
    return value


def refuse_parametrizing(module: nn.Module) -> None:
    """For the attribute `parametrizations`, which `parametrize` reads before changing anything."""
    for name in [] if torch.compiler.is_compiling() else _torch.being_parametrized(module):
        if name in transforms_of(module) or name in storages_of(module):
            raise MaskError(
                f"{type(module).__name__}.{name}: is gated, packed or sparse, and cannot be "
                "parametrized. Call mg.bake or to_dense() first; or, for a function that scales "
                "each element, use a gate."
            )


def traced_as_leaf(
    module: nn.Module, arguments: Sequence[object], keywords: Mapping[str, object]
) -> torch.fx.Proxy:
    """Under `fx.symbolic_trace`: record one call of `module`, which the graph then contains."""
    proxies = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.fx.Proxy)]
    tracer = proxies[0].tracer if proxies else None
    path = tracer.path_of_module(module) if isinstance(tracer, torch.fx.Tracer) else ""
    # The tracer has already recorded the hooks, which the call would run again.
    if not (tracer and path) or any(h is not before_forward for h in _torch.forward_hooks(module)):
        raise refused_trace(module)
    return tracer.create_proxy("call_module", path, tuple(arguments), dict(keywords))


def refused_trace(module: nn.Module) -> MaskError:
    """The error for an fx trace that looks inside the layer."""
    return MaskError(
        f"{type(module).__name__}: is gated, packed or sparse, and fx.symbolic_trace would turn "
        "its weight into a constant. Trace a module that only calls this one, such as "
        "nn.Sequential(layer), or use torch.export, or call mg.bake first."
    )


class _WithoutHooks(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> object:
        return self.layer.forward(x)


def _per_sample_gradients(
    layer: nn.Module, axis: int, parameters: list[Tensor], inputs: Tensor, gradients: Tensor
) -> list[Tensor]:
    bare = _WithoutHooks(layer)
    names = [name for name, _ in bare.named_parameters()]

    def loss(tensors: list[Tensor], x: Tensor, gradient: Tensor) -> Tensor:
        is_mixed = x.is_floating_point() and x.dtype != tensors[0].dtype
        with torch.autocast(x.device.type, x.dtype if is_mixed else None, enabled=is_mixed):
            table = dict(zip(names, tensors, strict=True))
            y = torch.func.functional_call(bare, table, x.unsqueeze(axis))
        return (y * gradient.unsqueeze(axis)).sum()

    detached = [parameter.detach() for parameter in parameters]
    return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(detached, inputs, gradients)
