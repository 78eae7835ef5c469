"""Watching one forward pass, function by function."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.selection import ParamRef, check_module, helper_modules
from maskgrad.errors import MaskError
from maskgrad.layer_types import WeightType, weight_type
from maskgrad.pruning.units.counting import attention_macs, uses_of
from maskgrad.pruning.units.graph import UnitGraph
from maskgrad.pruning.units.rules import RULES, Operation, Tracker, Unsupported, linear, tensors_in
from maskgrad.pruning.units.running import ExampleInputs, run

# These return no tensor, but read or write values. Other such functions only ask for sizes.
_TOUCHING_VALUES = {"item", "tolist", "numpy", "array", "bool", "float", "int", "setitem", "equal"}
_IN_PLACE = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow"}


def trace(
    model: nn.Module, example: ExampleInputs, zeros: bool = False
) -> tuple[UnitGraph, list[Tensor]]:
    """The graph of the model's units, and its outputs in `eval()`."""
    check_module(model)
    tracer = _Tracer(model, zeros)
    graph = tracer.tracker.graph
    outputs = tracer.watch(example)
    if not outputs:
        raise MaskError(
            f"{type(model).__name__}: returned no tensor for example_inputs, expected a tensor, or "
            "tuples, dicts or dataclasses of them."
        )
    if tracer.unused():
        # A layer may run in training alone, as an auxiliary head does. Its inputs are cut too.
        counts = dict(graph.uses), list(graph.other_macs)
        with suppress(Exception):
            tracer.watch(example, [module for module in model.modules() if any(module.children())])
        graph.untraced = dict.fromkeys(tracer.unused(), "it did not run on the example")
        graph.uses, graph.other_macs = counts
    for name in graph.uses:
        if (name, 1) not in graph.axes:
            reason = tracer.misused.get(name, "it is packed, sparse or gated")
            graph.untraced[name] = reason
    for axis in graph.axes.values():
        if axis.name in tracer.misused:
            graph.block(axis.labels, tracer.misused[axis.name])
    graph.settle()
    return graph, outputs


