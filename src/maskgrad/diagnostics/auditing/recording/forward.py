"""Watches a forward pass for what autograd does not record: where tensors leave its graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from maskgrad._torch import in_custom_function, next_node_number, node_number
from maskgrad.core.running import tensors_in
from maskgrad.diagnostics.auditing.recording.origins import Origins
from maskgrad.diagnostics.auditing.recording.sites import CallSite, CallSites
from maskgrad.diagnostics.auditing.recording.values import address

Tensors = Tensor | Sequence[Tensor] | None

_TO_PYTHON = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__complex__"}
_DETACHING = {"detach", "detach_", "data"}
# These return tensors, but not ones computed from the values of their operands.
_UNRELATED = {"grad", "_grad", "_base", "_backward_hooks"}
# These take only a shape or a dtype from every operand after the first.
_LIKE_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


@dataclass
class GraphCut:
    """An operation whose operands are in the graph and whose result is not.

    `reason` is "detach", "python", "no_grad", "function" or "operation".
    """

    site: CallSite
    reason: str
    sources: list[Tensor | Node]


class ForwardTrace(TorchFunctionMode):
    """Records each torch call, and which cuts of the graph each tensor's values came through.

    A set of cuts is an int, whose bit `i` stands for `cuts[i]`.

    Attributes:
        escaped: The cuts whose values went on into Python numbers or NumPy.
        reentered: The cuts whose values went on into the model.
        first_uses: By `id`, where each leaf that requires grad was first computed with.
        older: The tensors whose graph was built before this trace began, and where each was used.
        partly_detached: Tensors of a parameter's shape that mix detached and attached values, or
            that come from an `autograd.Function`.
    """

    def __init__(
        self,
        model: nn.Module,
        on_leaf: Callable[[Tensor], None],
        on_backward: Callable[[list[Tensor], Tensors, Tensors], None],
    ) -> None:
        super().__init__()
        self.sites = CallSites(model)
        self.origins = Origins(model)
        self.cuts: list[GraphCut] = []
        self.escaped = self.reentered = self._detached = 0
        self.first_uses: dict[int, CallSite] = {}
        self.older: dict[Node, tuple[Tensor, CallSite | None]] = {}
        self.partly_detached: list[Tensor] = []
        self._start = next_node_number()
        self._shapes = {parameter.shape for parameter in model.parameters()}
        self._allocations: dict[int, tuple[CallSite, Node | None]] = {}
        self._cuts_behind = WeakIdKeyDictionary()
        self._on_leaf, self._on_backward = on_leaf, on_backward

    def cuts_behind(self, tensor: Tensor) -> int:
        """Return the cuts that this tensor's values came through."""
        return self._cuts_behind.get(tensor, 0)

    def allocation(self, leaf: Tensor) -> tuple[CallSite, Node | None] | None:
        """Return the call that allocated a leaf's storage and its node, if that was in this run.

        `nn.Parameter(x)` and `Variable(x)` are not torch functions, so nothing else reveals them.
        """
        return self._allocations.get(address(leaf))

    def note_if_older(self, tensor: Tensor, node: Node | None, site: CallSite | None) -> None:
        """Add `tensor` to `older` if its node was made before this trace began."""
        if node is not None and node_number(node) < self._start:
            self.older.setdefault(node, (tensor, site))

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object] = (),
        keywords: dict[str, Any] | None = None,
    ) -> object:
        keywords = keywords or {}
        if function in (Tensor.backward, torch.autograd.backward):
            seeds = keywords.get("gradient", keywords.get("grad_tensors"))
            return self._on_backward(tensors_in(arguments[0]), seeds, keywords.get("inputs"))
        name = _name(function)
        operands = tensors_in((arguments, keywords))
        for operand in operands:
            if operand.is_leaf and operand.requires_grad:
                self._on_leaf(operand)
        if name in _UNRELATED or name == "__set__":
            return function(*arguments, **keywords)
        if name.endswith("_like") or name.startswith("new_"):
            operands = operands[1:]
        elif name in _LIKE_ANOTHER:
            operands = operands[:1]
        # Read beforehand, because an operation in place changes both.
        attached = [(operand, operand.grad_fn) for operand in operands if operand.requires_grad]
        written = operands[:1] if _is_in_place(name) else []
        earlier = {id(operand): self.origins.of(operand) for operand in written}
        first = next_node_number()

        result = function(*arguments, **keywords)

        outputs = operands[:1] if name == "__setitem__" else tensors_in(result)
        if outputs or name in _TO_PYTHON:
            site = self.sites.add(name, first)
            self._follow(name, site, operands, attached, outputs)
            if "empty" not in name:
                self.origins.follow(site, operands, (arguments, keywords), outputs, earlier)
        return result

    def _follow(
        self,
        name: str,
        site: CallSite,
        operands: list[Tensor],
        attached: list[tuple[Tensor, Node | None]],
        outputs: list[Tensor],
    ) -> None:
        behind = 0
        for operand in operands:
            behind |= self.cuts_behind(operand)
        if site.module is not None:
            self.reentered |= behind
        for operand, node in attached:
            self.note_if_older(operand, node, site)
            if node is None:
                self.first_uses.setdefault(id(operand), site)
            elif isinstance(node, BackwardCFunction) and self._is_shaped_like_parameter(operand):
                self.partly_detached.append(operand)

        if any(_continues(output, attached) for output in outputs):
            if any(self.cuts_behind(o) & self._detached for o in operands if not o.requires_grad):
                self.partly_detached += filter(self._is_shaped_like_parameter, outputs)
        elif attached:
            bit = 1 << len(self.cuts)
            sources = [node or operand for operand, node in attached]
            self.cuts.append(GraphCut(site, _reason(name), sources))
            behind |= bit
            if name in _DETACHING:
                self._detached |= bit
        if name in _TO_PYTHON:
            self.escaped |= behind
        taken = set(map(address, operands))
        for output in outputs:
            if (start := address(output)) and start not in taken:
                self._allocations[start] = site, output.grad_fn
            # A weak reference to a parameter would break `swap_tensors`.
            if behind and not isinstance(output, nn.Parameter):
                self._cuts_behind[output] = behind

    def _is_shaped_like_parameter(self, tensor: Tensor) -> bool:
        return not tensor.is_nested and tensor.shape in self._shapes


def _name(function: Callable[..., object]) -> str:
    name = getattr(function, "__name__", str(function))
    if name == "__get__":  # A property, such as `.data`.
        return getattr(function.__self__, "__name__", name)  # type: ignore[attr-defined]
    return name


def _is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or name.startswith("__i")
    return name.endswith("_")


def _continues(output: Tensor, attached: list[tuple[Tensor, Node | None]]) -> bool:
    """Whether the graph goes on through this output, or it is just a leaf that was passed in."""
    if output.grad_fn is not None:
        return True
    return any(output is operand and node is None for operand, node in attached)


def _reason(name: str) -> str:
    if in_custom_function():
        return "function"
    if not torch.is_grad_enabled():
        return "no_grad"
    if name in _DETACHING:
        return "detach"
    return "python" if name in _TO_PYTHON or name in ("tensor", "as_tensor") else "operation"
