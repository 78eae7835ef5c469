"""Watching one forward pass, function by function."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskgrad import _torch
from maskgrad.core.computed import transforms_of
from maskgrad.core.distributed import is_sharded
from maskgrad.core.running import ExampleInputs, tensors_in
from maskgrad.core.selection import ParamRef, check_module, helper_modules
from maskgrad.errors import MaskError
from maskgrad.layer_types import WeightType, weight_type
from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.comparing import run
from maskgrad.pruning.units.counting import attention_macs, uses_of
from maskgrad.pruning.units.graph import TracedCall, UnitGraph, parents_of
from maskgrad.pruning.units.rules import (
    RULES,
    Flow,
    Frame,
    Operation,
    Rule,
    Tracker,
    Unsupported,
    rule_for_module,
)
from maskgrad.pruning.units.skipping import skip_of

# These return no tensor, but read or write values. Other such functions only ask for sizes.
_TOUCHING_VALUES = {"item", "tolist", "numpy", "array", "bool", "float", "int", "setitem", "equal"}
_IN_PLACE = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow"}
# Code asks these to see whether its activations overflow, and no unit changes the answer.
_CHECKS = {"isinf", "isnan", "isfinite"}


def trace(
    model: nn.Module, example: ExampleInputs, zeros: bool = False
) -> tuple[UnitGraph, list[Tensor]]:
    """Return the graph of the model's units, and its outputs in `eval()`."""
    check_module(model)
    tracer = _Tracer(model, zeros)
    graph, refs = tracer.tracker.graph, tracer.tracker.refs
    outputs = tracer.watch(example)
    if tracer.unused():
        # A layer may run in training alone, as an auxiliary head does. Its inputs are cut too.
        first = dict(graph.uses), list(graph.other_macs), dict(graph.calls)
        with suppress(Exception):
            tracer.watch(example, [module for module in model.modules() if any(module.children())])
        graph.uses, graph.other_macs, graph.calls = first
    if not outputs:
        raise MaskError(
            f"{type(model).__name__}: returned no tensor for example_inputs, expected a tensor, or "
            "tuples, dicts or dataclasses of them."
        )
    graph.unused = {name: refs[name].shape for name in tracer.unused()}
    graph.buffers = {name for name, _ in graph.axes if name not in refs}
    labelled = {name for name, _ in graph.axes}
    makers = {axis.name for axis in graph.axes.values() if axis.role == "makes"}
    for name, ref in refs.items():
        is_table = name in labelled and name not in tracer.misused
        if (
            name not in makers
            and not is_table
            and any(weight_type(type(m), key) for m, key in ref.readers)
        ):
            reason = tracer.misused.get(name, "it is packed, sparse or gated")
            graph.untraced[name] = (
                "it did not run on the example" if name in graph.unused else reason
            )
    for axis in graph.axes.values():
        if axis.name in tracer.misused:
            graph.block(axis.labels, tracer.misused[axis.name])
    graph.settle()
    _block_adapter_ranks(model, graph)
    return graph, outputs


