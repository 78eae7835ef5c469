"""Linear products with a sparse matrix, and look-ups of its rows."""

import torch
from torch import Tensor

from maskgrad._torch import is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels.ops import (
    PATCHED_LINEAR,
    ROW_LOOKUP,
    SMALL_PRODUCT,
    SPARSE_LINEAR,
    is_exporting_onnx,
    remember_operands,
    write_values,
)
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype


def linear(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None = None,
    *,
    transpose: bool = True,
) -> Tensor:
    """`x @ pattern.to_dense(values).T + bias`, for `x` with any leading dimensions.

    With `transpose=False` it is `x @ pattern.to_dense(values) + bias`.
    The result has the dtype of `x`, or autocast's. `values` and `bias` may have another, as with
    float32 values over a bf16 model, and their gradients are never rounded to that of `x`.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, linear
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> linear(torch.tensor([1.0, 10.0, 100.0]), torch.tensor([2.0, 3.0, 4.0]), pattern)
    tensor([ 20., 403.])
    """
    is_eager = transpose and not (torch.compiler.is_compiling() or is_transforming())
    if is_eager and (last := pattern.last_call) and last.matches(pattern.data, x, values, bias):
        batch = x if x.dim() == 2 else _as_matrix(x)
        y = last.linear(batch, values, bias, pattern.data)
        return y if batch is x else y.view(*x.shape[:-1], pattern.rows)
    outputs, inputs = pattern.shape if transpose else pattern.shape[::-1]
    batch, dtype = _as_batch("input", x, inputs), x.dtype
    if is_autocast(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        # The CPU computes in float32 anyway, so its input is not rounded first.
        batch = batch if x.is_cpu else batch.to(dtype)
    if is_exporting_onnx():
        weight = pattern.to_dense(values).to(batch.dtype)
        y = batch @ (weight.T if transpose else weight)
        y = y if bias is None else y + bias
    elif dtype.is_complex or values.is_complex() or is_transforming():
        y = _multiply_by_indexing(batch, values, bias, pattern, transpose)
    elif transpose:
        y = SPARSE_LINEAR.forward(batch, values, bias, pattern.data, outputs, inputs)
        if is_eager and type(y) is Tensor and 0 < y.shape[0] * len(pattern) <= SMALL_PRODUCT:
            pattern.last_call = remember_operands(pattern.data, outputs, inputs, x, values, bias)
    else:
        sizes = (*pattern.shape, pattern.entries)
        y = SPARSE_LINEAR.gradients(batch, None, values, pattern.data, *sizes)[0]
        y = y if bias is None else y + bias
    if y.dtype != dtype and not y.is_complex():
        y = y.to(dtype)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], outputs)


def _multiply_by_indexing(
    batch: Tensor, values: Tensor, bias: Tensor | None, pattern: Pattern, transpose: bool
) -> Tensor:
    """Compute the product by indexing, for complex numbers and under `torch.func`."""
    pattern.check_values(values)
    rows, columns = (axis.to(batch.device) for axis in pattern.coordinates())
    targets, sources = (rows, columns) if transpose else (columns, rows)
    terms, outputs = batch[:, sources] * values, pattern.rows if transpose else pattern.columns
    y = terms.new_zeros(batch.shape[0], outputs).index_add(1, targets, terms)
    return y if bias is None else y + bias


def sampled_product(x: Tensor, grad: Tensor, pattern: Pattern) -> Tensor:
    """The entries of `grad.T @ x.conj()` at the pattern: the gradient of `linear`'s values.

    The leading dimensions of `x` and `grad` are summed over. The result is at least float32.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, sampled_product
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> sampled_product(torch.tensor([1.0, 10.0, 100.0]), torch.tensor([2.0, 3.0]), pattern)
    tensor([ 20.,   3., 300.])
    """
    x = _as_batch("input", x, pattern.columns)
    grad = _as_batch("the output gradient", grad, pattern.rows)
    if x.is_complex() or grad.is_complex() or is_transforming():
        rows, columns = (axis.to(x.device) for axis in pattern.coordinates())
        return (grad[:, rows].to(working_dtype(grad.dtype)) * x[:, columns].conj()).sum(0)
    return SPARSE_LINEAR.gradients(grad, x, None, pattern.data, *pattern.shape, pattern.entries)[1]


def patched_product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Tensor,
    pattern: Pattern,
    *,
    transpose: bool,
) -> Tensor:
    """`x @ W.T + bias` if `transpose`, else `x @ W + bias`, where W is `matrix` with the values.

    `matrix` is contiguous.
    """
    if is_autocast(x):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    product = PATCHED_LINEAR.forward if transpose else PATCHED_LINEAR.transposed
    y = product(_as_matrix(x), values, bias, matrix, pattern.data, pattern.data, *pattern.shape)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def patch_(matrix: Tensor, pattern: Pattern, values: Tensor) -> Tensor:
    """Write `values` to the pattern's entries of the contiguous `matrix`, and return it."""
    return matrix if matrix.is_meta else write_values(matrix, values, pattern.data, *pattern.shape)


def lookup(ids: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
    """`pattern.to_dense(values)[ids]`, for `ids` of any shape.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, lookup
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> lookup(torch.tensor([1]), torch.tensor([2.0, 3.0, 4.0]), pattern)
    tensor([[3., 0., 4.]])
    """
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise MaskError(
            f"ids is of type {kind}, but rows are looked up by an int64 or int32 tensor. Convert "
            "it with torch.as_tensor(ids).long()."
        )
    if is_transforming() or is_exporting_onnx():
        return torch.nn.functional.embedding(ids, pattern.to_dense(values))
    return ROW_LOOKUP.forward(values, ids, pattern.data, pattern.rows, pattern.columns)


def _as_matrix(tensor: Tensor) -> Tensor:
    """Flatten the leading axes. `reshape` needs sizes, which a trace would record as constants."""
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def _as_batch(name: str, tensor: Tensor, features: int) -> Tensor:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise MaskError(
            f"{name} is a sparse or nested tensor, but a sparse layer needs a dense one. Convert "
            "it with .to_dense() or .to_padded_tensor(0)."
        )
    if not tensor.dim() or tensor.shape[-1] != features:
        raise MaskError(
            f"{name} has shape {tuple(tensor.shape)}, but the layer needs (..., {features}). Put "
            "the features on the last axis."
        )
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise MaskError(
            f"{name} has dtype {tensor.dtype}, but the layer needs floating point. Convert it with "
            ".float()."
        )
    return tensor if tensor.dim() == 2 else _as_matrix(tensor)
