"""Runs a closure once, forward and backward, and keeps what the checks need to explain it."""

import reprlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.optimizer import register_optimizer_step_pre_hook

from maskgrad._torch import is_view_of_leaf
from maskgrad.core.running import leaf_of, leaf_tensors, node_of
from maskgrad.diagnostics.auditing.recording.backward import GradientFlow
from maskgrad.diagnostics.auditing.recording.forward import ForwardTrace, Tensors
from maskgrad.diagnostics.auditing.recording.sandbox import Sandbox
from maskgrad.diagnostics.auditing.recording.sites import CallSite
from maskgrad.diagnostics.auditing.recording.values import GradLevel, level
from maskgrad.errors import MaskError


class TracedStep:
    """One recorded run of the closure.

    Attributes:
        losses: What was back-propagated.
        output: The output and the mask that the closure returned after its loss, if it did.
        parameters: By name, those that require grad.
        new_parameters: The names of those that the closure itself has made or replaced.
        new_leaves: Each leaf of the loss that the closure made and the model does not have, with
            the call and the node that computed its values.
        stale: The tensors with an older graph that the loss depends on, and where each was used.
        behind_stale: The `id` of each leaf behind those, whose gradient means nothing.
        before_edits: By name, where `.grad` was not zero right after the closure's `backward()`.
    """

    def __init__(self, model: nn.Module, closure: Callable[[], object], sandbox: Sandbox) -> None:
        self.flow = GradientFlow()
        self.losses: list[Tensor] = []
        self.output: tuple[object, ...] = ()
        self.stale: dict[Node, tuple[Tensor, CallSite | None]] = {}
        self.behind_stale: set[int] = set()
        self.before_edits: dict[str, Tensor] = {}
        self._model, self._closure, self._sandbox = model, closure, sandbox
        self._levels: dict[str, GradLevel] = {}

        sandbox.callback(self._close)
        sandbox.zero_grad()
        random_state, before = sandbox.rng_state(), dict(model.named_parameters())
        self.trace = ForwardTrace(model, sandbox.adopt, self._intercept_backward)
        with register_optimizer_step_pre_hook(_refuse_step):
            with self.trace:
                returned = closure()
            if isinstance(returned, tuple) and len(returned) == 3:
                returned, self.output = returned[0], returned[1:]
            if not self.losses:
                self._backward([_as_loss(returned)], None)
        self.was_random = sandbox.rng_state() != random_state
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.new_parameters = {
            name for name, p in self.parameters.items() if before.get(name) is not p
        }
        known = set(map(id, self.parameters.values()))
        self.new_leaves = [
            (leaf, *allocation)
            for leaf in map(leaf_of, self.flow.nodes)
            if leaf is not None and id(leaf) not in known
            if (allocation := self.trace.allocation(leaf))
        ]
        self.new_leaves.sort(key=lambda entry: entry[1].first)

    def level(self, name: str) -> GradLevel:
        """Classify what the backward pass left in a parameter's `.grad`."""
        return self._levels.get(name, GradLevel.ABSENT)

    def again(self) -> "TracedStep":
        """Run the closure again. This run is closed first, so that only one graph is alive."""
        arguments = self._model, self._closure, self._sandbox
        self._close()
        return TracedStep(*arguments)

    def _close(self) -> None:
        # The trace refers back to this step, so the graph would wait for the garbage collector.
        vars(self).clear()

    def _intercept_backward(self, losses: list[Tensor], seeds: Tensors, inputs: Tensors) -> None:
        self._backward(losses, seeds, inputs)
        self.before_edits = {
            name: parameter.grad != 0
            for name, parameter in self._model.named_parameters()
            if parameter.grad is not None and not parameter.grad.is_sparse
        }

    def _backward(self, losses: Sequence[Tensor], seeds: Tensors, inputs: Tensors = None) -> None:
        self.losses += losses
        if all(loss.requires_grad for loss in losses):
            roots = [node_of(loss) for loss in losses]
            reached = leaf_tensors(roots)
            for leaf in reached:
                self._sandbox.adopt(leaf)
            with self.flow.watching(roots):
                self._find_stale(losses)
                # The graph is retained because part of it may be the user's, from before.
                try:
                    torch.autograd.backward(losses, seeds, retain_graph=True, inputs=inputs)
                except RuntimeError:
                    if not self.stale:
                        raise
                    if others := [leaf for leaf in reached if id(leaf) not in self.behind_stale]:
                        torch.autograd.backward(losses, seeds, retain_graph=True, inputs=others)
        self._levels = {name: level(p.grad) for name, p in self._model.named_parameters()}

    def _find_stale(self, losses: Sequence[Tensor]) -> None:
        for loss in losses:
            self.trace.note_if_older(loss, loss.grad_fn, None)
        for node, (tensor, site) in self.trace.older.items():
            # A view of a parameter shares its memory and saves nothing, so it is never stale.
            if node in self.flow.nodes and not is_view_of_leaf(tensor):
                self.stale[node] = tensor, site
        self.behind_stale = set(map(id, leaf_tensors(self.stale)))


def _as_loss(returned: object) -> Tensor:
    if isinstance(returned, Tensor) and returned.numel() == 1:
        return returned
    if isinstance(returned, float):  # Cut off by `.item()`, which the checks will say.
        return torch.tensor(returned)
    got = f"shape {tuple(returned.shape)}" if isinstance(returned, Tensor) else None
    raise MaskError(
        f"closure: returned {got or reprlib.repr(returned)}, expected a scalar loss, or "
        "(loss, output, keep). Run the model and the criterion inside it."
    )


def _refuse_step(*_: object) -> None:
    raise MaskError(
        "closure: stepped an optimizer, which an audit could not undo. End it before "
        "optimizer.step(), and pass the optimizer to mg.audit instead."
    )
