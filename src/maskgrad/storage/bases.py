"""How a task file recognises its base: by the frozen values, which it does not hold.

Each parameter has a checksum, which notices any change. A base that was cast or pruned afterwards
is still the same one, so there a few rounded values are compared instead.
"""

import json
import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import bytes_of, local, whole
from maskgrad.core.masks import MaskState, is_empty
from maskgrad.core.selection import ParamRef
from maskgrad.storage.pieces import split

_SAMPLES = 12
# Wider than the rounding to three digits and to bfloat16 together.
_TOLERANCE = 0.02
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Fingerprint(NamedTuple):
    """Of one parameter's frozen values. A sample is 0 where the element is not frozen."""

    dtype: str
    checksum: int
    samples: list[float]


def fingerprint(ref: ParamRef, masks: MaskState) -> Fingerprint | None:
    """Of the elements that `masks` freeze; None if there are none, or they cannot be read."""
    values = local(ref.parameter)
    is_plain = values.layout == torch.strided and not _torch.is_wrapper(values)
    if not (ref.is_maskable and is_plain and _torch.has_values(values) and ref.parameter.numel()):
        return None
    if masks.requires_grad and is_empty(masks.frozen):
        return None
    weight, checksum = whole(ref.weight().detach()), 0

    def frozen_part(values: Tensor, frozen: Tensor, pruned: Tensor) -> Tensor:
        others = pruned | ~frozen if masks.requires_grad else pruned
        return values.cpu().clone() if is_empty(others) else values.cpu().where(~others.cpu(), 0)

    for parts in split(weight, masks.frozen, masks.pruned):
        checksum = zlib.crc32(bytes_of(frozen_part(*parts).resolve_conj()), checksum)
    sampled = frozen_part(*map(_sampled, (weight, masks.frozen, masks.pruned)))
    numbers = (number.real for number in sampled.tolist())
    samples = [float(f"{number:.3g}") if math.isfinite(number) else 0.0 for number in numbers]
    return Fingerprint(str(weight.dtype).removeprefix("torch."), checksum, samples)


def is_same_base(saved: Fingerprint, own: Fingerprint, pruned_since: Tensor | None) -> bool | None:
    """Whether a parameter has the file's frozen values. None if only the samples say so."""
    if saved.dtype == own.dtype and (saved.checksum == own.checksum or pruned_since is None):
        return saved.checksum == own.checksum
    skipped = [False] * _SAMPLES if pruned_since is None else _sampled(pruned_since).tolist()
    agree = all(
        skip or math.isclose(theirs, ours, rel_tol=_TOLERANCE, abs_tol=1e-6)
        for theirs, ours, skip in zip(saved.samples, own.samples, skipped, strict=True)
    )
    return None if agree else False


def encode_base(base: dict[str, Fingerprint]) -> str:
    """As JSON, by the parameters' names."""
    return json.dumps(base, separators=(",", ":"))


def decode_base(text: str) -> dict[str, Fingerprint] | None:
    """Undo `encode_base`. None for a damaged record, which the file's checksum does not cover."""
    try:
        base = {
            name: Fingerprint(str(dtype), int(checksum), list(map(float, samples)))
            for name, (dtype, checksum, samples) in json.loads(text).items()
        }
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        return None
    return base if all(len(each.samples) == _SAMPLES for each in base.values()) else None


def _sampled(tensor: Tensor) -> Tensor:
    """Elements that are spread over the tensor, and follow neither its rows nor its columns."""
    tensor = torch.atleast_1d(tensor)
    places = [int(step * _GOLDEN_RATIO % 1 * tensor.numel()) for step in range(_SAMPLES)]
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
    axes = zip(strides, tensor.shape, strict=True)
    return tensor[tuple([place // stride % size for place in places] for stride, size in axes)]
