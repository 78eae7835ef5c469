"""Kernels that go through the matrix row by row, for one sample or a nearly full pattern."""

from maskgrad.kernels.cpu.rowwise import bitmap, bitmap_batches, bitmap_sample, indexed_sample

__all__ = ["bitmap", "bitmap_batches", "bitmap_sample", "indexed_sample"]
