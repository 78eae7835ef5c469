"""The tile kernels, which serve convolutions, and linear layers with more than one sample."""

from maskgrad.kernels.cpu.tiled import calls

__all__ = ["calls"]
