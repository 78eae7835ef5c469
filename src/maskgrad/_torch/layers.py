"""What the forward passes of torch's encoder layer and convolutions are made of."""

from torch import Tensor, nn

from maskgrad._torch.shared import HOOK_KEY

_KEY = f"{HOOK_KEY}.unfused"


def set_unfused(child: nn.Module, is_unfused: bool) -> None:
    """Have the encoder layer around `child` call its children, as it does if any has a hook."""
    if is_unfused:
        child._forward_pre_hooks[_KEY] = do_nothing  # type: ignore[index]
    else:
        child._forward_pre_hooks.pop(_KEY, None)  # type: ignore[call-overload]


def do_nothing(module: nn.Module, arguments: object) -> None:
    """A forward pre-hook. Pickles name this function."""


def has_stock_convolution(module: nn.Conv1d | nn.Conv2d) -> bool:
    """Whether it is a 1-D or 2-D convolution, and no subclass has changed its product."""
    return type(module)._conv_forward in (nn.Conv1d._conv_forward, nn.Conv2d._conv_forward)


def convolve_with(module: nn.Conv1d | nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    """The module's forward pass with this weight."""
    return module._conv_forward(x, weight, module.bias)


def padding_margins(module: nn.Conv1d | nn.Conv2d) -> list[int]:
    """The module's padding, as `F.pad` takes it."""
    return module._reversed_padding_repeated_twice
