"""Checking all sparse weights of a model before `load_state_dict` changes any of its modules."""

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.sparse import storages_of


def check_loads_early(model: nn.Module) -> None:
    """Register `check_checkpoint` as a load pre-hook of `model`."""
    _torch.set_load_check(model, check_checkpoint)


def stop_checking_loads(model: nn.Module) -> None:
    """Undo `check_loads_early` for `model` and its submodules."""
    for module in model.modules():
        _torch.set_load_check(module, None)


def check_checkpoint(
    model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Raise what any sparse weight under `model` would raise. Pickles name this function."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, storage in storages_of(module).items():
            storage.prepare_load((module, name), state_dict, f"{prefix}{path}." if path else prefix)
