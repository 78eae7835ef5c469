"""Registers a function as a differentiable torch operator, with a short cut for eager calls."""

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
    """What autograd carries from an operator's forward pass to its backward pass; a type only."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]  # Tensors, and None for those that were not needed.
    sizes: tuple[int, ...]
    save_for_backward: Callable[..., None]  # It takes None too.


def define_operator(
    compute: Callable[..., Output],
    *,
    fake: Callable[..., Output],
    save: Callable[..., None],
    backward: Callable[..., tuple[Tensor | None, ...]],
    eager: Callable[..., Output] | None = None,
) -> Callable[..., Output]:
    """Make `torch.ops.maskgrad.<name of compute>`, and return the fastest way to call it.

    Its tensors come before its other arguments. The names and signatures of operators are part of
    the format of exported programs. `eager` stands in for `compute` when nothing records the call.
    """
    name, direct = compute.__name__, eager or compute
    schema = _define(compute, "CompositeExplicitAutograd")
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


def eager_function(
    name: str, forward: Callable[..., Output], backward: Callable[..., tuple[Tensor | None, ...]]
) -> Callable[..., Output]:
    """The `apply` of an `autograd.Function`, for ordinary tensors only."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` only adds the handling of `torch.func`, which takes microseconds.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def define_alias(compute: Callable[..., object]) -> None:
    """Make an operator that only calls others, and so has their derivatives."""
    _define(compute, "CompositeImplicitAutograd")


def _define(compute: Callable[..., object], dispatch_key: str) -> str:
    schema = torch.library.infer_schema(compute, mutates_args=())
    _LIBRARY.define(compute.__name__ + schema)
    _LIBRARY.impl(compute.__name__, compute, dispatch_key)
    return schema
