"""`get_model_state_dict` and `set_model_state_dict` of `torch.distributed.checkpoint`.

They expect each key of a `state_dict` to be an attribute, which their hook `_fqn_modifiers` solves.
They also broadcast, and put a wrapper's prefix on, only the keys of parameters and buffers. There
is no hook for that, so the one function that lists those keys is wrapped to list ours too.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import transforms_of
from maskgrad.core.sparse import storages_of

_PLACEHOLDER = "_maskgrad_placeholder"

Lister = Callable[..., Iterator[tuple[str, object]]]


class CheckpointSupport(nn.Module):
    """Has torch look up our keys in a namespace, and not as attributes of the layer."""

    def _fqn_modifiers(self) -> dict[str, str]:
        list_added_keys()  # The tool may have been imported after this layer was made.
        inherited: dict[str, str] = getattr(super(), "_fqn_modifiers", dict)()
        return {**inherited, **dict.fromkeys(vars(self._maskgrad_keys), "_maskgrad_keys")}

    @property
    def _maskgrad_keys(self) -> SimpleNamespace:
        keys = [key for name, each in storages_of(self).items() for key in each.state_keys(name)]
        return SimpleNamespace(**dict.fromkeys([*keys, *transforms_of(self)]))


def is_placeholder(entry: object) -> bool:
    """Whether `set_model_state_dict` has filled in this entry because the checkpoint lacks it."""
    return hasattr(entry, _PLACEHOLDER)


def list_added_keys() -> None:
    """Wrap torch's function, if it has been imported and is not wrapped yet."""
    if tool := sys.modules.get("torch.distributed.checkpoint.state_dict"):
        _wrap_once(tool)


@functools.cache
def _wrap_once(tool: object) -> None:
    name = "_iterate_valid_model_state"
    stock: Lister = getattr(tool, name)

    @functools.wraps(stock)
    def listing(model: nn.Module, *arguments: object, **keywords: object) -> Iterator[object]:
        yield from stock(model, *arguments, **keywords)
        yield from _placeholders(model)

    setattr(tool, name, listing)


def _placeholders(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        # Under a wrapper torch insists on every listed key, so an optional one cannot be listed.
        is_wrapped = bool({"module", "_orig_mod"} & set(path.split(".")))
        for name, storage in storages_of(module).items():
            keys = storage.added_keys(name) if is_wrapped else storage.state_keys(name)
            for key in keys:
                if key not in _torch.own_parameters(module):
                    # Without axes, so that torch does not take its device for the model's.
                    placeholder = torch.zeros((), device="cpu")
                    placeholder.__dict__[_PLACEHOLDER] = True
                    yield f"{path}.{key}".removeprefix("."), placeholder
