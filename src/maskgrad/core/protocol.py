"""What gated, packed and sparse weights implement, so that the core needs no case for each.

A `Layout` says where the values of a 1-D parameter lie in the dense weight that users address.
A `Stage` is one step in computing the weight that a module reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from maskgrad.core.indexing import Shape
from maskgrad.core.selection import AxisNames

# A module, and the name under which it reads a weight. A tied weight has several.
Owner = tuple[nn.Module, str]


class Masks(NamedTuple):
    """Bool tensors shaped like one parameter. No element is True in both."""

    frozen: Tensor
    pruned: Tensor


@dataclass(frozen=True)
class Layout:
    """The place of a 1-D parameter's values in a dense weight."""

    shape: Shape
    positions: Callable[[], Tensor]
    """Gives the flat row-major int64 position of each value, in ascending order."""
    parameter: str = "values"
    weight: str = "weight"
    fixed_masks: Callable[[], Masks] | None = None
    """Gives the dense masks, if they are built into the layout and cannot change."""


class SparseModule(nn.Module):
    """A layer that stores some elements of a dense weight, and is masked by that weight's shape."""

    def layout(self) -> Layout:
        raise NotImplementedError

    def axis_names(self) -> AxisNames | None:
        """The names along each axis of the dense weight, if the layer has any."""
        return None


class Stage:
    """One step from a stored parameter to the weight that its module reads.

    The aliases of a tied weight share their stages. Stages are copied and pickled with the model.
    """

    temporary = False
    """Belongs to a `with` block, so it cannot be baked and is left out of copies."""

    def __call__(self, module: nn.Module, weight: Tensor) -> Tensor:
        """The weight after this step."""
        raise NotImplementedError

    def helpers(self) -> Sequence[nn.Module]:
        """Modules that this stage has added to the model."""
        return ()

    def release(self, owners: Sequence[Owner]) -> None:
        """Undo what this stage has changed in its owners, which it is about to leave."""

    # The rest is asked only of a weight's first stage, which may change how it is stored.

    def stored_name(self, name: str) -> str:
        """The name of the parameter that the weight `name` is computed from."""
        return name

    def layout(self, name: str) -> Layout | None:
        """Where that parameter lies in the weight, if it is 1-D."""
        return None

    def shortcut(self, forward: Callable[..., Any], name: str) -> Callable[..., Any] | None:
        """A stand-in for the function `forward` that never forms the weight, for a lone stage."""
        return None

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """Follow `.to()` and its like."""

    def save(self, owner: Owner, state_dict: dict[str, Any], key: str) -> None:
        """Add to a `state_dict`, in which the weight's own key is `key`."""

    def check_load(self, state_dict: dict[str, Any], key: str) -> None:
        """Raise if `load` would."""

    def load(self, state_dict: dict[str, Any], key: str, *, assign: bool) -> list[str]:
        """Take this stage's entries out of `state_dict`, and return the keys that it misses."""
        return []

    def fingerprint(self) -> Sequence[Tensor]:
        """Tensors that must be equal on all ranks."""
        return ()

    def synchronize(self, group: Any) -> None:
        """Take rank 0's state, as DDP does for parameters and buffers when it wraps a model."""
