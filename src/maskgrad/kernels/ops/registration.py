"""Registers a function as a differentiable torch operator, with a fast path for eager calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from maskgrad._torch import may_skip_dispatcher

# `torch.library.custom_op` would import the compiler on its first call, which takes over a second.
_LIBRARY = torch.library.Library("maskgrad", "FRAGMENT")

Output = TypeVar("Output")


class Context(FunctionCtx):
    """The type of autograd's `ctx`, for annotations only."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]  # Tensors, and None for those that were not needed.
    sizes: tuple[Any, ...]  # The arguments that are not tensors.
    save_for_backward: Callable[..., None]  # It takes None too.


def define_operator(
    compute: Callable[..., Output],
    *,
    fake: Callable[..., Output],
    save: Callable[..., None],
    backward: Callable[..., tuple[Tensor | None, ...]],
    eager: Callable[..., Output] | None = None,
) -> Callable[..., Output]:
    """Register `torch.ops.maskgrad.<name of compute>`, and return a function that calls it.

    Tensors must come before the other arguments. When nothing traces the call, the function skips
    the dispatcher, and runs `eager` in place of `compute` if that is given.
    """
    name, direct = compute.__name__, eager or compute
    schema = torch.library.infer_schema(compute, mutates_args=())
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.maskgrad, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)

    def forward(ctx: Context, *inputs: object) -> Output:
        output = direct(*inputs)
        save(ctx, inputs, output)
        return output

    apply = eager_function(f"Sparse{name.title().replace('_', '')}", forward, backward)
    tensors = sum("Tensor" in argument for argument in schema.split("->")[0].split(","))

    def call(*inputs: Any) -> Output:
        if not may_skip_dispatcher(*inputs[:tensors]):
            return operator(*inputs)
        return apply(*inputs) if torch.is_grad_enabled() else direct(*inputs)

    return call


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the call. ONNX has none of these operators."""
    return (
        torch.compiler.is_exporting() or torch.jit.is_tracing()
    ) and torch.onnx.is_in_onnx_export()


def eager_function(
    name: str, forward: Callable[..., Output], backward: Callable[..., tuple[Tensor | None, ...]]
) -> Callable[..., Output]:
    """Make an `autograd.Function` for ordinary tensors, and return its `apply`."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` only adds the handling of `torch.func`, which takes microseconds.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
