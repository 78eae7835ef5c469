"""`mg.at[...]`, and which elements an index covers, without a tensor of the indexed size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import EllipsisType
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from maskgrad.errors import MaskError

Shape: TypeAlias = tuple[int, ...]
_Part: TypeAlias = int | slice | EllipsisType | Tensor | None


class Index:
    """What `mg.at[...]` returns."""

    def __init__(self, key: object) -> None:
        self.key = key

    def __repr__(self) -> str:
        parts = self.key if isinstance(self.key, tuple) else (self.key,)
        return f"mg.at[{', '.join(map(_describe, parts))}]"

    def mask(self, shape: Shape, name: str) -> Tensor:
        """A bool tensor of `shape` that is True at the indexed elements. `name` is for errors."""
        mask = torch.zeros(shape, dtype=torch.bool, device="cpu")
        with self._explaining_errors(shape, name):
            mask[self._parts()] = True
        return mask

    def positions(self, shape: Shape, name: str) -> Tensor:
        """Flat row-major positions, arranged as `tensor[key]` arranges the elements."""
        with self._explaining_errors(shape, name):
            return _positions(self._parts(), shape)

    def covers(self, positions: Tensor, shape: Shape, name: str) -> Tensor:
        """Which of the flat `positions` the index selects, in memory proportional to them."""
        with self._explaining_errors(shape, name):
            covered = torch.ones_like(positions, dtype=torch.bool)
            narrowed = []
            axis = 0
            for part in _spell_out(self._parts(), len(shape)):
                if isinstance(part, slice):
                    # A slice is independent of the other axes: test it alone, then collapse it.
                    stride = math.prod(shape[axis + 1 :])
                    coordinates = positions // stride % shape[axis]
                    inside = torch.zeros(shape[axis], dtype=torch.bool, device="cpu")
                    inside[part] = True
                    covered &= inside[coordinates]
                    positions = positions - coordinates * stride
                    part = slice(0, 1)
                narrowed.append(part)
                axis += _axes_used(part)
            return covered & torch.isin(positions, _positions(tuple(narrowed), shape))

    def needed_shape(self, shape: Shape) -> Shape:
        """`shape` with size 1 along each axis that the index takes whole. It must fit `shape`."""
        sizes: list[int] = []
        for part in _spell_out(self._parts(), len(shape)):
            is_whole = isinstance(part, slice) and part == slice(None)
            sizes += [1] if is_whole else shape[len(sizes) : len(sizes) + _axes_used(part)]
        return tuple(sizes)

    def count(self, shape: Shape) -> int:
        """The size of `tensor[key]`. It must fit `shape`."""
        return torch.zeros((), dtype=torch.bool, device="cpu").expand(shape)[self._parts()].numel()

    def _parts(self) -> tuple[_Part, ...]:
        key = self.key
        # Torch reads a short list of sequences as one sequence per axis.
        per_axis = (list, tuple, slice, Tensor, np.ndarray)
        if isinstance(key, list) and len(key) < 32 and any(isinstance(p, per_axis) for p in key):
            key = tuple(key)
        return tuple(map(_as_part, key if isinstance(key, tuple) else (key,)))

    @contextmanager
    def _explaining_errors(self, shape: Shape, name: str) -> Iterator[None]:
        try:
            yield
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise MaskError(
                f"{name}: {self!r} does not index a tensor of shape {tuple(shape)} ({error}). "
                "Write inside mg.at[...] what you would write inside tensor[...]."
            ) from error


class _At:
    """Select elements by index: `mg.at[key]` is the elements of `tensor[key]`.

    >>> import maskgrad as mg
    >>> mg.at[-2:, 0]
    mg.at[-2:, 0]
    """

    def __getitem__(self, key: object) -> Index:
        return Index(key)

    def __repr__(self) -> str:
        return "mg.at"


at = _At()


def _describe(part: object) -> str:
    if isinstance(part, slice):
        bounds = (part.start, part.stop) + (() if part.step is None else (part.step,))
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(part, Tensor | np.ndarray):
        return f"<array of shape {tuple(part.shape)}>"
    if isinstance(part, list) and len(part) > 8:
        return f"<list of {len(part)}>"
    return "..." if part is Ellipsis else repr(part)


def _as_part(part: object) -> _Part:
    if isinstance(part, list | tuple | range | np.ndarray):
        array = np.array(part)
        if array.size == 0 or (array.dtype.kind in "iu" and array.dtype != np.uint8):
            array = array.astype(np.int64)
        return torch.from_numpy(array)
    # Torch refuses whatever is no index.
    return part.cpu() if isinstance(part, Tensor) else cast(_Part, part)


def _axes_used(part: object) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 1


def _spell_out(parts: tuple[_Part, ...], rank: int) -> tuple[_Part, ...]:
    """The same index with a slice for each axis that an ellipsis, written or not, stands for."""
    rest = (slice(None),) * (rank - sum(map(_axes_used, parts)))
    place = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    return parts[:place] + rest + parts[place + 1 :]


def _positions(parts: tuple[_Part, ...], shape: Shape) -> Tensor:
    positions = torch.zeros((), dtype=torch.int64, device="cpu").expand(shape)[parts]
    for axis, size in enumerate(shape):
        offsets = torch.arange(size, device="cpu") * math.prod(shape[axis + 1 :])
        offsets = offsets.view(size, *[1] * (len(shape) - axis - 1))
        positions = positions + offsets.expand(shape)[parts]
    return positions
