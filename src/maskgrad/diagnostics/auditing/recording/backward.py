"""Watches a backward pass: how much gradient enters and leaves each node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from maskgrad.core.running import leaf_of, node_of, upstream
from maskgrad.diagnostics.auditing.recording.values import GradLevel, level


class GradientFlow:
    """The graphs of one or more backward passes, with the highest `GradLevel` on each edge."""

    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self._senders: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        self._received: dict[Node, GradLevel] = defaultdict(lambda: GradLevel.ABSENT)
        self._sent: dict[tuple[Node, int], GradLevel] = defaultdict(lambda: GradLevel.ABSENT)

    @contextmanager
    def watching(self, roots: Sequence[Node]) -> Iterator[None]:
        """Record the backward passes from `roots` that run inside the block."""
        for node in upstream(roots, self.nodes):
            for place, (receiver, _) in enumerate(node.next_functions):
                if receiver is not None:
                    self._senders[receiver].append((node, place))
        with ExitStack() as hooks:
            for node in upstream(roots):
                if leaf_of(node) is None:
                    hooks.enter_context(node.register_hook(partial(self._record, node)))
            yield

    def senders(self, leaf: Tensor) -> dict[Node, GradLevel]:
        """Map each node that feeds a leaf to the level that it sent, before any hook ran."""
        return {edge[0]: self._sent[edge] for edge in self._senders[node_of(leaf)]}

    def source(self, leaf: Tensor, state: GradLevel) -> Node | None:
        """Find the node nearest to `leaf` that received a finite gradient and sent on `state`."""
        queue, seen = [node_of(leaf)], set()
        for node in queue:
            for sender, place in self._senders[node]:
                sent = max(self._sent[sender, place], GradLevel.ZERO)
                if sent == state and sender not in seen:
                    if self._received[sender] == GradLevel.FINITE or (
                        state == GradLevel.NON_FINITE and self._received[sender] != state
                    ):
                        return sender
                    seen.add(sender)
                    queue.append(sender)
        return None

    def _record(
        self, node: Node, sent: Sequence[Tensor | None], received: Sequence[Tensor | None]
    ) -> None:
        self._received[node] = max(self._received[node], *map(level, received), GradLevel.ABSENT)
        for place, gradient in enumerate(sent):
            self._sent[node, place] = max(self._sent[node, place], level(gradient))
