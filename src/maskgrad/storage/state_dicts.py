"""`load_state_dict` as all or nothing, for `mg.rewind` and for `mg.load` of a `state_dict`."""

from collections import OrderedDict
from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from maskgrad.core.masks import (
    Model,
    check_optimizer,
    hook_loads,
    reset_parameters,
    restorer_of_statistics,
    rewinding,
    uninterrupted,
    watch_children,
)
from maskgrad.core.selection import unwrapped
from maskgrad.errors import MaskError
from maskgrad.storage.inventory import Inventory, check_has_values
from maskgrad.storage.writes import LoadPlan, back_up, roll_back


def rewind(
    model: Model, state_dict: Mapping[str, object], optimizer: Optimizer | None = None
) -> Model:
    """Load earlier weights, and cut them to the current masks. Returns `model`.

    Args:
        model: The module to load into.
        state_dict: A *copy* of an earlier state, such as `copy.deepcopy(model.state_dict())`.
        optimizer: Forgets all its state for the parameters of `model`.

    >>> import torch, maskgrad as mg
    >>> layer = mg.prune(torch.nn.Linear(3, 1, bias=False), {"weight": mg.at[:, 0]})
    >>> mg.rewind(layer, {"weight": torch.ones(1, 3)}).weight.tolist()
    [[0.0, 1.0, 1.0]]
    """
    check_optimizer(optimizer)
    if not isinstance(state_dict, Mapping):
        raise MaskError(f"state_dict: got a {type(state_dict).__name__}, expected a mapping.")
    with rewinding(), uninterrupted():
        load_state_dict(model, state_dict)
        if optimizer is not None:
            reset_parameters(optimizer, model.parameters())
    return model


def load_state_dict(model: nn.Module, state_dict: Mapping[str, object]) -> LoadPlan:
    """Call `model.load_state_dict`, and undo it if it raises. Returns the plan that undoes it."""
    inventory = Inventory(model)
    for ref in inventory.names:
        if ref.parameter.is_meta:
            # Torch would skip it with only a warning.
            check_has_values(ref.parameter, ref.name)
    state_dict = _with_names_of(inventory, state_dict)
    backup, restore_statistics = back_up(inventory), restorer_of_statistics(model)
    with uninterrupted():
        # A model without masks has no hook yet that would read the checkpoint's.
        hook_loads(model)
        try:
            model.load_state_dict(state_dict)
        except BaseException as error:
            # Torch copies what fits before it reports what does not.
            roll_back(backup, model)
            restore_statistics()
            if isinstance(error, RuntimeError | MaskError):
                raise MaskError(f"The state_dict does not fit this model. {error}") from error
            raise
        finally:
            watch_children(model)
    return backup


def _with_names_of(inventory: Inventory, state_dict: Mapping[str, object]) -> Mapping[str, object]:
    """Add or drop the parts that DDP and `torch.compile` put into keys, also in the metadata."""
    if state_dict.keys() == inventory.state.keys():
        return state_dict
    keys = {unwrapped(key): key for key in inventory.state}
    renamed = OrderedDict((keys.get(unwrapped(str(k)), k), v) for k, v in state_dict.items())
    # A wrapper comes before what it wraps, so the inner module wins on both sides.
    paths = {unwrapped(f"{path}."): path for path, _ in inventory.model.named_modules()}
    paths = {name.lstrip("."): path for name, path in paths.items()}
    tables = getattr(state_dict, "_metadata", {}).items()
    metadata = {paths.get(unwrapped(f"{p}.").lstrip("."), p): table for p, table in tables}
    renamed.__dict__["_metadata"] = metadata
    return renamed
