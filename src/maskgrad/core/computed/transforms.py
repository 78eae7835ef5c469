"""The steps that lead from a stored parameter to the weight that its module reads."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.sparse import Owner
from maskgrad.layer_types import WeightType

# Pickles of modules with computed weights have this key.
TRANSFORMS = "_maskgrad_stages"

Forward: TypeAlias = Callable[..., object]


class WeightTransform:
    """One step from a stored parameter to the weight that its module reads.

    The aliases of a tied weight share their transforms, which are copied with the model. Only a
    weight's first transform is asked for `stored_name`, `shortcut` and `check_call`.
    """

    temporary = False
    """Whether it belongs to a `with` block, so that it cannot be baked and copies leave it out."""

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        """The weight of `owner` after this step."""
        raise NotImplementedError

    def attach(self, owner: Owner) -> None:
        """Set up a module that has just got this transform, or was copied with it."""

    def release(self, owners: Sequence[Owner]) -> None:
        """Undo its changes to these modules, before it is removed from them."""

    def in_replica(self, name: str, value: object) -> "WeightTransform":
        """The transform for a replica, after `DataParallel` has set this attribute on it."""
        return self

    def stored_name(self, name: str) -> str:
        """The name of the parameter that the weight `name` is computed from."""
        return name

    def shortcut(self, entry: WeightType) -> Forward | None:
        """A `forward` that never builds the weight, if any. It takes `name, entry` first."""
        return None

    def check_call(self, owner: Owner) -> None:
        """Raise if a tool has put something into the module that it cannot compute with."""


def transforms_of(module: nn.Module) -> dict[str, tuple[WeightTransform, ...]]:
    """The transforms of each computed weight of this module, first to last."""
    return getattr(module, TRANSFORMS) if TRANSFORMS in module.__dict__ else {}


def stored_parameter(module: nn.Module, name: str) -> Tensor:
    """The parameter that the first transform of the weight `name` starts from."""
    transforms = transforms_of(module).get(name)
    stored = transforms[0].stored_name(name) if transforms else name
    table = _torch.own_parameters(module)
    return cast(Tensor, (table if stored in table else _torch.replica_parameters(module))[stored])


class _DenseGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """Saves nothing. `torch.func` requires this method."""

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient.to_dense()


def with_dense_gradient(module: nn.Module, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Make the gradient of `tensor` dense if `module` is an embedding with `sparse=True`.

    Most backward functions refuse a sparse gradient.
    """
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
        return _DenseGradient.apply(tensor.expand(shape))
    return tensor


def compute(module: nn.Module, name: str, until: WeightTransform | None = None) -> Tensor:
    """The weight as the module reads it, or as the transform `until` receives it."""
    weight = stored_parameter(module, name)
    for transform in transforms_of(module).get(name, ()):
        if transform is until:
            break
        weight = transform((module, name), weight)
    return weight