def _block_adapter_ranks(model: nn.Module, graph: UnitGraph) -> None:
    """Leave alone what lies between the two matrices of a PEFT adapter."""
    inside: dict[str, list[str]] = {
        path: [] for path, module in model.named_modules() if hasattr(module, "adapter_layer_names")
    }
    for name in graph.connections:
        for parent in filter(inside.__contains__, parents_of(name)):
            inside[parent] += [name] * (f"{parent}.base_layer" not in parents_of(name))
    for names in inside.values():
        for name in names[1:]:
            graph.block(graph.connections[name].inputs, "they are the rank of an adapter")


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
        self._used: set[str] = set()
        self._called: set[nn.Module] = set()
        self._is_paused, self._is_in_pre_hooks = True, False
        # The call that is traced as a whole, and the results that a `Skip` is about to replace.
        self._whole: tuple[Frame, Rule, Operation] | None = None
        self._replaced: tuple[Frame, list[Flow | None]] | None = None
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
        self._items = {item for modules in lists for item in modules.children()}
        self._helpers = helper_modules(model)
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
                is_product = entry and (entry.product or entry.axes.experts is not None)
                if entry and is_product and module not in self._helpers:
                    self._weights.setdefault(module, []).append((ref, entry, name))
                    self.tracker.counted.update([module] if entry.product else [])

    def unused(self) -> list[str]:
        """The parameters that have not taken part in anything."""
        used = self._used | {name for name, _ in self.tracker.graph.axes}
        return [
            name
            for name, ref in self.tracker.refs.items()
            if name not in used and ref.readers[0][0] not in self._helpers
        ]

    def watch(self, example: ExampleInputs, training: Sequence[nn.Module] = ()) -> list[Tensor]:
        """Run the model, and return its outputs."""
        with ExitStack() as hooks:
            for module in self.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    before, after = module.register_forward_pre_hook, module.register_forward_hook
                    hooks.enter_context(before(self._before_pre_hooks, prepend=True))
                    hooks.enter_context(before(self._before_forward, with_kwargs=True))
                    hooks.enter_context(after(self._after_forward, prepend=True))
                    hooks.enter_context(after(self._after_hooks))
            outputs = run(self.model, example, training, self._watching)
        for output in outputs:
            if flow := self.tracker.flow(output):
                # First, since this reason says most.
                self.tracker.graph.blocked.insert(0, (flow.labels, "they are outputs of the model"))
            if name := self.tracker.names.get(id(output)):
                self.misused[name] = "they are outputs of the model"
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
        keywords, name = keywords or {}, _name_of(function)
        if self._is_paused or name in _CHECKS or name.startswith("new_"):
            return function(*arguments, **keywords)
        tensors = tensors_in([arguments, keywords])
        # A pre-hook that touches no activation looks after parameters, as that of the masks does.
        if self._is_in_pre_hooks and not any(map(self.tracker.is_activation, tensors)):
            return function(*arguments, **keywords)
        operation = self._operation(name, function, tuple(arguments), keywords)
        operation.output = function(*arguments, **keywords)
        has_tensors = bool(tensors_in(operation.output))
        if has_tensors or name in _TOUCHING_VALUES:
            self._count_loose_product(operation)
            self._apply(RULES.get(name) if has_tensors or name == "setitem" else None, operation)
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

    def _apply(self, rule: Rule | None, operation: Operation) -> None:
        tracker, place = self.tracker, self.tracker.where(operation.name)
        reason = None
        try:
            if rule is None or operation.keywords.get("out") is not None:
                raise Unsupported
            results = tensors_in(operation.output)
            if any(result.is_complex() for result in results):
                raise Unsupported
            # A result without elements, such as an empty slice, has no channels to follow.
            if all(result.numel() for result in results):
                rule(tracker, operation)
            elif any(result.numel() for result in results):
                raise Unsupported
        except Unsupported as error:
            reason = f"{place} {str(error) or 'is not understood'}"
            for flow in operation.flows.values():
                tracker.graph.block(flow.labels, reason)
        for tensor in operation.tensors:
            if name := tracker.names.get(id(tracker.transposed.get(tensor, tensor))):
                self._used.add(name)
                if name not in operation.weights and (reason or not operation.flow(tensor)):
                    self.misused.setdefault(name, reason or f"{place} uses {name} too")

    def _before_pre_hooks(self, module: nn.Module, arguments: object) -> None:
        self.tracker.frames.append(Frame(module))
        self._is_in_pre_hooks = True

    def _before_forward(
        self, module: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> None:
        tracker, frame = self.tracker, self.tracker.frames[-1]
        frame.inputs = tensors_in([arguments, keywords])
        frame.blocked, frame.summed = len(tracker.graph.blocked), len(tracker.graph.summed)
        self._is_in_pre_hooks = False
        if self._is_paused:
            return
        self._is_paused = True
        frame.flow = tracker.flow(frame.inputs[0]) if frame.inputs else None
        if frame.flow:
            tracker.note_sizes(module, sizes.WIDTHS, frame.flow.labels, is_guess=True)
        is_stored = all(ref.storage is None for ref, *_ in self._weights.get(module, ()))
        rule = rule_for_module(module, frame.inputs)
        if rule and is_stored and not transforms_of(module):
            operation = self._operation(type(module).__name__, module, arguments, keywords)
            self._whole = frame, rule, operation
        else:
            self._is_paused = False

    def _after_forward(self, module: nn.Module, arguments: object, output: object) -> None:
        tracker, frame = self.tracker, self.tracker.frames[-1]
        if self._is_paused and not (self._whole and self._whole[0] is frame):
            return
        self._is_paused = True
        results = tensors_in(output)
        if module in self._weights and results:
            self._count_layer(module, frame.inputs, results[0])
        if self._whole:
            (_, rule, operation), self._whole = self._whole, None
            operation.output = output
            self._apply(rule, operation)
        if frame.is_norm:
            self._check_norm(frame, output)
        if skip_of(module):
            self._replaced = frame, [tracker.flow(result) for result in results]
        else:
            self._is_paused = False

    def _after_hooks(self, module: nn.Module, arguments: object, output: object) -> None:
        tracker, frame = self.tracker, self.tracker.frames[-1]
        is_replaced = self._replaced is not None and self._replaced[0] is frame
        if is_replaced or not self._is_paused:
            self._is_paused = True
            results = tensors_in(output)
            for result, flow in zip(
                results, self._replaced[1] if self._replaced else (), strict=False
            ):
                if flow and not tracker.is_activation(result):
                    tracker.set_flow(result, Flow.varying(flow.axis, flow.labels))
            for result in results:
                if not (result.is_floating_point() or any(module.children())):
                    tracker.routers[result] = frame, len(tracker.graph.blocked)
            self._note_call(frame, output)
            self._is_paused, self._replaced = False, None
        tracker.frames.pop()

    def _check_norm(self, frame: Frame, output: object) -> None:
        """A norm can skip channels only if it returns one tensor with the channels of its input."""
        flow = self.tracker.flow(output) if isinstance(output, Tensor) else None
        assert frame.flow
        if not (flow and flow.axis == frame.flow.axis and flow.labels.equal(frame.flow.labels)):
            self.tracker.graph.block(
                frame.flow.labels, f"{self.tracker.where('a norm')} mixes them"
            )

    def _note_call(self, frame: Frame, output: object) -> None:
        """Record what `shrink` needs to know in order to remove the module."""
        tracker, module = self.tracker, frame.module
        tracker.graph.calls.pop(tracker.paths[module], None)
        result = output[0] if type(output) is tuple and output else output
        # Torch's encoder layer reads its children's weights on a path that a trace never takes.
        is_fixed = module in self._called or any(
            isinstance(outer.module, nn.TransformerEncoderLayer) for outer in tracker.frames[:-1]
        )
        self._called.add(module)
        if is_fixed or not (isinstance(result, Tensor) and frame.inputs):
            return
        source, flow = frame.inputs[0], tracker.is_activation(result) and tracker.flow(result)
        if not flow or source.ndim != result.ndim:
            return
        sizes_by_axis = enumerate(zip(source.shape, result.shape, strict=True), -source.ndim)
        if all(before == after for axis, (before, after) in sizes_by_axis if axis != flow.axis):
            sums = tracker.graph.summed[frame.summed :]
            is_block = (
                module in self._items
                and (source.shape, source.dtype) == (result.shape, result.dtype)
                and (any(map(flow.labels.equal, sums)) or bool(sums and result is source))
            )
            tracker.graph.calls[tracker.paths[module]] = TracedCall(
                flow.axis,
                flow.labels,
                flow.constants,
                len(output) if isinstance(output, tuple) else 0,
                is_block,
                is_block and torch.allclose(source, result, atol=1e-6),
            )

    def _count_layer(self, module: nn.Module, inputs: list[Tensor], result: Tensor) -> None:
        for ref, entry, name in self._weights[module]:
            self._add_uses(ref.name, uses_of(ref, entry, name, inputs, result))
        if isinstance(module, nn.MultiheadAttention):
            self.tracker.graph.other_macs.append((attention_macs(module, *inputs[:2]), None))
            for ref, *_ in self._weights.get(module.out_proj, ()):
                self._add_uses(ref.name, math.prod(result.shape[:-1]))

    def _count_loose_product(self, operation: Operation) -> None:
        """Count a product that is called outside the layer that has its weight."""
        if self.tracker.module in self.tracker.counted:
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
        self._used.add(name)
        self.tracker.graph.uses[name] = self.tracker.graph.uses.get(name, 0) + count


def _name_of(function: Callable[..., object]) -> str:
    """The function's name, without the marks of operators, properties and in-place variants."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    name = name.strip("_")
    return name[1:] if name in _IN_PLACE else name
