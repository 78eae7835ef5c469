"""Computing a weight when its module reads it: once for each forward pass."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.computed.read_only import read_only
from maskgrad.core.computed.transforms import Forward, compute, stored_parameter, transforms_of
from maskgrad.core.computed.visitors import refused_trace, traced_as_leaf
from maskgrad.layer_types import WeightType


def computing_forward(plain_forward: Forward, entries: dict[str, WeightType]) -> Forward:
    """A `forward` that computes the weights first, or takes a transform's shortcut.

    `entries` has the weights whose product `plain_forward` is known to compute.
    """

    @functools.wraps(plain_forward)
    def forward(module: nn.Module, /, *arguments: object, **keywords: object) -> object:
        if _torch.is_symbolically_traced():
            return traced_as_leaf(module, arguments, keywords)
        weights: dict[str, tuple[Tensor, int]] = {}
        run = plain_forward
        first: tuple[object, ...] = ()
        for name, transforms in transforms_of(module).items():
            transforms[0].check_call((module, name))
            is_simple = len(transforms) == 1 and name in entries
            shortcut = transforms[0].shortcut(entries[name]) if is_simple else None
            if shortcut is None:
                weights[name] = compute(module, name), len(transforms)
            else:
                run, first = shortcut, (name, entries[name])
        if not weights:
            return run(*first, module, *arguments, **keywords)
        return call_with(module, weights, lambda: run(*first, module, *arguments, **keywords))

    return forward


def call_with(
    module: nn.Module, weights: dict[str, tuple[Tensor, int]], run: Callable[[], object]
) -> object:
    """`run()`, during which the module reads these weights, as `state.Call` keeps them."""
    outer = state.thread.calls.innermost
    call = state.Call(module, outer, _context())
    call.weights = {**outer.weights, **weights} if outer and outer.module is module else weights
    _torch.with_side_effects(_enter, call)
    try:
        return run()
    finally:
        _torch.with_side_effects(_enter, outer)


def _context() -> object:
    # A function of its own, which Dynamo may compile alone, as it does inside a recurrent layer.
    return None if torch.compiler.is_compiling() else _torch.autograd_context()


def _enter(call: state.Call | None) -> None:
    state.thread.calls.innermost = call


def weight_property(name: str) -> property:
    """`module.<name>`: the weight of the call under way, or else a new, read-only one."""

    def read(module: nn.Module) -> object:
        if name not in transforms_of(module):
            return stored_parameter(module, name)
        call = state.thread.calls.innermost
        while call is not None and call.module is not module:
            call = call.outer
        compiling = torch.compiler.is_compiling()
        # A checkpoint that began inside this call is recomputed without it, so it draws its own.
        if call and name in call.weights and (compiling or call.context == _context()):
            weight, applied = call.weights[name]
            for transform in transforms_of(module)[name][applied:]:
                weight = transform((module, name), weight)
            return weight
        if _torch.is_symbolically_traced():
            raise refused_trace(module)
        if not compiling and _torch.wants_stored_parameter(sys._getframe(1)):
            return _torch.own_parameters(module).get(name, stored_parameter(module, name))
        transforms_of(module)[name][0].check_call((module, name))
        if compiling:
            return compute(module, name)
        if _torch.is_stock_attention_pass(reader := sys._getframe(1)):
            first, *others = transforms_of(module)[name]
            return compute(module, name) if others else first.stand_in((module, name), reader)
        try:
            return read_only(compute(module, name), (module, name))
        except AttributeError as error:
            # Python would pass this to Module.__getattr__, which returns the stored parameter.
            raise RuntimeError(f"Computing {type(module).__name__}.{name} failed.") from error

    return property(read)