class _Tracer(TorchFunctionMode):
    """Passes each function to its rule.

    Attributes:
        misused: Parameters and buffers that took part in something without a rule, and where.
    """

    def __init__(self, model: nn.Module, zeros: bool) -> None:
        super().__init__()
        self.model, self.tracker = model, Tracker(model, zeros)
        self.misused: dict[str, str] = {}
        self._weights: dict[nn.Module, list[tuple[ParamRef, WeightType, str]]] = {}
        self._is_paused = True
        self._opaque: tuple[nn.Module, Operation] | None = None
        helpers = helper_modules(model)
        for ref in self.tracker.refs.values():
            if nn.parameter.is_lazy(ref.parameter):
                ref.check_maskable()
            if is_sharded(ref.parameter) or not _torch.has_values(ref.parameter):
                raise MaskError(
                    f"{ref.name}: is sharded or on the meta device, expected whole values. Find "
                    "and cut units on the loaded model, before sharding it."
                )
            for module, name in ref.readers:
                entry = weight_type(type(module), name)
                if entry and entry.product not in (None, "lookup") and module not in helpers:
                    self._weights.setdefault(module, []).append((ref, entry, name))

    def unused(self) -> list[str]:
        """The weights that have not taken part in a product."""
        names = {ref.name: None for weights in self._weights.values() for ref, *_ in weights}
        return [name for name in names if name not in self.tracker.graph.uses]

    def watch(self, example: ExampleInputs, training: Sequence[nn.Module] = ()) -> list[Tensor]:
        """Run the model, and return its outputs."""
        with ExitStack() as hooks:
            for module in self.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(
                        module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    )
                    hooks.enter_context(
                        module.register_forward_hook(self._leave, with_kwargs=True, prepend=True)
                    )
            outputs = run(self.model, example, training, self._watching)
        for output in outputs:
            self._block(output, "they are outputs of the model")
        return outputs

    @contextmanager
    def _watching(self) -> Iterator[None]:
        # Named only now, since the model runs on copies of its buffers.
        buffers = dict(self.model.named_buffers())
        self.tracker.names.update({id(buffer): name for name, buffer in buffers.items()})
        self._is_paused = False
        try:
            with self:
                yield
        finally:
            self._is_paused = True
            for buffer in buffers.values():
                del self.tracker.names[id(buffer)]

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        keywords = keywords or {}
        if self._is_paused or _is_bookkeeping(sys._getframe(1)):
            return function(*arguments, **keywords)
        operation = self._operation(_name_of(function), function, tuple(arguments), keywords)
        operation.output = function(*arguments, **keywords)
        has_tensors = next(tensors_in(operation.output), None) is not None
        if operation.name in _TOUCHING_VALUES or (has_tensors and operation.name[:4] != "new_"):
            self._count_loose_product(operation)
            self._apply(RULES.get(operation.name) if has_tensors else None, operation)
        return operation.output

    def _operation(
        self,
        name: str,
        function: Callable[..., object],
        arguments: tuple[object, ...],
        keywords: dict[str, object],
    ) -> Operation:
        flows = {id(t): self.tracker.flow(t) for t in tensors_in([arguments, keywords])}
        found = {key: flow for key, flow in flows.items() if flow}
        return Operation(name, function, arguments, keywords, found)

    def _apply(
        self, rule: Callable[[Tracker, Operation], None] | None, operation: Operation
    ) -> None:
        tracker, place = self.tracker, self.tracker.where(operation.name)
        results = list(tensors_in(operation.output))
        reason = None
        try:
            if rule is None or "out" in operation.keywords:
                raise Unsupported
            if not all(result.numel() and not result.is_complex() for result in results):
                raise Unsupported
            rule(tracker, operation)
        except Unsupported as error:
            reason = f"{place} {str(error) or 'is not understood'}"
            for flow in operation.flows.values():
                tracker.graph.block(flow.labels, reason)
        for tensor in tensors_in([operation.arguments, operation.keywords]):
            name = tracker.names.get(id(tensor))
            if name and name not in operation.weights and not operation.flow(tensor):
                self.misused.setdefault(name, reason or f"{place} uses {name} too")

    def _block(self, tensor: Tensor, reason: str) -> None:
        if flow := self.tracker.flow(tensor):
            # First, since this reason says most.
            self.tracker.graph.blocked.insert(0, (flow.labels, reason))
        elif name := self.tracker.names.get(id(tensor)):
            self.misused[name] = reason

    def _enter(self, module: nn.Module, arguments: tuple[object, ...], keywords: object) -> None:
        self.tracker.running.append(module)
        # A registered product is taken at its word, however its `forward` computes it.
        for ref, entry, _ in () if self._is_paused else self._weights.get(module, ()):
            is_declared = entry.product == "linear" and type(module).forward is entry.layer.forward
            if is_declared and ref.storage is None and "forward" not in vars(module):
                self._is_paused = True
                source = next(tensors_in([arguments, keywords]))
                given = source, ref.parameter, getattr(module, "bias", None)
                self._opaque = module, self._operation("linear", module, given, {})

    def _leave(
        self, module: nn.Module, arguments: tuple[object, ...], keywords: object, output: object
    ) -> None:
        was_paused, self._is_paused = self._is_paused, True
        if weights := self._weights.get(module):
            self._count_layer(module, list(tensors_in([arguments, keywords])), output)
            if self._opaque and self._opaque[0] is module:
                operation, self._opaque, was_paused = self._opaque[1], None, False
                operation.output = output
                self._apply(
                    partial(linear, is_transposed=weights[0][1].axes.outputs == 1), operation
                )
        self.tracker.running.pop()
        self._is_paused = was_paused

    def _count_layer(self, module: nn.Module, inputs: list[Tensor], output: object) -> None:
        result = next(tensors_in(output))
        for ref, entry, name in self._weights[module]:
            self._add_uses(ref.name, uses_of(ref, entry, name, inputs, result))
        if isinstance(module, nn.MultiheadAttention):
            self.tracker.graph.other_macs.append((attention_macs(module, *inputs[:2]), None))
            for ref, *_ in self._weights.get(module.out_proj, ()):
                self._add_uses(ref.name, math.prod(result.shape[:-1]))

    def _count_loose_product(self, operation: Operation) -> None:
        """One that is called outside the layer that has its weight."""
        running = self.tracker.running
        if running and running[-1] in self._weights:
            return
        if operation.name == "linear" or (operation.name[:4] == "conv" and operation.name in RULES):
            weight = operation.get(1, "weight")
            side = operation.input if "transpose" in operation.name else operation.output
            uses = side.numel() / len(weight)
            if (name := self.tracker.names.get(id(weight), "")) in self.tracker.refs:
                self._add_uses(name, uses)
            else:
                self.tracker.graph.other_macs.append((round(uses * weight.numel()), None))

    def _add_uses(self, name: str, count: float) -> None:
        self.tracker.graph.uses[name] = self.tracker.graph.uses.get(name, 0) + count


def _name_of(function: Callable[..., object]) -> str:
    """Without the marks of operators, properties and in-place variants."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    name = name.strip("_")
    return name[1:] if name in _IN_PLACE else name


def _is_bookkeeping(frame: FrameType | None) -> bool:
    """Whether the caller is the library itself, keeping masks in place before a layer runs."""
    while frame and frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "") if frame else ""
    return caller.startswith(
        ("maskgrad.core.masks", "maskgrad.core.distributed", "maskgrad._torch")
    )
