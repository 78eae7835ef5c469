"""The transform that multiplies a weight by its gate's mask, and holding one draw fixed."""

import threading
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import WeightTransform, transforms_of
from maskgrad.core.distributed import is_sharded, whole
from maskgrad.core.running import fork_rng
from maskgrad.core.selection import Owner, ParamRef, broadcasts, mark_helper
from maskgrad.errors import MaskError
from maskgrad.gating.blocks import Block
from maskgrad.gating.masking import multiply
from maskgrad.gating.unit_gates import UnitGates
from maskgrad.interop import install_tool_hooks

# Replaying a draw sets the random generators, which all threads share.
_replaying = threading.RLock()


class GateTransform(WeightTransform):
    """Multiplies a weight by its gate's mask. Pickles name this class."""

    def __init__(self, gate: nn.Module, name: str) -> None:
        self.gate = gate
        self.name = name
        self.fixed: FixedDraw | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "fixed": None}

    @property
    def submodules(self) -> list[nn.Module]:
        """The gates as the model has them among its submodules."""
        return list(self.gate.gates) if isinstance(self.gate, UnitGates) else [self.gate]

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        weight = whole(weight)
        mask = self.draw(weight) if self.fixed is None else self.fixed.repeat(self, weight)
        return multiply(owner[0], weight, mask)

    def draw(self, weight: Tensor) -> Tensor:
        """Call the gate once, and check the shape of its mask."""
        # Outside a forward pass, FSDP2 has not gathered the gate.
        parameters = () if torch.compiler.is_compiling() else self.gate.named_parameters()
        if gathered := {name: whole(each) for name, each in parameters if is_sharded(each)}:
            mask = torch.func.functional_call(self.gate, gathered, whole(weight))
        else:
            mask = self.gate(weight)
        if not (isinstance(mask, Tensor) and broadcasts(mask.shape, weight.shape)):
            got = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
            raise MaskError(
                f"{self.name}: its gate {type(self.gate).__name__} returned {got}, expected a "
                f"mask that broadcasts to {tuple(weight.shape)}. Make the gate from this weight."
            )
        return mask

    def in_replica(self, name: str, value: object) -> WeightTransform:
        if not (isinstance(value, nn.Module) and _torch.is_replica_of(value, self.gate)):
            return self
        # A fixed draw stays with the original gate, and its mask is sent to the replica's device.
        return self if self.fixed else GateTransform(value, self.name)

    def attach(self, owner: Owner) -> None:
        for gate in self.submodules:
            mark_helper(gate)
        install_tool_hooks()

    def release(self, owners: Sequence[Owner]) -> None:
        gates = self.submodules
        for owner, _ in owners:
            for module in list(owner.modules()):
                children = _torch.own_children(module)
                for name in [name for name, child in children.items() if child in gates]:
                    mark_helper(cast(nn.Module, children.pop(name)), False)


def gate_of(ref: ParamRef) -> GateTransform | None:
    """The transform that gates this parameter, if any."""
    module, name = ref.readers[0]
    transforms = transforms_of(module).get(name, ())
    return next((found for found in transforms if isinstance(found, GateTransform)), None)


class FixedDraw:
    """One draw of a gate, repeated by replaying the random state.

    Reusing the mask itself would share one graph, which the first `backward()` frees.
    """

    def __init__(self, transform: GateTransform, weight: Tensor, block: Block) -> None:
        self.block = block
        self.device = weight.device
        self.cpu_state = torch.get_rng_state()
        self.device_state = None
        if self.device.type not in ("cpu", "meta"):
            self.device_state = torch.get_device_module(self.device).get_rng_state(self.device)
        self.mask = transform.draw(weight)

    def repeat(self, transform: GateTransform, weight: Tensor) -> Tensor:
        """The same draw again, as a new node of the graph."""
        if torch.compiler.is_compiling():
            # A graph cannot set the random state.
            return self.mask
        self.block.note_read()
        with _replaying, fork_rng([self.device]):
            torch.set_rng_state(self.cpu_state)
            if self.device_state is not None:
                torch.get_device_module(self.device).set_rng_state(self.device_state, self.device)
            return transform.draw(weight)
