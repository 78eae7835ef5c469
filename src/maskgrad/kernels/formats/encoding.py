"""The two forms of a pattern's data, positions and bitmap, and the checks on them."""

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.formats import bits


def encode(positions: Tensor, rows: int, columns: int) -> Tensor:
    """Encode checked positions in the smaller form, as a new tensor."""
    dtype = storage_dtype(len(positions), rows, columns)
    if dtype == torch.uint8:
        return bits.pack_positions(positions, rows, columns)
    return positions.to(dtype, copy=True)


def position_dtype(rows: int, columns: int) -> torch.dtype:
    """The narrowest dtype that torch indexes with and that holds a matrix's flat positions."""
    return torch.int32 if rows * columns < 2**31 else torch.int64


def storage_dtype(entries: int, rows: int, columns: int) -> torch.dtype:
    """The dtype of the smaller form."""
    index = position_dtype(rows, columns)
    return torch.uint8 if rows * bits.row_bytes(columns) < entries * index.itemsize else index


def check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    """Raise if an operand's shape does not fit the pattern."""
    if tensor.shape != expected:
        raise MaskError(
            f"{name} has shape {tuple(tensor.shape)}, but the pattern needs {tuple(expected)}. "
            "Pass a tensor of that shape."
        )


def check_data(data: Tensor, rows: int, columns: int, name: str) -> int:
    """Return the number of entries in either form of `data`, or raise if it is damaged."""
    if not isinstance(data, Tensor) or data.dtype != torch.uint8:
        check_positions(data, rows, columns, name)
        return len(data)
    _check_sizes(rows, columns, name)
    width = bits.row_bytes(columns)
    if data.layout != torch.strided or data.is_meta:
        problem = "is a sparse or meta tensor"
    elif data.shape != (rows * width,):
        problem = f"has shape {tuple(data.shape)}"
    elif columns % 8 and bool((data[width - 1 :: width] >> columns % 8).any()):
        problem = "has bits set beyond the last column"
    else:
        return int(bits.count_by_row(data, rows, columns).sum())
    raise MaskError(
        f"{name} {problem}, but a pattern of shape ({rows}, {columns}) needs a 1-D bitmap with "
        f"{width} bytes for each row. Build the pattern again, or load an undamaged checkpoint."
    )


def check_positions(positions: Tensor, rows: int, columns: int, name: str) -> None:
    """Raise unless the positions are sorted, distinct and in range, as the kernels assume."""
    _check_sizes(rows, columns, name)
    size = rows * columns
    if not isinstance(positions, Tensor):
        problem = f"is a {type(positions).__name__}"
    elif positions.dtype not in (torch.int32, torch.int64):
        problem = f"has dtype {positions.dtype}"
    elif positions.layout != torch.strided or positions.is_meta:
        problem = "is a sparse or meta tensor"
    elif positions.dim() != 1:
        problem = f"has shape {tuple(positions.shape)}"
    elif not bool((positions[1:] > positions[:-1]).all()):
        problem = "is not sorted, or repeats a position"
    elif len(positions) and not 0 <= int(positions[0]) <= int(positions[-1]) < size:
        problem = f"runs from {int(positions[0])} to {int(positions[-1])}"
    else:
        return
    raise MaskError(
        f"{name} {problem}, but a pattern of shape ({rows}, {columns}) needs a 1-D int64 tensor "
        f"of increasing flat positions from 0 to {size - 1}. Build the pattern again, or load an "
        "undamaged checkpoint."
    )


def _check_sizes(rows: int, columns: int, name: str) -> None:
    if min(rows, columns) < 0 or rows * columns >= 2**63:
        raise MaskError(
            f"{name}: a pattern cannot have shape ({rows}, {columns}). Use sizes that are not "
            "negative, with a product below 2**63."
        )
