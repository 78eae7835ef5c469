"""Reads the user's inputs once, and sets some aside that no stage learns from."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from maskgrad.core.running import (
    ExampleInputs,
    as_arguments,
    copy_tensors,
    map_tensors,
    tensors_in,
)
from maskgrad.errors import MaskError

# Inputs past these limits are read only if recovery gets that far.
_MOST_BYTES, _MOST_BATCHES = 2**30, 4096
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 32
_LEAST_BATCHES = 3


class Batches:
    """The inputs, shuffled and split into three parts.

    Attributes:
        example: The first batch, as it was given.
        training: What the stages learn from.
        validation: What recovery chooses its best state on.
        test: What the report is measured on.
    """

    def __init__(self, inputs: Iterable[ExampleInputs]) -> None:
        is_iterable = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        if not is_iterable or isinstance(inputs, Tensor | Mapping | str):
            raise MaskError(
                f"inputs: got a {type(inputs).__name__}, expected an iterable of batches, such as "
                "a list or a DataLoader. Put one batch in a list, or split a tensor with .split()."
            )
        self._unread = itertools.starmap(_checked, enumerate(inputs))
        batches, size = [], 0
        for batch in self._unread:
            batches.append(batch)
            size += sum(tensor.nbytes for tensor in tensors_in(batch))
            if len(batches) >= _MOST_BATCHES or (size > _MOST_BYTES and len(batches) > 20):
                break
        if not batches:
            raise MaskError("inputs: is empty, expected batches. An iterator serves only once.")
        self.example = batches[0]
        if len(batches) < _LEAST_BATCHES:
            batches = [part for batch in batches for part in _split(batch)]
        if len(batches) < _LEAST_BATCHES:
            raise MaskError(
                f"inputs: has too few samples, expected at least {_LEAST_BATCHES} batches, because "
                "some are held out. Hundreds of samples are needed for a good result."
            )
        self._generator = torch.Generator().manual_seed(0)
        batches = self._shuffled(batches)
        held = min(math.ceil(_HELD_OUT_SHARE * len(batches)), _MOST_HELD_OUT)
        self.test, self.validation = batches[:held], batches[held : 2 * held]
        self.training = batches[2 * held :]

    def endless(self) -> Iterator[ExampleInputs]:
        """Yield the training batches, then any that were not read yet, then the former again."""
        # Backwards, since calibration has used the first ones.
        yield from reversed(self.training)
        yield from self._unread
        while True:
            yield from self._shuffled(self.training)

    def first(self, batches: list[ExampleInputs], examples: float) -> list[ExampleInputs]:
        """Return as many of `batches` as are about `examples` times the size of the example."""
        ends = itertools.accumulate(_size(batch) / _size(self.example) for batch in batches)
        return batches[: 1 + sum(end < examples for end in ends)]

    def _shuffled(self, batches: list[ExampleInputs]) -> list[ExampleInputs]:
        order = torch.randperm(len(batches), generator=self._generator, device="cpu")
        return [batches[number] for number in order.tolist()]


def _checked(number: int, batch: ExampleInputs) -> ExampleInputs:
    tensors = tensors_in(as_arguments(batch, f"inputs[{number}]"))
    if not any(tensor.numel() for tensor in tensors):
        raise MaskError(f"inputs[{number}]: is empty, expected a batch with at least one sample.")
    if any(tensor.isnan().any() for tensor in tensors if tensor.is_floating_point()):
        raise MaskError(f"inputs[{number}]: has NaN elements. Leave such samples out.")
    # Copied, because a loader may fill the same tensors for every batch.
    with torch.inference_mode(False), torch.no_grad():
        return copy_tensors(batch)


def _size(batch: ExampleInputs) -> int:
    return max(tensor.numel() for tensor in tensors_in(batch))


def _split(batch: ExampleInputs) -> list[ExampleInputs]:
    """Split a batch into smaller ones, if all its tensors agree on the number of samples."""
    counts = {len(tensor) if tensor.ndim > 1 else 0 for tensor in tensors_in(batch) if tensor.ndim}
    if len(counts - {0}) != 1:
        return [batch]
    count = max(counts)
    step = math.ceil(count / 10)

    def part(start: int) -> ExampleInputs:
        return map_tensors(
            lambda x: x[start : start + step] if x.shape[:1] == (count,) else x, batch
        )

    return [part(start) for start in range(0, count, step)]
