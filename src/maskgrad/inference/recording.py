"""Runs a model once, and finds the modules that run the same steps for any input.

Python code can only branch on a tensor after it has read a size or a value from it, and a torch
function mode sees every such read. So a call that read none, and changed no state, would take the
same steps for other tensors with as many dimensions. Any other call stays with its Python code.
"""

import pickle
import random
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskgrad import _torch
from maskgrad.core.running import (
    ExampleInputs,
    call_model,
    tensors_in,
    without_side_effects,
)
from maskgrad.errors import MaskError
from maskgrad.inference.steps import (
    CONSTANT_TYPES,
    Signature,
    TensorOp,
    TensorSlot,
    signature_of,
    substitute,
)

# A replay checks these for its inputs, and they then follow for every other tensor.
_CHECKED_READS = {
    Tensor.dim,
    Tensor.is_floating_point,
    *(getattr(Tensor, name).__get__ for name in ("ndim", "dtype", "device")),
}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout}
# The number of dimensions of their results depends on sizes.
_SQUEEZES = {torch.squeeze, Tensor.squeeze, Tensor.squeeze_}


class FixedCall(NamedTuple):
    """One call of a module that always takes the same steps."""

    name: str
    signature: Signature
    inputs: list[TensorSlot]
    steps: list[TensorOp]
    output: TensorSlot


@dataclass
class RecordedRun:
    """What one run has shown. Modules and tensors are given by their names in the model.

    Attributes:
        calls: The fixed calls that are not part of another.
        constants: The name of the parameter or buffer in each slot that holds one.
        layers_alone: The layers that were called outside any of those calls.
        channels_last: The layers that turned a contiguous input into a channels-last output.
    """

    calls: list[FixedCall] = field(default_factory=list)
    constants: dict[TensorSlot, str] = field(default_factory=dict)
    layers_alone: set[str] = field(default_factory=set)
    channels_last: set[str] = field(default_factory=set)


def record(
    model: nn.Module, original: nn.Module, inputs: ExampleInputs, layers: Collection[str]
) -> RecordedRun:
    """Run `model`, a copy of `original` that is of no use afterwards. Each layer is one step."""
    with without_side_effects(model), torch.inference_mode(False), torch.no_grad():
        recorder = _Recorder(model, layers)
        with recorder:
            call_model(model, inputs)
        return recorder.finish(_find_changed(model, original))


def _find_changed(model: nn.Module, original: nn.Module) -> set[str]:
    """Name the buffers that the run changed. A changed parameter is an error."""
    before = {**dict(original.named_buffers()), **dict(original.named_parameters())}

    def is_changed(name: str, tensor: Tensor) -> bool:
        old = before.get(name)
        if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
            return True
        if tensor.layout is not torch.strided or _torch.is_wrapper(tensor) or tensor.equal(old):
            return False
        return not tensor.isclose(old, 0, 0, equal_nan=True).all()

    for name, parameter in model.named_parameters():
        if is_changed(name, parameter):
            raise MaskError(
                f"{name}: changed during a forward pass in eval mode, but mg.fuse needs constant "
                "weights. Apply the change once, and remove it from the forward pass."
            )
    return {name for name, buffer in model.named_buffers() if is_changed(name, buffer)}


@dataclass
class _Call:
    """A module's call while it is being recorded."""

    name: str
    parent: "_Call | None"
    first_step: int
    is_fixed: bool = True
    result: FixedCall | None = None

    def ancestors(self) -> Iterator["_Call"]:
        call: _Call | None = self
        while call is not None:
            yield call
            call = call.parent


