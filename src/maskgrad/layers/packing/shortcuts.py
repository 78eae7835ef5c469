"""Forward passes of packed layers that form neither the weight nor its dense gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import kernels
from maskgrad._torch import is_transforming
from maskgrad.core.stages import compute, stages_of, stored_parameter
from maskgrad.kernels.patched import patched_product
from maskgrad.kernels.products import is_autocast
from maskgrad.layers.packing.weight import PackedWeight


def shortcut_for(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Only for the stock functions: a subclass's own `forward` may do anything with the weight."""
    if forward is nn.Linear.forward:
        return _linear
    if forward is nn.Embedding.forward:
        return _embedding
    if forward.__qualname__ == "Conv1D.forward" and forward.__module__.startswith("transformers."):
        return _transposed_linear
    return None


def _parts(module: nn.Module) -> tuple[PackedWeight, Tensor]:
    stage: Any = stages_of(module)["weight"][0]
    stage.weight.sweep()
    return stage.weight, stored_parameter(module, "weight")


def _has_kernel(packed: PackedWeight, x: Tensor, axis: int) -> bool:
    """Whatever is unusual or wrong goes to torch, which handles it or raises its usual error."""
    if x.is_nested or x.layout != torch.strided or x.is_complex() or is_transforming():
        return False
    if packed.has_frozen and torch.compiler.is_exporting():
        # An exported program should not write to its constants.
        return False
    fits = len(packed.shape) == 2 and x.dim() > 0 and x.shape[-1] == packed.shape[axis]
    return fits and (x.dtype == packed.base.dtype or is_autocast(x))


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    packed, values = _parts(module)
    if not _has_kernel(packed, input, 1):
        return nn.functional.linear(input, compute(module, "weight"), module.bias)
    if not packed.has_frozen:
        return kernels.linear(input, values, packed.pattern, module.bias)
    fixed = (packed.base, packed.places, packed.pattern)
    return patched_product(input, values, module.bias, *fixed, transpose=True)


def _transposed_linear(module: Any, x: Tensor) -> Tensor:
    packed, values = _parts(module)
    if not _has_kernel(packed, x, 0):
        return nn.functional.linear(x, compute(module, "weight").T, module.bias)
    if packed.transposed:
        pattern, order = packed.transposed
        return kernels.linear(x, values.index_select(0, order), pattern, module.bias)
    fixed = (packed.base, packed.places, packed.pattern)
    return patched_product(x, values, module.bias, *fixed, transpose=False)


def _embedding(module: nn.Embedding, input: Tensor) -> Tensor:
    if module.max_norm is not None or module.scale_grad_by_freq:
        options = (module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq)
        return nn.functional.embedding(input, compute(module, "weight"), *options)
    packed, values = _parts(module)
    frozen = nn.functional.embedding(input, packed.base) if packed.has_frozen else None
    rows = kernels.lookup(input, values, packed.pattern).to(packed.base.dtype)
    if frozen is not None:
        ones = frozen.new_ones(()).expand(values.shape)
        rows = torch.where(kernels.lookup(input, ones, packed.pattern) != 0, rows, frozen)
    if module.padding_idx is not None:
        rows = torch.where((input == module.padding_idx).unsqueeze(-1), rows.detach(), rows)
    return rows
