"""Under `fx.symbolic_trace`, a layer with a computed or sparse weight is recorded as one call."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from maskgrad import _torch
from maskgrad.core.masks import before_forward
from maskgrad.errors import MaskError


def traced_as_leaf(
    module: nn.Module, arguments: Sequence[object], keywords: Mapping[str, object]
) -> torch.fx.Proxy:
    """Add a `call_module` node for this call to the graph, and return its proxy."""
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
