"""`torch.ao.quantization` picks layers by exact class, so it would skip ours without a word.

It sets `qconfig` on every module first, and that raises. `quantize_dynamic` sets it to None on a
layer that it skips, so the classes that it was asked for are read from its frame.
"""

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.errors import MaskError


class QuantizationRefusal(nn.Module):
    """Raises when the layer is asked to be quantized."""

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if name == "qconfig" and (value is not None or isinstance(self, _requested_classes())):
            raise MaskError(
                f"{type(self).__name__}: is gated, packed or sparse, so torch.ao.quantization "
                "would leave it in floating point. Call mg.unpack, mg.bake or to_dense() first, or "
                "leave it out with layer.qconfig = None."
            )
        super().__setattr__(name, value)


def _requested_classes() -> tuple[type, ...]:
    calls = _torch.running_calls("torch.ao.quantization.quantize", "quantize_dynamic")
    keys = [key for call in calls for key in call.f_locals["qconfig_spec"]]
    return tuple(key for key in keys if isinstance(key, type))
