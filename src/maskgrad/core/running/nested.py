"""Walks the nested containers that models take and return.

Tuples, lists, deques, mappings and dataclasses are containers, subclasses included. `None` is
skipped, and everything else is a leaf. Torch's pytree does not serve here: it is private, and it
takes every class that nobody registered for a leaf, such as a tokenizer's `BatchEncoding`.
"""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, cast

from torch import Tensor

Tree = TypeVar("Tree")


def leaves(tree: object) -> list[object]:
    """List the leaves of `tree`, in the order in which `map_leaves` visits them."""
    return [leaf for _, leaf in _walk(tree)]


def named_leaves(tree: object) -> Iterator[tuple[str, object]]:
    """Yield each leaf with the subscripts that lead to it, such as `['states'][0]`."""
    for path, leaf in _walk(tree):
        steps = (f".{key}" if _is_record(owner) else f"[{key!r}]" for owner, key in path)
        yield "".join(steps), leaf


def tensors_in(tree: object) -> list[Tensor]:
    """List the leaves of `tree` that are tensors."""
    return [leaf for _, leaf in _walk(tree) if isinstance(leaf, Tensor)]


def output_tensors(output: object) -> list[Tensor]:
    """List the tensors that a model returned as its result.

    Unlike `tensors_in`, this also looks at the attributes of other objects, such as a
    distribution. It leaves out key-value caches, which are the model's state and not its result.
    """
    seen: set[int] = set()

    def search(tree: object) -> Iterator[Tensor]:
        for path, leaf in _walk(tree):
            if any(key == "past_key_values" for _, key in path):
                continue
            if isinstance(leaf, Tensor):
                yield leaf
            elif not (id(leaf) in seen or callable(leaf) or type(leaf).__name__.endswith("Cache")):
                seen.add(id(leaf))
                yield from search(getattr(leaf, "__dict__", None))

    return list(search(output))


def map_leaves(function: Callable[[object], object], tree: object) -> object:
    """Apply `function` to each leaf, and return the results in new containers of the same types."""
    children = _children(tree)
    if children is None:
        return None if tree is None else function(tree)
    mapped = {key: map_leaves(function, child) for key, child in children}
    if isinstance(tree, deque):
        return deque(mapped.values(), tree.maxlen)
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(list(mapped.values()))
    if isinstance(tree, dict | UserDict):
        table = copy.copy(tree)
        for key, child in mapped.items():
            table[key] = child
        return table
    if isinstance(tree, Mapping):
        # A shallow copy of any other mapping may share its items with the original.
        return mapped
    record = copy.copy(tree)
    for name, child in mapped.items():
        object.__setattr__(record, cast(str, name), child)  # The dataclass may be frozen.
    return record


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Like `map_leaves`, but keep the leaves that are not tensors."""
    mapped = map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)
    return cast(Tree, mapped)


_Path = tuple[tuple[object, object], ...]
"""The containers around a leaf, outermost first, each with the key that leads inward."""


def _walk(tree: object, path: _Path = ()) -> Iterator[tuple[_Path, object]]:
    children = _children(tree)
    if children is None:
        if tree is not None:
            yield path, tree
    elif not any(tree is outer for outer, _ in path):  # A container may contain itself.
        for key, child in children:
            yield from _walk(child, (*path, (tree, key)))


def _children(tree: object) -> list[tuple[object, object]] | None:
    """List a container's keys and items, or return None for a leaf."""
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, tuple | list | deque):
        return list(enumerate(tree))
    if isinstance(tree, Mapping):
        return list(tree.items())
    if dataclasses.is_dataclass(tree) and _is_record(tree):
        names = [field.name for field in dataclasses.fields(tree)]
        return [(name, getattr(tree, name)) for name in names if hasattr(tree, name)]
    return None


def _is_record(tree: object) -> bool:
    """Whether `tree` is a dataclass that holds data, rather than a class, a module or a mapping."""
    return dataclasses.is_dataclass(tree) and not (callable(tree) or isinstance(tree, Mapping))
