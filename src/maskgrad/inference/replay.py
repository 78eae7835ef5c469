"""Runs a module's recorded steps in place of its `forward`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.inference.folding import Chain, fold
from maskgrad.inference.layers import FastForward
from maskgrad.inference.recording import FixedCall
from maskgrad.inference.steps import Signature, TensorOp, TensorSlot, signature_of, substitute

_Values = dict[TensorSlot, Tensor]
_Instruction = Callable[[_Values], None]


class Program:
    """The steps of one call, folded. It keeps no state, so several threads may run it at once."""

    def __init__(
        self,
        call: FixedCall,
        layers: Mapping[str, FastForward],
        constants: Mapping[TensorSlot, Tensor],
    ) -> None:
        self._inputs, self._output, self._layers = call.inputs, call.output, layers
        read = {call.output, *(slot for step in call.steps for slot in step.reads)}
        self._constants = {slot: constants[slot] for slot in read if slot in constants}
        self._instructions: list[tuple[_Instruction, list[TensorSlot]]] = []
        needed = {call.output, *self._constants}
        steps = fold(call, layers, constants)
        self._writes = any(isinstance(step, TensorOp) and step.writes for step in steps)
        for step in reversed(steps):
            # Each tensor is freed after its last use, so that the next one finds warm memory.
            last_uses = [slot for slot in dict.fromkeys(step.reads) if slot not in needed]
            needed.update(last_uses)
            run = self._compile_chain(step) if isinstance(step, Chain) else self._compile(step)
            self._instructions.insert(0, (run, last_uses))

    def run(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """Return the module's output for these tensors, or None if a step raises."""
        values = dict(zip(self._inputs, inputs, strict=True))
        values.update(self._constants)
        try:
            for instruction, last_uses in self._instructions:
                instruction(values)
                for slot in last_uses:
                    values.pop(slot, None)
        except Exception:
            # The module's own code may catch the error. It can start over unless an input changed.
            if self._writes:
                raise
            return None
        return values[self._output]

    def _compile(self, step: TensorOp, *, is_fused: bool = True) -> _Instruction:
        function = step.function
        if isinstance(function, str):
            function = self._layers[function] if is_fused else self._layers[function].__wrapped__

        def run(values: _Values) -> None:
            arguments, keywords = substitute(
                (step.arguments, step.keywords), TensorSlot, values.get
            )
            values[step.output] = function(*arguments, **keywords)

        return run

    def _compile_chain(self, chain: Chain) -> _Instruction:
        product = chain.layer.fuse(chain.activation, chain.affine)
        (source,), residual, output = chain.steps[0].reads, chain.residual, chain.output
        # Only a residual, such as one that broadcasts, can make a difference to the bare product.
        separately = [self._compile(step, is_fused=residual is not None) for step in chain.steps]

        def run(values: _Values) -> None:
            addend = None if residual is None else values[residual]
            y = product(values[source], addend, chain.any_layout)
            if y is not None:
                values[output] = y
                return
            for instruction in separately:
                instruction(values)

        return run


class ReplayedForward(FastForward):
    """Runs the program that was recorded for such arguments, if there is one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.programs: dict[Signature | None, Program] = {}

    def run_fast(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Tensor | None:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return None
        signature, tensors = signature_of(arguments, keywords)
        program = self.programs.get(signature)
        return (
            None if program is None or _torch.has_global_forward_hooks() else program.run(tensors)
        )
