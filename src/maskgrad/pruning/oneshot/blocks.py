"""Cutting a model into the blocks that are pruned one after another."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from maskgrad import _torch

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, layers: set[nn.Module]) -> dict[nn.Module, str]:
    """The blocks with their names. Each of the `layers` is in one, or else is one itself.

    The other members of a `Sequential` count too, since they link its blocks.
    """

    def has_layers(module: nn.Module) -> bool:
        return not layers.isdisjoint(module.modules())

    def has_stack(module: nn.Module) -> bool:
        """Whether it is a stage that repeats blocks of its own, as opposed to layers or experts."""
        for path, inner in module.named_modules():
            if isinstance(inner, _LISTS) and "expert" not in path:
                members = [m for m in inner.children() if m not in layers and has_layers(m)]
                if len({type(member).__qualname__ for member in members}) < len(members):
                    return True
        return False

    def within(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
        kinds = Counter(type(child).__qualname__ for child in module.children())
        for name, child in module.named_children():
            is_repeated = isinstance(module, nn.ModuleList) or kinds[type(child).__qualname__] > 1
            if not has_layers(child):
                if isinstance(module, nn.Sequential):
                    yield child, path + name
            elif child in layers or (
                is_repeated and _torch.has_forward(child) and not has_stack(child)
            ):
                yield child, path + name
            else:
                yield from within(child, f"{path}{name}.")

    return {model: type(model).__name__} if model in layers else dict(within(model, ""))
