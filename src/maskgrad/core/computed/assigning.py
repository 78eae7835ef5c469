"""What may be assigned to a module with computed weights."""

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed.read_only import refused_write
from maskgrad.core.computed.transforms import stored_parameter, transforms_of
from maskgrad.core.distributed import is_sharded
from maskgrad.core.selection import ComputedWeight, helper_modules
from maskgrad.errors import MaskError


def checked_assignment(
    module: nn.Module, name: str, value: Tensor | nn.Module
) -> tuple[str, Tensor | nn.Module]:
    """The name and value that `module.name = value` should assign. Raises if it would be lost."""
    if transforms := transforms_of(module).get(name):
        if isinstance(value, ComputedWeight) and value.is_whole:
            # Weights that are tied are being tied again, as transformers does after a load.
            source, source_name = value.owner
            if transforms_of(source).get(source_name) != transforms:
                raise refused_write((module, name))
            name, value = transforms[0].stored_name(name), stored_parameter(source, source_name)
        if not (isinstance(value, nn.Parameter) and name in _torch.own_parameters(module)):
            raise refused_write((module, name))
        if type(value) is not type(_torch.own_parameters(module)[name]):
            _refuse_quantized(module, name, value)
    refuse_replacing_gate(module, name)
    return name, value


def refuse_replacing_gate(module: nn.Module, name: str) -> None:
    """Raise if the child `name` is a gate."""
    child = _torch.own_children(module).get(name) if transforms_of(module) else None
    if child is not None and child in helper_modules(module):
        raise MaskError(
            f"{type(module).__name__}.{name}: is a gate, and its weight would go on using it. "
            "Call mg.remove_gates, and mg.add_gates for another."
        )


def _refuse_quantized(module: nn.Module, name: str, value: Tensor) -> None:
    """A quantizer converts the gated weight, which would then go through the gate again."""
    is_plain = issubclass(type(value), nn.Parameter) or type(value) is Tensor
    if not (is_plain or is_sharded(value) or not _torch.has_values(value)):
        raise MaskError(
            f"{type(module).__name__}.{name}: is gated or inside mg.masked, and got a "
            f"{type(value).__name__}, expected a plain parameter. Call mg.bake before quantizing."
        )
