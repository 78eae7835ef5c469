"""`save_pretrained` and `dtype` of transformers and diffusers, for packed and gated models.

Neither has a hook, so such a model gets a mixin. The Trainer does not tell `save_pretrained` that
it is writing a checkpoint, so that is read from the call stack.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, MutableMapping

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import set_mixin, transforms_of
from maskgrad.core.distributed import whole
from maskgrad.core.selection import helper_modules
from maskgrad.core.sparse import Owner, SparseStorage, storages_of
from maskgrad.errors import MaskError
from maskgrad.interop.instances import live_instances

_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


class SavesPlainWeights(nn.Module):
    """The mixin of a pretrained model with packed or gated weights. Pickles name this class."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the first weight, and not of its packed values, which may be wider."""
        for module in self.modules():
            for name, parameter in _torch.own_parameters(module).items():
                if parameter is not None and parameter.is_floating_point():
                    storage = storages_of(module).get(name)
                    return storage.dtype((module, name)) if storage else super().dtype  # type: ignore[misc]
        return super().dtype  # type: ignore[misc]

    def save_pretrained(self, *arguments: object, **keywords: object) -> object:
        """As the library's own, with a dense weight in the place of each packed one."""
        is_checkpoint = any(_torch.running_calls("transformers.trainer", "_save_checkpoint"))
        # With an adapter loaded, only the adapter is saved.
        is_whole = not getattr(self, "_hf_peft_config_loaded", False)
        if is_whole and not is_checkpoint and helper_modules(self):
            raise MaskError(
                f"{type(self).__name__}: has gates, which from_pretrained would drop. Call mg.bake "
                "first, on a copy if you go on training, or use mg.save, which keeps them."
            )
        save = super().save_pretrained  # type: ignore[misc]
        unpack = functools.partial(_unpack_entries, is_checkpoint)
        call = inspect.signature(save).bind(*arguments, **keywords)
        if (given := call.arguments.get("state_dict")) is not None:
            call.arguments["state_dict"] = dict(given)
            unpack(self, call.arguments["state_dict"])
        with self.register_state_dict_post_hook(unpack):
            return save(*call.args, **call.kwargs)


def adapt_pretrained(module: nn.Module) -> None:
    """Give a pretrained model the mixin for as long as it has packed or gated weights."""
    if isinstance(module, _imported_classes()):
        firsts = (each[0] for child in module.modules() for each in transforms_of(child).values())
        is_needed = any(not transform.temporary for transform in firsts)
        set_mixin(module, SavesPlainWeights if is_needed else None)


def adapt_enclosing_models(part: nn.Module) -> None:
    """The same for the models around `part`, as after `mg.pack(model.lm_head)`."""
    classes = _imported_classes()
    # A module does not know its parents. Search only if it comes from one of these libraries.
    if classes and any(
        "_is_hf_initialized" in vars(module) or type(module).__module__.startswith("diffusers.")
        for module in part.modules()
    ):
        for model in live_instances(classes):
            if "_modules" in vars(model) and any(module is part for module in model.modules()):
                adapt_pretrained(model)


def adapt_unfinished_models() -> list[nn.Module]:
    """While a layer is being unpickled: give the mixin to the models around it, and return them."""
    classes = _imported_classes()
    # The unpickler has made them already, and gives them their attributes last.
    models = [model for model in live_instances(classes) if not vars(model)] if classes else []
    for model in models:
        set_mixin(model, SavesPlainWeights)
    return models


def _imported_classes() -> tuple[type[nn.Module], ...]:
    found = (getattr(sys.modules.get(path), name, None) for path, name in _CLASSES.items())
    return tuple(filter(None, found))


def _packed_weights(model: nn.Module) -> Iterator[tuple[str, Owner, SparseStorage]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, storage in storages_of(module).items():
            if storage.has_fixed_masks:
                yield f"{path}.{storage.attribute(name)}".removeprefix("."), (module, name), storage


def _unpack_entries(
    is_checkpoint: bool, model: nn.Module, state_dict: MutableMapping[str, Tensor], *_: object
) -> None:
    # All aliases get one tensor, by which transformers knows that they are tied.
    dense: dict[SparseStorage, Tensor] = {}
    for key, owner, storage in _packed_weights(model):
        if (values := state_dict.get(f"{key}_values")) is None:
            continue
        dtype = storage.dtype(owner)
        if key not in state_dict:
            if storage not in dense:
                dense[storage] = storage.to_dense(whole(values.detach()).to(dtype))
            state_dict[key] = dense[storage]
        # To resume exactly, a run also needs a changing pattern and unrounded values.
        if not (is_checkpoint and (storage.is_rewired or values.dtype != dtype)):
            for ending in ("values", "positions", "rewired"):
                state_dict.pop(f"{key}_{ending}", None)
