"""Resetting an optimizer's memory of single elements."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import ASGD, LBFGS, Adagrad, Adam, NAdam, Optimizer, RAdam, Rprop

from maskgrad.core.distributed import local, placed_like
from maskgrad.core.masks import bits
from maskgrad.core.masks.param_masks import ParamMasks
from maskgrad.core.masks.tensor_hooks import masks_on
from maskgrad.errors import MaskError

# These are scalars, and only look element-wise beside a parameter that is one too.
_COUNTERS = ("step", "eta", "mu", "mu_product")
_VARIANCE_FLOOR = 1e-30
# Often enough that the floor never decays into the subnormal numbers, which are slow too.
_LIFTED_EVERY = 64
_LIFTED_FROM_SIZE = 1 << 16


def check_optimizer(optimizer: object) -> None:
    """Raise unless this is an optimizer or None."""
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise MaskError(
            f"optimizer: got a {type(optimizer).__name__}, expected a torch.optim.Optimizer."
        )


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """The parameters in all of the optimizer's groups."""
    for group in optimizer.param_groups:
        yield from group["params"]


@torch.no_grad()
def reset_elements(optimizer: Optimizer, elements: Mapping[Tensor, Tensor]) -> None:
    """Make the state at the True elements of each parameter's mask what it is before any step."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in elements and elements[parameter].any():
                _reset(optimizer, group, parameter, elements[parameter])


def reset_parameters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Make the optimizer's state of whole parameters what it is before a first step."""
    # Adagrad makes its state when it is constructed, so that has to stay.
    staying = {}
    for parameter in parameters:
        if isinstance(optimizer, Adagrad) and optimizer.state.get(parameter):
            staying[parameter] = torch.ones((), dtype=torch.bool).expand(parameter.shape)
            optimizer.state[parameter]["step"].zero_()
        else:
            optimizer.state.pop(parameter, None)
    reset_elements(optimizer, staying)


def lift_zero_variances(optimizer: Optimizer, parameter: Tensor, masks: ParamMasks) -> None:
    """Keep Adam's second moment at held elements just above zero.

    On the CPU, MKL's square root takes several times longer on zeros, which costs more than all
    the masking. The floor is far too small to change the first update of a released element.
    """
    if parameter.numel() < _LIFTED_FROM_SIZE or not isinstance(optimizer, Adam | NAdam | RAdam):
        return
    state = optimizer.state.get(parameter, {})
    variance = state.get("exp_avg_sq")
    if variance is None or not variance.is_cpu or variance.dtype != torch.float32:
        return
    # By the optimizer's own count, so that a resumed run does it at the same steps.
    if int(state["step"]) % _LIFTED_EVERY == 1:
        for kind in masks.keep_bits:
            floor = (masks.keep_bits_for(kind, variance) == 0) * _VARIANCE_FLOOR
            local(variance).clamp_(min=floor)


def drop_history_that_moves_held(optimizer: LBFGS) -> None:
    """Restart LBFGS if its curvature estimate is older than a mask, and so fits another problem."""
    parameters = list(parameters_of(optimizer))
    direction = optimizer.state.get(parameters[0], {}).get("d")
    if direction is None:
        return
    sizes = [parameter.numel() * (1 + parameter.is_complex()) for parameter in parameters]
    for parameter, part in zip(parameters, direction.split(sizes), strict=True):
        if (masks := masks_on(parameter)) is None:
            continue
        moving = part.view(*parameter.shape, 1 + parameter.is_complex()).ne(0).any(-1)
        held = [masks.keep_bits_for(kind, parameter) == 0 for kind in masks.keep_bits]
        if any(moving[mask].any() for mask in (held if parameter.requires_grad else [...])):
            optimizer.state.clear()
            return


def _reset(optimizer: Optimizer, group: dict[str, float], parameter: Tensor, mask: Tensor) -> None:
    if isinstance(optimizer, LBFGS):
        # Its history couples all elements.
        optimizer.state.clear()
        return
    state = optimizer.state.get(parameter, {})
    for key, tensor in state.items():
        if key in _COUNTERS or not isinstance(tensor, Tensor) or tensor.shape != parameter.shape:
            continue
        here = local(placed_like(mask, tensor))
        if tensor.is_sparse:
            state[key] = bits.gradient_without_dropped(tensor, bits.keep_bits_without(here, here))
        else:
            start = _initial_state(optimizer, group, key, parameter)
            local(tensor).copy_(torch.where(here, start, local(tensor)))


def _initial_state(
    optimizer: Optimizer, group: dict[str, float], key: str, parameter: Tensor
) -> Tensor | complex:
    if isinstance(optimizer, ASGD) and key == "ax":
        return local(parameter)
    if isinstance(optimizer, Rprop) and key == "step_size":
        start = float(group["lr"])
    elif isinstance(optimizer, Adagrad) and key == "sum":
        start = group["initial_accumulator_value"]
    else:
        return 0
    return complex(start, start) if parameter.is_complex() else start
