"""The private parts of the forward passes of torch's layers."""

import torch
from torch import Tensor, nn

from maskgrad._torch.shared import HOOK_KEY

_KEY = f"{HOOK_KEY}.unfused"


def set_unfused(child: nn.Module, is_unfused: bool) -> None:
    """Keep the encoder layer around `child` off its fused path, which any hook disables."""
    if is_unfused:
        child._forward_pre_hooks[_KEY] = do_nothing  # type: ignore[index]
    else:
        child._forward_pre_hooks.pop(_KEY, None)  # type: ignore[call-overload]


def do_nothing(module: nn.Module, arguments: object) -> None:
    """A forward pre-hook. Pickles name this function."""


def is_patched(layer: type[nn.Module], method: str) -> bool:
    """Whether this is one of torch's classes, and code outside torch has replaced the method."""
    names = getattr(getattr(layer, method), "__globals__", {})
    is_torchs = layer.__module__.startswith("torch.")
    return is_torchs and not names.get("__name__", "").startswith("torch.")


_STOCK_CONVOLUTIONS = [
    layer._conv_forward
    for layer in (nn.Conv1d, nn.Conv2d)
    if not is_patched(layer, "_conv_forward")
]


def has_stock_convolution(module: nn.Conv1d | nn.Conv2d) -> bool:
    """Whether it is a 1-D or 2-D convolution whose class and instance use torch's own product."""
    return (
        "_conv_forward" not in module.__dict__ and type(module)._conv_forward in _STOCK_CONVOLUTIONS
    )


def convolve_with(module: nn.Conv1d | nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    """The module's forward pass with this weight."""
    return module._conv_forward(x, weight, module.bias)


def padding_margins(module: nn.Conv1d | nn.Conv2d) -> list[int]:
    """The module's padding, as `F.pad` takes it."""
    return module._reversed_padding_repeated_twice


def uncached_recurrent_weights() -> dict[str, object]:
    """Class attributes that make an RNN read its weights in each call instead of caching them."""

    def flat_weights(module: nn.RNNBase) -> list[object]:
        return [getattr(module, name, None) for name in module._flat_weights_names]

    def nothing(*_: object) -> None:
        return None

    caching = ("_init_flat_weights", "_update_flat_weights", "flatten_parameters")
    return {
        "_flat_weights": property(flat_weights, nothing),
        "_replicate_for_data_parallel": nn.Module._replicate_for_data_parallel,
        **dict.fromkeys(caching, nothing),
    }


def without_padding(
    encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor | None
) -> Tensor | None:
    """The nested tensor that torch's encoder makes of a batch in inference, if it makes one."""
    if (
        padding is None
        or not (torch.backends.mha.get_fastpath_enabled() and encoder.use_nested_tensor)
        or torch.is_autocast_enabled()
        or torch.overrides.has_torch_function((src,))
        or (src.is_nested or src.dim() != 3 or src.device.type not in ("cpu", "cuda", "xpu"))
        or not (padding.dtype == torch.bool or padding.is_floating_point())
    ):
        return None
    is_token = padding.logical_not()
    if encoder.mask_check and not torch._nested_tensor_from_mask_left_aligned(src, is_token):
        return None
    return torch._nested_tensor_from_mask(src, is_token, mask_check=False)
