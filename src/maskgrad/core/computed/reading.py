"""Computing a weight when its module reads it: once for each forward pass."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.computed.read_only import read_only
from maskgrad.core.computed.symbolic_tracing import refused_trace, traced_as_leaf
from maskgrad.core.computed.transforms import Forward, compute, stored_parameter, transforms_of
from maskgrad.layer_types import WeightType

Result = TypeVar("Result")


def computing_forward(parent: type[nn.Module], entries: dict[str, WeightType]) -> Forward:
    """A `forward` that computes the weights and calls that of `parent`, or takes a shortcut.

    `entries` has the weights whose product the layer's present `forward` is known to compute.
    """
    known = {name: entry.layer.forward for name, entry in entries.items()}

    @functools.wraps(parent.forward)
    def forward(module: nn.Module, /, *arguments: object, **keywords: object) -> object:
        if _torch.is_symbolically_traced():
            return traced_as_leaf(module, arguments, keywords)
        weights: dict[str, tuple[Tensor, int]] = {}
        run = parent.forward
        first: tuple[object, ...] = ()
        for name, transforms in transforms_of(module).items():
            transforms[0].check_call((module, name))
            # Somebody may have replaced the layer's `forward` since this one was made.
            is_known = name in known and entries[name].layer.forward is known[name]
            is_simple = is_known and len(transforms) == 1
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
    module: nn.Module, weights: dict[str, tuple[Tensor, int]], run: Callable[[], Result]
) -> Result:
    """Call `run`, during which `module.<name>` returns the given weights on this thread.

    Each weight comes with the number of transforms that went into it.
    """
    outer = state.thread.calls.innermost
    call = state.Call(module, outer, _context())
    call.weights = {**outer.weights, **weights} if outer and outer.module is module else weights
    _torch.with_side_effects(_enter, call)
    try:
        return run()
    finally:
        _torch.with_side_effects(_enter, outer)


def call_with_stored(module: nn.Module, run: Callable[[], Result]) -> Result:
    """Call `run`, during which `module.<name>` returns the stored parameter and computes nothing.

    This is for code that replaces parameters, and looks the old ones up as attributes.
    """
    table = _torch.own_parameters(module)
    weights: dict[str, tuple[Tensor, int]] = {
        name: (stored, len(transforms))
        for name, transforms in transforms_of(module).items()
        if (stored := table.get(name, table.get(transforms[0].stored_name(name)))) is not None
    }
    return call_with(module, weights, run)


def _context() -> object:
    # A separate function, so that Dynamo can compile it alone, as it does inside a recurrent layer.
    return None if torch.compiler.is_compiling() else _torch.autograd_context()


def _enter(call: state.Call | None) -> None:
    state.thread.calls.innermost = call


def weight_property(name: str) -> property:
    """`module.<name>`: the weight of the forward pass under way, or else a new, read-only one."""

    def read(module: nn.Module) -> object:
        if name not in transforms_of(module):
            return stored_parameter(module, name)
        call = state.thread.calls.innermost
        while call is not None and call.module is not module:
            call = call.outer
        compiling = torch.compiler.is_compiling()
        # A checkpoint that began inside this call is recomputed without it, so it computes its own.
        if call and name in call.weights and (compiling or call.context == _context()):
            weight, applied = call.weights[name]
            for transform in transforms_of(module)[name][applied:]:
                weight = transform((module, name), weight)
            return weight
        if _torch.is_symbolically_traced():
            raise refused_trace(module)
        transforms_of(module)[name][0].check_call((module, name))
        if compiling:
            return compute(module, name)
        stored = _torch.own_parameters(module).get(name)
        if stored is not None and stored.is_meta:
            return stored  # It has no values to compute with, as while it is offloaded.
        try:
            return read_only(compute(module, name), (module, name))
        except AttributeError as error:
            # Python would pass this to Module.__getattr__, which returns the stored parameter.
            raise RuntimeError(f"Computing {type(module).__name__}.{name} failed.") from error

    return property(read)
