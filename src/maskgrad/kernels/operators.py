"""Registers a function as a differentiable torch operator, with a short cut for eager calls."""

from collections.abc import Callable
from typing import Any

import torch

from maskgrad._torch import may_skip_dispatcher

# `torch.library.custom_op` would import the compiler on its first call, which takes over a second.
_LIBRARY = torch.library.Library("maskgrad", "FRAGMENT")


def define_operator(
    compute: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """Make `torch.ops.maskgrad.<name of compute>`, and return the fastest way to call it.

    Its tensors come before its other arguments. The names and signatures of operators are part of
    the format of exported programs.
    """
    name = compute.__name__
    schema = torch.library.infer_schema(compute, mutates_args=())
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.maskgrad, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = compute(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(
        f"Sparse{name.title().replace('_', '')}", (torch.autograd.Function,), methods
    )

    tensors = sum("Tensor" in argument for argument in schema.split("->")[0].split(","))

    def call(*inputs: Any) -> Any:
        if not may_skip_dispatcher(*inputs[:tensors]):
            return operator(*inputs)
        return function.apply(*inputs) if torch.is_grad_enabled() else compute(*inputs)

    return call
