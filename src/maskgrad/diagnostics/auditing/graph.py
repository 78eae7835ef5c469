"""Walking an autograd graph."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


def node_of(tensor: Tensor) -> Node:
    """The node that receives the gradient of a tensor that requires one."""
    return tensor.grad_fn or get_gradient_edge(tensor).node


def leaf_of(node: Node) -> Tensor | None:
    """The tensor into whose `.grad` this node accumulates, if it is that kind of node."""
    return None if node.next_functions else getattr(node, "variable", None)


def upstream(roots: Iterable[Node], seen: set[Node] | None = None) -> Iterator[Node]:
    """`roots` and all that they were computed from, nearest first; skips and adds to `seen`."""
    seen = set() if seen is None else seen
    queue: list[Node | None] = list(roots)
    for node in queue:
        if node is not None and node not in seen:
            seen.add(node)
            queue.extend(source for source, _ in node.next_functions)
            yield node


def leaves(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Tensor]:
    """The leaf tensors that `roots` were computed from."""
    return [leaf for node in upstream(roots, seen) if (leaf := leaf_of(node)) is not None]
