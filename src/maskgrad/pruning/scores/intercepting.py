"""Lets a function stand in for the `forward` of some modules, for the length of a block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

Arguments: TypeAlias = tuple[Tensor, ...]
Keywords: TypeAlias = dict[str, Tensor]


class ModuleCall(NamedTuple):
    """A call of a module that has not been made yet."""

    module: nn.Module
    forward: Callable[..., object]
    arguments: Arguments
    keywords: Keywords

    def run(self) -> object:
        """Make the call."""
        return self.forward(*self.arguments, **self.keywords)

    @property
    def input(self) -> Tensor:
        """The first argument."""
        return (*self.arguments, *self.keywords.values())[0]


@contextmanager
def intercepting(
    modules: Iterable[nn.Module], handle: Callable[[ModuleCall], object]
) -> Iterator[None]:
    """Pass each call of `modules` to `handle`, whose result becomes the module's output.

    Unlike a hook, `handle` can skip the call, and also sees a direct call of `forward`.
    """

    def replacement(module: nn.Module) -> Callable[..., object]:
        own = module.forward

        @wraps(own)
        def forward(*arguments: Tensor, **keywords: Tensor) -> object:
            return handle(ModuleCall(module, own, arguments, keywords))

        return forward

    with ExitStack() as undo:
        for module in modules:
            attributes = vars(module)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=module.forward)
            undo.callback(attributes.pop, "forward", None)
            attributes["forward"] = replacement(module)
        yield
