"""Bounds the memory of the activations that autograd saves for a backward pass.

Activation checkpointing would run a block twice, which is wrong for one that adds to a cache.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

import torch
from torch import Tensor, nn

from maskgrad import _torch

Saved: TypeAlias = Callable[[], Tensor]
Save: TypeAlias = Callable[[Tensor], Saved]

_MEMORY_BYTES = 2**30


@contextmanager
def offloading() -> Iterator[Save]:
    """Around a forward and a backward pass, moves activations past a gigabyte to temporary files.

    It yields the function that it saves them with, for tensors that autograd does not know of.
    """
    numbers, held = itertools.count(), 0

    def save(x: Tensor) -> Saved:
        nonlocal held
        is_weight = isinstance(x, nn.Parameter) or isinstance(_torch.view_base(x), nn.Parameter)
        x = x.detach()
        stays = is_weight or x.layout is not torch.strided or x.is_nested
        if stays or (held := held + x.nbytes) <= _MEMORY_BYTES:
            return lambda: x
        torch.save(x, path := Path(folder, str(next(numbers))))
        return partial(torch.load, path, weights_only=True)

    with (
        TemporaryDirectory(prefix="maskgrad-") as folder,
        torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved()),
    ):
        yield save
