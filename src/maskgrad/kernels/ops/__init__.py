"""The operators `torch.ops.maskgrad.*` and their derivatives.

Exported programs store the operators' names and schemas, so neither can change.
"""

from maskgrad.kernels.ops.derivatives import SMALL_PRODUCT
from maskgrad.kernels.ops.entries import ROW_LOOKUP, TO_DENSE
from maskgrad.kernels.ops.patched import PATCHED_CONVOLUTION, PATCHED_LINEAR, write_values
from maskgrad.kernels.ops.products import SPARSE_CONVOLUTION, SPARSE_LINEAR
from maskgrad.kernels.ops.registration import is_exporting_onnx
from maskgrad.kernels.ops.repeats import CheckedOperands, remember_operands

__all__ = [
    "PATCHED_CONVOLUTION",
    "PATCHED_LINEAR",
    "ROW_LOOKUP",
    "SMALL_PRODUCT",
    "SPARSE_CONVOLUTION",
    "SPARSE_LINEAR",
    "TO_DENSE",
    "CheckedOperands",
    "is_exporting_onnx",
    "remember_operands",
    "write_values",
]
