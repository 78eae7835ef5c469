"""Reading which stages compute a module's weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.protocol import Stage

STAGES = "_maskgrad_stages"


def stages_of(module: nn.Module) -> dict[str, tuple[Stage, ...]]:
    """The stages of each computed weight of this module, first to last."""
    return getattr(module, STAGES) if STAGES in module.__dict__ else {}


def stored_parameter(module: nn.Module, name: str) -> Tensor:
    """The parameter that the first stage of the weight `name` starts from."""
    stages = stages_of(module).get(name)
    return _torch.own_parameters(module)[stages[0].stored_name(name) if stages else name]


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.to_dense()


def with_dense_gradient(module: nn.Module, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Keep an embedding's sparse gradient, which most operations refuse, from reaching `tensor`."""
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
        return _DenseGradient.apply(tensor.expand(shape))
    return tensor


def compute(module: nn.Module, name: str, until: Stage | None = None) -> Tensor:
    """The weight as the module reads it, or as the stage `until` receives it."""
    weight = stored_parameter(module, name)
    for stage in stages_of(module).get(name, ()):
        if stage is until:
            break
        weight = stage(module, weight)
    return weight


def all_stages(model: nn.Module) -> list[Stage]:
    """Every stage under `model`, once each."""
    found = {
        id(stage): stage
        for module in model.modules()
        for stages in stages_of(module).values()
        for stage in stages
    }
    return list(found.values())


def helper_modules(model: nn.Module) -> set[nn.Module]:
    """The modules, such as gates, that stages have added to `model`."""
    return {
        module
        for stage in all_stages(model)
        for helper in stage.helpers()
        for module in helper.modules()
    }
