"""The last step of a fused product: adds the residual and applies the activation function."""

import math
from collections.abc import Callable
from typing import NamedTuple, get_args

from maskgrad.kernels.activations import Kind
from maskgrad.kernels.cpu.jit import (
    Floats,
    Pointer,
    Vector,
    add,
    advance,
    broadcast,
    divide,
    inlined,
    is_given,
    keep_rolled,
    kernel_family,
    load,
    multiply,
    multiply_add,
    power_of_two,
    prefetch,
    read_record,
    store,
    where_less,
)

ACTIVATIONS = get_args(Kind)
_CLAMP, _GELU, _GELU_TANH, _HARDSWISH = map(
    ACTIVATIONS.index, ("clamp", "gelu", "gelu_tanh", "hardswish")
)

# Formula 7.1.26 of Abramowitz and Stegun gives erf to within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_EXP_TERMS = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
_LOG2_E, _SQRT_HALF, _TANH_SCALE = 1 / math.log(2), math.sqrt(0.5), 2 * math.sqrt(2 / math.pi)
_LN2_HIGH = 355 / 512  # Its products with small integers are exact in float32.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDING = 1.5 * 2**23  # Adding this and subtracting it again rounds a float32 to an integer.
_PREFETCH_LINES = 6


class Lines(NamedTuple):
    """The arguments of `activate_kernel`: `target = activation(source + residual)`."""

    lines: int
    length: int
    is_in_place: int
    source: Floats
    source_stride: int
    target: Floats
    residual: Floats  # Optional, and laid out as the target.
    stride: int
    limits: Floats  # The two bounds of a clamp.
    spare: Floats  # Room for one vector.


@kernel_family
def activate_kernel(kind: int, lanes: int) -> Callable[..., None]:
    """Compile the kernel for the activation `ACTIVATIONS[kind]`."""

    def activate(header: Pointer[int]) -> None:
        job = read_record(header, Lines)
        low, high = broadcast(job.limits[0], lanes), broadcast(job.limits[1], lanes)
        whole, has_residual = job.length - job.length % lanes, is_given(job.residual)
        # The last vector may overlap the one before, unless that would activate results again.
        overlaps = whole > 0 and not job.is_in_place
        end, ahead = job.length if overlaps else whole, _PREFETCH_LINES * job.stride
        for line in range(job.lines):
            source = advance(job.source, line * job.source_stride)
            target = advance(job.target, line * job.stride)
            residual = advance(job.residual, line * job.stride)
            for start in range(0, end, lanes):
                keep_rolled()
                at = min(start, end - lanes)
                x = load(source, at, lanes)
                prefetch(target, at + ahead)
                if has_residual:
                    prefetch(residual, at + ahead)
                    x = add(x, load(residual, at, lanes))
                store(target, at, _apply(x, low, high, kind, lanes))
            if end < job.length:
                for at in range(end, job.length):
                    keep_rolled()
                    job.spare[at - end] = source[at] + residual[at] if has_residual else source[at]
                store(job.spare, 0, _apply(load(job.spare, 0, lanes), low, high, kind, lanes))
                for at in range(end, job.length):
                    keep_rolled()
                    target[at] = job.spare[at - end]

    return activate


@inlined
def _apply(x: Vector, low: Vector, high: Vector, kind: int, lanes: int) -> Vector:
    if kind == _CLAMP:
        return _clamp(x, low, high)
    if kind == _HARDSWISH:
        gate = multiply_add(x, broadcast(1 / 6, lanes), broadcast(0.5, lanes))
        return multiply(x, _clamp(gate, broadcast(0.0, lanes), broadcast(1.0, lanes)))
    if kind == _GELU:
        return multiply(x, _normal_cdf(x, lanes))
    # The rest are x * sigmoid(slope * x), since (1 + tanh(u)) / 2 is sigmoid(2 * u).
    minus_slope = broadcast(-1.0, lanes)
    if kind == _GELU_TANH:
        cubic = broadcast(-0.044715 * _TANH_SCALE, lanes)
        minus_slope = multiply_add(multiply(x, x), cubic, broadcast(-_TANH_SCALE, lanes))
    return divide(x, add(broadcast(1.0, lanes), _exp(multiply(x, minus_slope), lanes)))


@inlined
def _clamp(x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN stays NaN, as in torch."""
    x = where_less(x, low, low, x)
    return where_less(high, x, high, x)


@inlined
def _normal_cdf(x: Vector, lanes: int) -> Vector:
    zero, half, one = broadcast(0.0, lanes), broadcast(0.5, lanes), broadcast(1.0, lanes)
    minus_half = broadcast(-0.5, lanes)
    scale = _ERF_SCALE * _SQRT_HALF
    signed = where_less(x, zero, broadcast(-scale, lanes), broadcast(scale, lanes))
    tail = _polynomial(divide(one, multiply_add(x, signed, one)), _ERF_TERMS, lanes)
    gauss = _exp(multiply(multiply(x, x), minus_half), lanes)
    erf = multiply_add(multiply(tail, broadcast(-1.0, lanes)), gauss, one)
    return multiply_add(erf, where_less(x, zero, minus_half, half), half)


@inlined
def _exp(x: Vector, lanes: int) -> Vector:
    """Compute 2**n * exp(rest). Callers add it to 1, so it stops at exp(-40), above denormals."""
    x = _clamp(x, broadcast(-40.0, lanes), broadcast(89.0, lanes))
    n = multiply_add(x, broadcast(_LOG2_E, lanes), broadcast(_ROUNDING, lanes))
    n = add(n, broadcast(-_ROUNDING, lanes))
    rest = multiply_add(n, broadcast(-_LN2_HIGH, lanes), x)
    rest = multiply_add(n, broadcast(-_LN2_LOW, lanes), rest)
    return multiply(_polynomial(rest, _EXP_TERMS, lanes), power_of_two(n))


@inlined
def _polynomial(x: Vector, terms: tuple[float, ...], lanes: int) -> Vector:
    result = broadcast(terms[0], lanes)
    for index in range(1, len(terms)):
        result = multiply_add(result, x, broadcast(terms[index], lanes))
    return result
