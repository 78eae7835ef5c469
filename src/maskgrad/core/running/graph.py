"""Walks an autograd graph."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


def node_of(tensor: Tensor) -> Node:
    """Return the node that receives the gradient of a tensor that requires one."""
    return tensor.grad_fn or get_gradient_edge(tensor).node


def leaf_of(node: Node) -> Tensor | None:
    """Return the tensor into whose `.grad` this node accumulates, or None for other nodes."""
    return None if node.next_functions else getattr(node, "variable", None)


def upstream(roots: Iterable[Node], seen: set[Node] | None = None) -> Iterator[Node]:
    """Yield `roots` and the nodes behind them, nearest first. Skips `seen`, and adds to it."""
    seen = set() if seen is None else seen
    queue: list[Node | None] = list(roots)
    for node in queue:
        if node is not None and node not in seen:
            seen.add(node)
            queue.extend(source for source, _ in node.next_functions)
            yield node


def leaf_tensors(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Tensor]:
    """List the leaf tensors that `roots` were computed from."""
    return [leaf for node in upstream(roots, seen) if (leaf := leaf_of(node)) is not None]
