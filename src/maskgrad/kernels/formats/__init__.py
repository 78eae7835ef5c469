"""How a pattern is stored, and the index arrays that the back ends derive from it."""

from maskgrad.kernels.formats import bits
from maskgrad.kernels.formats.compressed import CompressedRows, compressed_rows, from_data
from maskgrad.kernels.formats.encoding import (
    check_data,
    check_positions,
    check_shape,
    encode,
    storage_dtype,
)

__all__ = [
    "CompressedRows",
    "bits",
    "check_data",
    "check_positions",
    "check_shape",
    "compressed_rows",
    "encode",
    "from_data",
    "storage_dtype",
]
