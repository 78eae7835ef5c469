"""`fuse`, and the module that it returns."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from maskgrad import _torch, kernels
from maskgrad.core.computed import transforms_of
from maskgrad.core.masks import before_forward
from maskgrad.core.running import ExampleInputs, as_arguments, tensors_in
from maskgrad.core.selection import check_module
from maskgrad.errors import MaskError
from maskgrad.inference.layers import FastForward, ProductLayer, find_fast_layer
from maskgrad.inference.recording import RecordedRun, record
from maskgrad.inference.replay import Program, ReplayedForward


def fuse(model: nn.Module, example_inputs: ExampleInputs) -> "FusedModel":
    """Return a faster copy of a pruned model, for inference on the CPU. `model` stays as it is.

    The copy gives the outputs of `model.eval()`, within float32 rounding, for any batch size and
    length. The weight of each sparse float32 linear layer and convolution is laid out once. A batch
    norm, a residual sum and an activation that follow it become part of its kernel.

    Steps are merged only within modules that read no size or value of a tensor and change no
    attribute. Such a module's Python code no longer runs, so a `print` in it stays silent, and it
    does not see a change to a global variable. All other code runs as before.

    Args:
        model: A module on the CPU, usually after `mg.pack`.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The model
            runs on them once.

    >>> import torch, maskgrad as mg
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> _ = mg.pack(mg.prune(model, keep=mg.select(mg.scores.magnitude(model), 0.7)))
    >>> fast, x = mg.fuse(model, torch.randn(1, 3, 8, 8)), torch.randn(2, 3, 20, 20)
    >>> torch.allclose(fast(x), model(x), atol=1e-5)
    True
    """
    check_module(model)
    if isinstance(model, FusedModel):
        return model
    as_arguments(example_inputs)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_cpu:
            raise MaskError(
                f"{name}: is on {tensor.device}, but mg.fuse has kernels for the CPU only. Call "
                "model.cpu() first, or use the model itself on that device."
            )
    for name, module in model.named_modules():
        if any(each[-1].temporary for each in transforms_of(module).values()):
            raise MaskError(
                f"{name or 'model'}: is inside an mg.masked block, whose masks a copy would not "
                "have. Apply them with mg.prune, and call mg.fuse outside the block."
            )
    with torch.inference_mode(False), torch.no_grad():
        own = _copy_for_inference(model)
        modules = dict(own.named_modules()) if kernels.has_fused_kernels() else {}
        layers = {name: fast for name, each in modules.items() if (fast := find_fast_layer(each))}
        # The example runs on a second copy, so that it leaves no state behind in the first.
        _install(own, layers, record(_copy_for_inference(own), own, example_inputs, layers))
    return FusedModel(own)


def _copy_for_inference(model: nn.Module) -> nn.Module:
    own = copy.deepcopy(model).eval()
    own.zero_grad()
    # This hook zeroes what was written to pruned elements. Nothing writes to the copy, so once is
    # enough, and a module with a hook could not be merged with its neighbours.
    masked = [each for each in own.modules() if _torch.forward_hooks(each) == [before_forward]]
    for module in masked:
        before_forward(module, ())
    for module in masked:
        if getattr(module, "max_norm", None) is None:  # Such an embedding does write to its weight.
            _torch.set_module_hooks(module, before_forward=None)
    return own


def _install(model: nn.Module, layers: dict[str, FastForward], recording: RecordedRun) -> None:
    """Replace the `forward` of the layers, and of the modules whose calls can be replayed."""
    for name, layer in layers.items():
        vars(layer.module)["forward"] = layer
        if isinstance(layer, ProductLayer):
            layer.channels_last = name in recording.channels_last
            if name in recording.layers_alone:
                _ = layer.alone  # Built now, rather than in the first call.
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    constants = {slot: tensors[name] for slot, name in recording.constants.items()}
    replays: dict[str, ReplayedForward] = {}
    for call in recording.calls:
        if any(isinstance(step.function, str) for step in call.steps):
            replay = replays.setdefault(call.name, ReplayedForward(model.get_submodule(call.name)))
            if call.signature not in replay.programs:
                replay.programs[call.signature] = Program(call, layers, constants)
    for name, replay in replays.items():
        vars(model.get_submodule(name))["forward"] = replay
    for forward in (*layers.values(), *replays.values()):
        forward.remember_attributes()


class FusedModel(nn.Module):
    """What `mg.fuse` returns. It is called as the model was, also from several threads at once.

    It also has the model's methods and plain attributes, such as `generate` and `config`. Its
    weights are constant and hidden: it cannot be trained, cast, moved, saved or loaded into.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self)["_model"] = model  # Not as a child, whose parameters could be written to.
        self.training = False

    def forward(self, *arguments: object, **keywords: object) -> Any:
        return _without_gradients(self._model, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or isinstance(
            found := getattr(self._model, name), Tensor | nn.Module
        ):
            raise AttributeError(
                f"{name}: a fused model does not show its layers, weights or private attributes. "
                "Use those of the model that was passed to mg.fuse."
            )
        return functools.partial(_without_gradients, found) if inspect.ismethod(found) else found

    def extra_repr(self) -> str:
        return type(self._model).__name__

    def train(self, mode: bool = True) -> "FusedModel":
        if mode:
            _refuse("be trained", "Train")
        return self

    def requires_grad_(self, requires_grad: bool = True) -> "FusedModel":
        return self.train(requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedModel":
        probe = fn(torch.zeros(1, dtype=torch.float32, device="cpu"))
        if not (probe.is_cpu and probe.dtype is torch.float32):
            _refuse("be cast or moved", "Convert")
        return self

    def _save_to_state_dict(self, *_: object) -> NoReturn:
        _refuse("be saved", "Save")

    def _load_from_state_dict(self, *_: object) -> NoReturn:
        _refuse("load weights", "Load them into")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("be pickled", "Save")

    def __deepcopy__(self, memo: object) -> "FusedModel":
        return FusedModel(self._model)


def _without_gradients(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in((arguments, keywords))):
        raise MaskError(
            "An input requires a gradient, but a fused model is for inference alone. Call it under "
            "torch.no_grad(), or use the model that was passed to mg.fuse."
        )
    with torch.no_grad():
        return function(*arguments, **keywords)


def _refuse(action: str, remedy: str) -> NoReturn:
    raise MaskError(
        f"A fused model cannot {action}, since its weights are laid out for this processor and "
        f"constant. {remedy} the model that was passed to mg.fuse, and fuse that again."
    )
