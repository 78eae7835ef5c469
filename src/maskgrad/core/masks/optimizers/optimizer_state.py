"""An optimizer's memory of single elements: resetting it, moving it, and keeping it in step."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import LBFGS, Adagrad, Adam, NAdam, Optimizer, RAdam, Rprop

from maskgrad import _torch
from maskgrad.core.distributed import local, placed_like, whole
from maskgrad.core.masks.tensors import ParamMasks, bits, masks_on
from maskgrad.errors import MaskError

# These are scalars, and only look element-wise beside a parameter that is one too.
_COUNTERS = ("step", "eta", "mu", "mu_product")
# State that is a copy of the weights in schedule-free optimizers, MADGRAD and Prodigy.
_WEIGHT_COPIES = ("x", "y", "z", "x0", "p0", "ax")
# Words in the names of state that starts at zero, and MADGRAD's and Prodigy's short name for it.
_MOMENT_WORDS = ("avg", "moment", "grad", "sum", "hessian")
_MOMENTS = ("s",)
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
    for inner in _with_inner(optimizer):
        for group in inner.param_groups:
            for parameter in group["params"]:
                if parameter in elements and elements[parameter].any():
                    _reset(inner, group, parameter, elements[parameter])


def reset_parameters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Make the optimizer's state of whole parameters what it is before a first step."""
    parameters = list(parameters)
    for inner in _with_inner(optimizer):
        # Adagrad makes its state when it is constructed, so that has to stay.
        staying = {}
        for parameter in parameters:
            if isinstance(inner, Adagrad) and inner.state.get(parameter):
                staying[parameter] = torch.ones((), dtype=torch.bool).expand(parameter.shape)
                inner.state[parameter]["step"].zero_()
            else:
                inner.state.pop(parameter, None)
        reset_elements(inner, staying)


@torch.no_grad()
def move_elements(
    optimizer: Optimizer, parameter: Tensor, move: Callable[[Tensor], Tensor]
) -> None:
    """Replace each element-wise state of `parameter` by `move(whole state)`, in place."""
    for inner in _with_inner(optimizer):
        for tensor in _element_states(inner, parameter).values():
            local(tensor).copy_(local(placed_like(move(_readable(whole(tensor))), tensor)))


@torch.no_grad()
def align_weight_copies(optimizer: Optimizer, among: Container[Tensor] | None = None) -> None:
    """Where the state is a copy of the weights, give it the values of the held elements.

    Otherwise it drifts there, and schedule-free's `eval()`, or a release, makes the weights jump.
    """
    for parameter in () if _is_from_torch(optimizer) else parameters_of(optimizer):
        if (masks := masks_on(parameter)) is None or (among is not None and parameter not in among):
            continue
        held = [masks.keep_bits_for(kind, parameter) == 0 for kind in masks.keep_bits]
        if not parameter.requires_grad:
            held = [torch.ones((), dtype=torch.bool)]
        for key, tensor in _element_states(optimizer, parameter).items():
            if not tensor.is_sparse and _is_weight_copy(key):
                for where in held:
                    _write(tensor, where.to(tensor.device), local(parameter))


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


def _with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer and those that it wraps, as ZeRO does, without two that share their state."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                if isinstance(inner, Optimizer) and inner not in found:
                    found.append(inner)
    # Of those that share a table, the innermost knows what is in it.
    return list({id(each.state): each for each in found if hasattr(each, "state")}.values())


def _element_states(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    return {
        key: tensor
        for key, tensor in optimizer.state.get(parameter, {}).items()
        if key not in _COUNTERS and isinstance(tensor, Tensor) and tensor.shape == parameter.shape
    }


def _is_from_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _is_weight_copy(key: str) -> bool:
    """Lookahead's copy has several names, all with "slow" in them."""
    return key in _WEIGHT_COPIES or ("slow" in str(key) and not _is_moment(key))


def _is_moment(key: str) -> bool:
    return key in _MOMENTS or any(word in str(key) for word in _MOMENT_WORDS)


def _can_reset_elements(optimizer: Optimizer, key: str, tensor: Tensor) -> bool:
    """Whether the state is of a known kind, and holds numbers rather than low-bit codes."""
    is_known = _is_from_torch(optimizer) or _is_moment(key) or _is_weight_copy(key)
    return is_known and (tensor.is_floating_point() or tensor.is_complex())


def _reset(optimizer: Optimizer, group: dict[str, float], parameter: Tensor, mask: Tensor) -> None:
    if isinstance(optimizer, LBFGS):
        # Its history couples all elements.
        optimizer.state.clear()
        return
    states = _element_states(optimizer, parameter)
    if not all(_can_reset_elements(optimizer, key, tensor) for key, tensor in states.items()):
        # Only the optimizer knows how such state starts, so the whole parameter starts again.
        del optimizer.state[parameter]
        return
    for key, tensor in states.items():
        here = local(placed_like(mask, tensor))
        if tensor.is_sparse:
            keep = bits.keep_bits_without(here, here)
            optimizer.state[parameter][key] = bits.gradient_without_dropped(tensor, keep)
        elif _is_weight_copy(key):
            _write(tensor, here, local(parameter))
        else:
            _write(tensor, here, _initial_value(optimizer, group, key, parameter))


def _initial_value(
    optimizer: Optimizer, group: dict[str, float], key: str, parameter: Tensor
) -> complex:
    if isinstance(optimizer, Rprop) and key == "step_size":
        start = float(group["lr"])
    elif isinstance(optimizer, Adagrad) and key == "sum":
        start = group["initial_accumulator_value"]
    else:
        return 0
    return complex(start, start) if parameter.is_complex() else start


def _write(tensor: Tensor, where: Tensor, values: Tensor | complex) -> None:
    current = _readable(local(tensor))
    values = values.to(current) if isinstance(values, Tensor) else values
    local(tensor).copy_(torch.where(where, values, current))


def _readable(tensor: Tensor) -> Tensor:
    """Low-bit optimizers keep their state in a quantized subclass, which `copy_` writes to."""
    return tensor.dequantize() if _torch.is_wrapper(tensor) else tensor
