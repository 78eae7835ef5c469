"""Starting released elements afresh, in whichever optimizer holds them."""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import local
from maskgrad.core.masks.optimizers.optimizer_state import parameters_of, reset_elements
from maskgrad.core.masks.tensors import coding


class _Release(NamedTuple):
    """Elements that wait for their optimizer's first step, and the parameter's last write then."""

    coding: str
    code: Tensor
    stamp: tuple[int, int]


# By a parameter's memory and id, since a weak reference to the tensor breaks `swap_tensors`.
_waiting: WeakKeyDictionary[torch.UntypedStorage, dict[int, _Release]] = WeakKeyDictionary()


def waiting_elements(parameter: Tensor) -> Tensor | None:
    """The released elements that no optimizer has been told of.

    A write since then cancels them: a checkpoint brings the optimizer state for its weights.
    """
    if not (_waiting and _has_memory(parameter)):
        return None
    release = _waiting.get(local(parameter).untyped_storage(), {}).get(id(parameter))
    if release is None or release.stamp != _torch.write_stamp(local(parameter)):
        return None
    return coding.decode_mask(release.coding, release.code, tuple(parameter.shape), "released")


def reset_released(released: Mapping[Tensor, Tensor], optimizer: Optimizer | None) -> None:
    """Reset these elements in each optimizer that has stepped, or else before the first step."""
    unclaimed = dict(released)
    for known in dict.fromkeys([*state.steps, *([optimizer] if optimizer else [])]):
        reset_elements(known, released)
        for parameter in parameters_of(known):
            unclaimed.pop(parameter, None)
    wait_for_optimizer(unclaimed)


def wait_for_optimizer(released: Mapping[Tensor, Tensor]) -> None:
    """Keep these elements, at a bit each or less, for `reset_waiting`."""
    for parameter, mask in released.items():
        if _has_memory(parameter):
            release = _Release(*coding.encode_mask(mask), _torch.write_stamp(local(parameter)))
            _waiting.setdefault(local(parameter).untyped_storage(), {})[id(parameter)] = release


def reset_waiting(optimizer: Optimizer) -> None:
    """Before the first step that the hooks see: its state may be older than a release."""
    for parameter in filter(_has_memory, parameters_of(optimizer)) if _waiting else ():
        if (mask := waiting_elements(parameter)) is not None:
            reset_elements(optimizer, {parameter: mask})
        _waiting.get(local(parameter).untyped_storage(), {}).pop(id(parameter), None)


def _has_memory(parameter: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(parameter):
        return False
    values = local(parameter)
    return type(values) is Tensor and values.layout == torch.strided and not values.is_meta