class _Recorder(TorchFunctionMode):
    """Replaces the `forward` of each module, and notes the torch functions in between."""

    def __init__(self, model: nn.Module, layers: Collection[str]) -> None:
        super().__init__()
        self._layers, self._recording = layers, RecordedRun()
        self._steps: list[TensorOp] = []
        self._finished: list[_Call] = []
        self._current: _Call | None = None
        self._is_paused = False
        # By the id of a live tensor: its newest slot, and its version when it got that.
        self._slots: dict[int, tuple[TensorSlot, int]] = {}
        self._tensors: dict[TensorSlot, weakref.ref[Tensor]] = {}
        self._changed_modules: set[nn.Module] = set()
        self._submodules = {name: set(each.modules()) for name, each in model.named_modules()}
        for name, module in model.named_modules():
            if _torch.has_forward(module) and not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = self._wrap(name, module, module.forward)
        self._snapshots = {each: _torch.AttributeSnapshot([each]) for each in model.modules()}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._recording.constants[self._new_slot(tensor)] = name

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        is_passed_assertion = function is torch._assert and args[0] is True
        if self._is_paused or function in _CHECKED_READS or is_passed_assertion:
            return function(*args, **(kwargs or {}))
        return self._record_step(function, function, args, kwargs or {})

    def _record_step(
        self, target: Callable[..., Any] | str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> object:
        self._is_paused = True
        try:
            operands = tensors_in((args, kwargs))
            versions = [_torch.write_count(tensor) for tensor in operands]
            arguments, keywords = substitute((args, kwargs), Tensor, self._find_slot)
            result = function(*args, **kwargs)
            writes = versions != [_torch.write_count(tensor) for tensor in operands]
            if not writes and any(result is tensor for tensor in operands):
                # Other functions, such as `contiguous`, may return a copy for another input.
                if function not in _DROPOUTS or kwargs.get("training", True):
                    self._give_up()
                return result
            if (
                not isinstance(result, Tensor)
                or function in _SQUEEZES
                or not all(
                    isinstance(each, (TensorSlot, *CONSTANT_TYPES))
                    for each in _parts(arguments, keywords)
                )
                or torch.is_grad_enabled()
                or torch.is_autocast_enabled("cpu")
            ):
                self._give_up()
            else:
                output = self._new_slot(result)
                self._steps.append(
                    TensorOp(target, arguments, keywords, output, result.dim(), writes)
                )
            if isinstance(target, str) and _turns_channels_last(operands, result):
                self._recording.channels_last.add(target)
            return result
        except Exception:
            self._give_up()  # The model may catch it, which is a branch.
            raise
        finally:
            self._is_paused = False

    def _wrap(
        self, name: str, module: nn.Module, forward: Callable[..., Any]
    ) -> Callable[..., Any]:
        def recorded(*args: object, **kwargs: object) -> object:
            if self._is_paused:
                return forward(*args, **kwargs)
            # A replay of the callers would skip hooks, and watches only their own submodules.
            is_outside = self._current and module not in self._submodules[self._current.name]
            if _torch.forward_hooks(module) or is_outside:
                self._give_up()
            self._note_changes(module)
            call = self._current = _Call(name, self._current, len(self._steps))
            try:
                if name in self._layers:
                    return self._record_step(name, forward, args, kwargs)
                return self._record_call(call, forward, args, kwargs)
            except Exception:
                self._give_up()
                raise
            finally:
                self._current = call.parent
                self._finished.append(call)
                self._note_changes(module)

        recorded.__wrapped__ = forward  # type: ignore[attr-defined]
        return recorded

    def _record_call(
        self, call: _Call, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> object:
        self._is_paused = True
        signature, tensors = signature_of(args, kwargs)
        inputs, randomness = [self._find_slot(tensor) for tensor in tensors], _random_state()
        self._is_paused = False
        result = forward(*args, **kwargs)
        self._is_paused = True
        steps = self._steps[call.first_step :]
        if randomness != _random_state():
            self._give_up()
        if call.is_fixed and signature is not None and isinstance(result, Tensor):
            output, own = self._find_slot(result), {*inputs, *(step.output for step in steps)}
            constants = self._recording.constants
            read = {output, *(slot for step in steps for slot in step.reads)}
            # A tensor that outlives the call was stored somewhere, which a replay would not do.
            kept = (self._tensors[step.output]() for step in steps)
            known = [result, _torch.view_base(result), *tensors]
            if any(each is not None and not any(each is one for one in known) for each in kept):
                self._give_up()
            # If an input is a buffer, there is no telling in which role a step has read it.
            elif read - own <= constants.keys() and constants.keys().isdisjoint(inputs):
                call.result = FixedCall(call.name, signature, inputs, steps, output)
        self._is_paused = False
        return result

    def _give_up(self) -> None:
        """Leave every call that is under way to its Python code."""
        for call in self._current.ancestors() if self._current else ():
            call.is_fixed = False

    def _note_changes(self, module: nn.Module) -> None:
        self._is_paused = True
        if not self._snapshots[module].is_unchanged():
            self._changed_modules.add(module)
        self._is_paused = False

    def _new_slot(self, tensor: Tensor) -> TensorSlot:
        slot = TensorSlot(len(self._tensors))
        self._tensors[slot] = weakref.ref(tensor)
        self._slots[id(tensor)] = slot, _torch.write_count(tensor)
        return slot

    def _find_slot(self, tensor: Tensor) -> TensorSlot:
        """A tensor that was made or written unseen gets a slot that no step fills."""
        slot, version = self._slots.get(id(tensor), (None, None))
        if slot is None or self._tensors[slot]() is not tensor:
            return self._new_slot(tensor)
        return slot if version == _torch.write_count(tensor) else self._new_slot(tensor)

    def finish(self, changed_buffers: Collection[str]) -> RecordedRun:
        """Keep the outermost fixed calls that use nothing which the run has changed."""
        recording = self._recording
        for module in self._snapshots:
            self._note_changes(module)
        changed = {slot for slot, name in recording.constants.items() if name in changed_buffers}
        for call in self._finished:
            steps = call.result.steps if call.result else []
            reads_changed = any(changed.intersection(step.reads) for step in steps)
            if reads_changed or self._changed_modules & self._submodules[call.name]:
                for each in call.ancestors():
                    each.result = None
        for call in self._finished:
            if not any(each.result for each in list(call.ancestors())[1:]):
                if call.result:
                    recording.calls.append(call.result)
                elif call.name in self._layers:
                    recording.layers_alone.add(call.name)
        return recording


def _parts(*arguments: object) -> Iterator[object]:
    """Yield the leaves of a function's arguments, and the bounds of slices among them."""
    for leaf in arguments:
        if type(leaf) in (tuple, list):
            yield from _parts(*leaf)  # type: ignore[misc]
        elif type(leaf) is dict:
            yield from _parts(*leaf.values())
        elif type(leaf) is slice:
            yield from _parts(leaf.start, leaf.stop, leaf.step)
        else:
            yield leaf


def _turns_channels_last(operands: list[Tensor], result: object) -> bool:
    if not isinstance(result, Tensor) or result.is_nested or result.dim() != 4:
        return False
    return operands[0].is_contiguous() and not result.is_contiguous()


def _random_state() -> object:
    """Torch's generator is not included, since a replay calls the functions that draw from it."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
