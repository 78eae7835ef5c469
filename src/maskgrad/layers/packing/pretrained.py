"""A packed model of transformers tells the dtype, and saves the weights, of the unpacked one.

transformers has no hook for either, so two attributes of `PreTrainedModel` are wrapped.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import whole
from maskgrad.core.selection import Owner, storages_of
from maskgrad.layers.packing.weight import PackedWeight


def adapt_transformers() -> None:
    """Call this when a weight is packed. Whoever has such a model has imported its class."""
    if package := sys.modules.get("transformers.modeling_utils"):
        _adapt(package.PreTrainedModel)


@functools.cache
def _adapt(model_class: type) -> None:
    stock_dtype = inspect.getattr_static(model_class, "dtype").fget
    stock_save: Callable[..., object] = inspect.getattr_static(model_class, "save_pretrained")

    @functools.wraps(stock_dtype)
    def dtype(model: nn.Module) -> torch.dtype:
        return _dtype_behind_first_parameter(model) or stock_dtype(model)

    @functools.wraps(stock_save)
    def save_pretrained(model: nn.Module, *arguments: object, **keywords: object) -> object:
        if not any(_packed_weights(model)):
            return stock_save(model, *arguments, **keywords)
        call = inspect.signature(stock_save).bind(model, *arguments, **keywords)
        given = call.arguments.get("state_dict")
        state = model.state_dict() if given is None else given
        call.arguments["state_dict"] = _with_dense_weights(model, state)
        return stock_save(*call.args, **call.kwargs)

    for name, attribute in {"dtype": property(dtype), "save_pretrained": save_pretrained}.items():
        setattr(model_class, name, attribute)


def _dtype_behind_first_parameter(model: nn.Module) -> torch.dtype | None:
    """The weight's dtype, if the parameter that transformers goes by is packed."""
    for module in model.modules():
        for name, parameter in _torch.own_parameters(module).items():
            if parameter is not None and parameter.is_floating_point():
                packed = storages_of(module).get(name)
                if isinstance(packed, PackedWeight):
                    return packed.base((module, name)).dtype
                return None
    return None


def _packed_weights(model: nn.Module) -> Iterator[tuple[str, Owner, PackedWeight]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, storage in storages_of(module).items():
            if isinstance(storage, PackedWeight):
                yield f"{path}.{storage.attribute(name)}".removeprefix("."), (module, name), storage


def _with_dense_weights(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = dict(state_dict)
    # One tensor for all aliases, by which transformers knows that they are tied.
    dense: dict[PackedWeight, Tensor] = {}
    is_checkpoint = _torch.is_saving_trainer_checkpoint()
    for key, owner, packed in _packed_weights(model):
        if (values := state.get(f"{key}_values")) is None:
            continue
        dtype = packed.base(owner).dtype
        if key not in state:
            if packed not in dense:
                dense[packed] = packed.to_dense(whole(values.detach()).to(dtype))
            state[key] = dense[packed]
        # To resume exactly, a run also needs what the dense weight cannot say.
        if not (is_checkpoint and (packed.is_rewired or values.dtype != dtype)):
            for ending in ("values", "positions", "rewired"):
                state.pop(f"{key}_{ending}", None)
    return state
