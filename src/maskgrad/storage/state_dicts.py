"""`mg.load` of a `state_dict`: torch's own load, with masks and as all or nothing."""

from collections import OrderedDict
from collections.abc import Mapping

from torch import nn

from maskgrad.core.masks import hook_loads, restorer_of_statistics, uninterrupted, watch_children
from maskgrad.core.selection import unwrapped
from maskgrad.errors import MaskError
from maskgrad.storage.container import seal, unseal
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.planning import Planner
from maskgrad.storage.saving import capture
from maskgrad.storage.writes import LoadPlan, carry_out


def load_with_masks(model: nn.Module, state_dict: Mapping[str, object]) -> LoadPlan:
    """Load weights and pruned elements. Returns the plan that takes the load back."""
    inventory = Inventory(model)
    earlier = unseal(*seal(capture(inventory, "all")))
    state_dict = _with_names_of(inventory, state_dict)
    inverse = Planner(inventory, earlier, is_task=False).plan()
    restore_statistics = restorer_of_statistics(model)
    with uninterrupted():
        hook_loads(model)
        try:
            model.load_state_dict(state_dict)
        except (RuntimeError, MaskError) as error:
            # Torch copies what fits before it reports what does not.
            carry_out(inverse, Inventory(model))
            restore_statistics()
            raise MaskError(f"The state_dict does not fit this model. {error}") from error
        finally:
            watch_children(model)
    return inverse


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
