"""What several parts remember outside models and tensors. Nothing here keeps a model alive."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from torch import Tensor, nn
from torch.optim import Optimizer


class Reconnectable(Protocol):
    """A module's masks."""

    @property
    def parameters(self) -> Mapping[str, Tensor | None]:
        """The module's own parameters."""

    def reconnect(self) -> Sequence[tuple[Tensor, object]]:
        """Give the masks back to parameters that have lost them."""


@dataclass
class Step:
    """What is kept for one optimizer."""

    projections: list[Callable[[], None]] = field(default_factory=list)
    """To run once the step under way has moved the parameters."""
    finishers: list[Callable[[], None]] = field(default_factory=list)
    """To run when it is over."""
    in_closure: bool = False
    seen: list[object] = field(default_factory=list)
    """The `__dict__` of each parameter at the last step, which tells when one was swapped."""


class Call:
    """A forward pass under way, and the weights computed for it."""

    def __init__(self, module: nn.Module, outer: "Call | None", context: object) -> None:
        self.module = module
        self.outer = outer
        self.context = context
        self.weights: dict[str, tuple[Tensor, int]] = {}
        """Each with the number of transforms that went into it."""


class _Calls:
    innermost: Call | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        # One step removed, because Dynamo drops writes to a thread-local at a graph break.
        self.calls = _Calls()


thread = _Thread()
module_masks: WeakSet[Reconnectable] = WeakSet()
steps: WeakKeyDictionary[Optimizer, Step] = WeakKeyDictionary()

without_optimizer: WeakSet[object] = WeakSet()
"""The masks of parameters that have got a gradient, but that no optimizer has ever stepped."""

first_use_hooks: list[Callable[[], None]] = []
"""What is installed when the process first has a mask, so that an import changes nothing."""

parent_hooks: list[Callable[[nn.Module], None]] = []
"""What `adapt_parents` calls on each module. `interop` adds one for each tool that needs it."""

metadata_hooks: list[Callable[[nn.Module, str, Mapping[str, Mapping[str, object]]], None]] = []
"""What a masked module calls before it loads a `state_dict`, with its prefix and the metadata."""

users: WeakKeyDictionary[object, WeakKeyDictionary[nn.Module, None]] = WeakKeyDictionary()
"""The modules that share each weight transform or sparse storage: several if it is tied."""

agreed: WeakKeyDictionary[nn.Module, dict[tuple[int, str], tuple[Sequence[Tensor], int]]]
agreed = WeakKeyDictionary()
"""By DDP wrapper and parameter: the masks that its ranks last compared, and their checksum."""

loads: WeakKeyDictionary[nn.Module, WeakKeyDictionary[object, str]] = WeakKeyDictionary()
"""By model: the handles of `mg.load` that can still be undone, oldest first, with their files."""

collectors: WeakValueDictionary[int, object] = WeakValueDictionary()
"""RigL's collectors of gradients, by the number under which a compiled graph knows them."""


def install_global_hooks() -> None:
    """Run each of `first_use_hooks` that has not run yet."""
    while first_use_hooks:
        first_use_hooks.pop(0)()


def adapt_parents(model: nn.Module) -> None:
    """After masks or weight transforms have changed: update the modules around their weights."""
    for module in model.modules():
        for hook in parent_hooks:
            hook(module)


def step_of(optimizer: Optimizer) -> Step:
    """What is kept for this optimizer, from now on."""
    return steps.get(optimizer) or steps.setdefault(optimizer, Step())


def add_user(shared: object, module: nn.Module) -> None:
    """Note that `module` uses this transform or storage."""
    users.setdefault(shared, WeakKeyDictionary())[module] = None


def reconnect_all() -> None:
    """Give masks back to all parameters that lost them, since a tensor cannot name its module."""
    for masks in list(module_masks):
        masks.reconnect()
