"""The steps that lead from a stored parameter to the weight that its module reads."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.selection import Owner
from maskgrad.layer_types import WeightType

# Pickles of modules with computed weights have this key.
TRANSFORMS = "_maskgrad_stages"

Forward: TypeAlias = Callable[..., object]


class WeightTransform:
    """One step from a stored parameter to the weight that its module reads.

    The aliases of a tied weight share their transforms, which are copied with the model.
    """

    temporary = False
    """Belongs to a `with` block, so it cannot be baked and is left out of copies."""

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        """The weight of `owner` after this step."""
        raise NotImplementedError

    def attach(self, owner: Owner) -> None:
        """Set up what it needs in a module that it has joined, or that was copied with it."""

    def release(self, owners: Sequence[Owner]) -> None:
        """Undo what it has changed in its owners, which it is about to leave."""

    def in_replica(self, name: str, value: object) -> "WeightTransform":
        """What stands for it in a replica of DataParallel, which is given this attribute."""
        return self

    # The rest is asked only of a weight's first transform, which may change how it is stored.

    def stored_name(self, name: str) -> str:
        """The name of the parameter that the weight `name` is computed from."""
        return name

    def shortcut(self, entry: WeightType) -> Forward | None:
        """A stand-in for `forward` that never forms the weight; it takes `name, entry` first."""
        return None

    def before_sharding(self, owner: Owner) -> None:
        """Make parameters of whatever else FSDP2 should shard, which is about to collect them."""

    def state_entry(self, ending: str) -> Tensor | None:
        """What `save` would add under the weight's key with this ending."""
        return None

    def check_call(self, owner: Owner) -> None:
        """Raise if a tool has put something into the module that it cannot compute with."""

    def stand_in(self, owner: Owner, reader: FrameType) -> object:
        """What torch's attention or encoder gets for the weight, if no other transform follows."""
        return compute(*owner)

    def follow_move(self, owner: Owner) -> None:
        """Follow `.to()` and its like, which have just converted the module."""

    def save(self, owner: Owner, state_dict: dict[str, object], key: str) -> None:
        """Add to a `state_dict`, in which the weight's own key is `key`."""

    def check_load(self, state_dict: dict[str, object], key: str) -> None:
        """Raise if `load` would."""

    def load(
        self, owner: Owner, state_dict: dict[str, object], key: str, *, assign: bool
    ) -> list[str]:
        """Take its entries out of `state_dict`, and return the keys that it misses."""
        return []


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
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient.to_dense()


def with_dense_gradient(module: nn.Module, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Keep an embedding's sparse gradient, which most operations refuse, from reaching `tensor`."""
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
