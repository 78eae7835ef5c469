"""Recognising tools that walk or copy modules and offer no hook of their own."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from maskgrad._torch.shared import running_calls

OPACUS_SAMPLER = "ft_compute_sample_grad"
"""The attribute in which Opacus keeps the function for a layer that it has no rule for."""


def is_opacus(frame: FrameType) -> bool:
    """Whether this frame runs code of Opacus."""
    return str(frame.f_globals.get("__name__")).startswith("opacus.")


def opacus_batch_axis() -> int:
    """While Opacus prepares a layer: the axis of its input that counts the samples."""
    calls = running_calls("opacus.grad_sample.functorch", "prepare_layer")
    return 0 if all(frame.f_locals["batch_first"] for frame in calls) else 1


def is_checkpoint_walk(frame: FrameType) -> bool:
    """Whether `set_model_state_dict` or its like is listing the keys that a module loads."""
    return frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"


def wants_stored_parameter(frame: FrameType) -> bool:
    """Whether this code moves, replaces or lists parameters, and has no use for a computed one."""
    movers = ("set_module_tensor_to_device", "reset_sharded_param", "register_parameter")
    return frame.f_code.co_name in movers or is_checkpoint_walk(frame)


def is_saving_trainer_checkpoint() -> bool:
    """Whether the `Trainer` of transformers is saving in order to resume, and not for good."""
    return any(running_calls("transformers.trainer", "_save_checkpoint"))


def being_parametrized(module: nn.Module) -> list[str]:
    """The name of the module's tensor that `register_parametrization` is working on, if any."""
    calls = running_calls("torch.nn.utils.parametrize", "register_parametrization")
    return [call.f_locals["tensor_name"] for call in calls if call.f_locals["module"] is module]


def dynamically_quantized_types() -> list[object]:
    """While `quantize_dynamic` runs: the classes and names that it was asked to quantize."""
    calls = running_calls("torch.ao.quantization.quantize", "quantize_dynamic")
    return [key for frame in calls for key in frame.f_locals["qconfig_spec"]]


def is_symbolically_traced() -> bool:
    """Whether `fx.symbolic_trace` is under way, which unlike `make_fx` has no real parameters."""
    if torch.compiler.is_compiling() or not torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is None and any(running_calls("torch.fx._symbolic_trace", "trace"))


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """What runs before and after the module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def without_wrappers(tensor: Tensor) -> Tensor:
    """The tensor inside those of `torch.func`, with the axes that `vmap` runs over in front."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        axis, tensor = functorch.maybe_get_bdim(tensor), functorch.get_unwrapped(tensor)
        tensor = tensor.movedim(axis, 0) if axis > 0 else tensor
    return tensor


def run_before_averaging(action: Callable[[nn.Module, nn.Module], None]) -> None:
    """From now on, call `action(average, model)` before each update of any `AveragedModel`."""
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        action(self.module, model)
        update(self, model)

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]


def lightning_averages(callbacks: Iterable[object]) -> list[nn.Module]:
    """The copies of the model that Lightning's averaging callbacks keep."""
    found = (getattr(callback, "_average_model", None) for callback in callbacks)
    copies = (each.module if isinstance(each, AveragedModel) else each for each in found)
    return [copy for copy in copies if isinstance(copy, nn.Module)]


def reader_of_attribute() -> FrameType:
    """In the getter of a descriptor: the frame that reads the attribute."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__get__" and frame.f_back:
        frame = frame.f_back
    return frame
