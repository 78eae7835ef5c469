"""From names, indices and masks to the elements of parameters."""

from maskgrad.core.selection.elements import (
    AxisNames,
    PositionSelection,
    Selection,
    Selections,
    as_tensor,
    broadcast,
    broadcasts,
    gather,
    selected_mask,
    selected_positions,
)
from maskgrad.core.selection.indexing import Index, Shape, at
from maskgrad.core.selection.names import Match, Params, choose_params, match, unwrapped
from maskgrad.core.selection.parameters import (
    ComputedWeight,
    ParamRef,
    check_module,
    helper_modules,
    mark_helper,
    param_refs,
)
from maskgrad.core.selection.ranking import highest
from maskgrad.core.selection.resolving import (
    Selected,
    addresses_stored_values,
    disagreement,
    read_selection,
    resolve,
    resolve_values,
)
from maskgrad.core.sparse import (
    Masks,
    Owner,
    SparseStorage,
    moved,
    storage_buffers,
    storages_of,
)

__all__ = [
    "AxisNames",
    "ComputedWeight",
    "Index",
    "Masks",
    "Match",
    "Owner",
    "ParamRef",
    "Params",
    "PositionSelection",
    "Selected",
    "Selection",
    "Selections",
    "Shape",
    "SparseStorage",
    "addresses_stored_values",
    "as_tensor",
    "at",
    "broadcast",
    "broadcasts",
    "check_module",
    "choose_params",
    "disagreement",
    "gather",
    "helper_modules",
    "highest",
    "mark_helper",
    "match",
    "moved",
    "param_refs",
    "read_selection",
    "resolve",
    "resolve_values",
    "selected_mask",
    "selected_positions",
    "storage_buffers",
    "storages_of",
    "unwrapped",
]
