"""Keeping exactly the highest scores."""

import numpy as np
import torch
from torch import Tensor

from maskgrad import _torch


def highest(scores: Tensor, count: Tensor) -> Tensor:
    """A mask of the `count` highest scores; the lower flat index wins a tie.

    `count` is a tensor so that changing it neither recompiles a graph nor waits for a device.
    """
    flat = scores.detach().flatten()
    if torch.compiler.is_compiling() or not _is_plain_cpu(flat):
        order = flat.sort(descending=True, stable=True).indices
        ranks = torch.arange(flat.numel(), device=flat.device)
        kept = torch.zeros_like(flat, dtype=torch.bool).scatter(0, order, ranks < count)
        return kept.view(scores.shape)
    # A partition takes linear time, and NumPy's is vectorised.
    values, wanted = flat.to(torch.promote_types(flat.dtype, torch.float32)).numpy(), int(count)
    if wanted == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    threshold = np.partition(values, -wanted)[-wanted]
    mask = values >= threshold
    if (surplus := np.count_nonzero(mask) - wanted) > 0:
        mask[np.flatnonzero(values == threshold)[-surplus:]] = False
    return torch.from_numpy(mask).view(scores.shape)


def _is_plain_cpu(tensor: Tensor) -> bool:
    traced = torch.jit.is_tracing() or _torch.is_batched(tensor)
    return type(tensor) is Tensor and tensor.is_cpu and not traced
