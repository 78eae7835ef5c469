"""Finds the codes of names that have been seen before, a whole column at a time."""

import numpy as np

from maskgrad.connections.edges import AxisBuilder
from maskgrad.connections.files.blocks import Cells

_SLOTS_PER_NAME = 32
_MOST_SLOT_BITS = 24
# 2**64 divided by the golden ratio, which spreads similar words over the high bits.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class NameCache:
    """A direct-mapped cache in front of an `AxisBuilder`, whose dict needs a string per cell.

    A hit is confirmed byte for byte, so a collision costs time and nothing else.
    """

    def __init__(self, builder: AxisBuilder) -> None:
        self._builder = builder
        self._slots = np.zeros(2, np.int32)
        # The bytes of each code. Those of a code not cached yet are no UTF-8, and match nothing.
        self._words = np.full((1, 1), ~np.uint64(0))

    def codes(self, cells: Cells) -> np.ndarray:
        """What `AxisBuilder.codes` gives for the cells' strings."""
        words = cells.words()
        if words is None:
            return self._builder.codes(cells.strings())
        self._reserve(1, words.shape[1])
        codes = self._slots.take(self._slots_of(words))
        cached = self._words.take(codes, axis=0)
        # A row of words always ends in a zero byte, so a longer cached name cannot equal it.
        missed = cached[:, 0] != words[:, 0]
        for column in range(1, words.shape[1]):
            missed |= cached[:, column] != words[:, column]
        if len(rows := missed.nonzero()[0]):
            codes[rows] = self._builder.codes(cells.take(rows).strings())
            self._store(codes[rows], words[rows])
        return codes

    def _store(self, codes: np.ndarray, words: np.ndarray) -> None:
        self._reserve(int(codes.max()) + 1, words.shape[1])
        self._words[codes] = np.pad(words, ((0, 0), (0, self._words.shape[1] - words.shape[1])))
        self._slots[self._slots_of(words)] = codes

    def _reserve(self, count: int, width: int) -> None:
        old_count, old_width = self._words.shape
        if width > old_width:
            self._words = np.pad(self._words, ((0, 0), (0, width - old_width)))
        if count > old_count:
            unused = np.full((2 * count - old_count, self._words.shape[1]), ~np.uint64(0))
            self._words = np.concatenate([self._words, unused])
            bits = min((count * _SLOTS_PER_NAME).bit_length(), _MOST_SLOT_BITS)
            self._slots = np.zeros(1 << bits, np.int32)
            self._slots[self._slots_of(self._words[:old_count])] = np.arange(old_count)

    def _slots_of(self, words: np.ndarray) -> np.ndarray:
        # From the last word to the first, so that zeros at the end make no difference.
        hashes = np.zeros(len(words), np.uint64)
        for word in words.T[::-1]:
            hashes ^= word
            hashes *= _SPREAD
            hashes ^= hashes >> np.uint64(32)
        hashes *= _SPREAD
        return (hashes >> np.uint64(65 - len(self._slots).bit_length())).view(np.int64)
