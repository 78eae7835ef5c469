"""Safetensors files whose tensors are never all in memory, which that library does not offer."""

import functools
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.storage.pieces import split

_LENGTH_BYTES = 8


class Stream(NamedTuple):
    """A tensor that is made only while it is written: `pieces()` are its elements, row-major."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> "Stream":
        """Wrap a tensor that is already in memory."""
        return cls(tensor.dtype, tuple(tensor.shape), lambda: (part for (part,) in split(tensor)))

    def stored(self) -> "Stream":
        """As a file holds it: on the CPU, with a last axis for the parts of complex numbers."""

        def pieces() -> Iterator[Tensor]:
            for piece in self.pieces():
                # A copy, since writes cannot be watched in memory that NumPy has seen.
                piece = piece.to("cpu", copy=True).resolve_conj().resolve_neg()
                yield torch.view_as_real(piece) if piece.is_complex() else piece

        if self.dtype.is_complex:
            return Stream(self.dtype.to_real(), (*self.shape, 2), pieces)
        return Stream(self.dtype, self.shape, pieces)

    def joined(self) -> Tensor:
        """Concatenate the pieces into a new tensor."""
        flat = [piece.flatten() for piece in self.pieces()]
        return torch.cat(flat).view(self.shape)


def layout(
    metadata: Mapping[str, str], tensors: Mapping[str, Stream]
) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where each tensor starts. A KeyError names a dtype that it lacks."""
    table: dict[str, object] = {"__metadata__": metadata}
    starts, end = {}, 0
    # The widest first, so that each is aligned.
    for key in sorted(tensors, key=lambda key: (-tensors[key].dtype.itemsize, key)):
        dtype, shape, _ = tensors[key]
        starts[key], end = end, end + math.prod(shape) * dtype.itemsize
        table[key] = {"dtype": _name_of(dtype), "shape": shape, "data_offsets": [starts[key], end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {key: len(header) + start for key, start in starts.items()}


def releasable(
    path: Path, tensors: dict[str, Tensor]
) -> tuple[dict[str, Tensor], Callable[[], None] | None]:
    """The same tensors, and a function that takes the pages read so far out of the process.

    `tensors` are all those of the file, as safetensors has checked and mapped them.
    """
    if not hasattr(mmap, "MADV_DONTNEED"):
        return tensors, None
    with path.open("rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        size = start + sum(tensor.nbytes for tensor in tensors.values())
        is_same = size == os.fstat(file.fileno()).st_size
        table = json.loads(file.read(start - _LENGTH_BYTES)) if is_same else {}
        if not (is_same and tensors.keys() <= table.keys()):
            return tensors, None  # Another file has taken its place meanwhile.
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    mapped = dict(tensors)
    for key, tensor in tensors.items():
        offset = start + table[key]["data_offsets"][0]
        if tensor.numel() and offset % tensor.itemsize == 0:
            flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
            mapped[key] = flat.view(tensor.shape)
    return mapped, functools.partial(pages.madvise, mmap.MADV_DONTNEED)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    """Safetensors' name for a dtype, found by having it write an empty tensor."""
    from safetensors.torch import save

    sample = save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    entry = json.loads(sample[_LENGTH_BYTES : -dtype.itemsize])["x"]
    if entry["shape"] != [1]:
        raise KeyError(dtype)
    return str(entry["dtype"])
