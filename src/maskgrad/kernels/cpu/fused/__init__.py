"""Kernels for inference: a product with a constant weight, a residual sum and an activation."""

from maskgrad.kernels.cpu.fused.calls import TiledProduct
from maskgrad.kernels.cpu.fused.pooling import max_pool

__all__ = ["TiledProduct", "max_pool"]
