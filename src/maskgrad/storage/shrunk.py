"""Cutting a full-size model to the sizes in a shrunk model's file."""

from maskgrad.errors import MaskError
from maskgrad.pruning import Resize, resize_to, shrunk_sizes
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.manifest import Manifest


def sizes_to_save(inventory: Inventory) -> dict[str, int | list[int]]:
    """What `shrink` has changed, under the names that a file uses."""
    return {inventory.plain(name): size for name, size in shrunk_sizes(inventory.model).items()}


def plan_resize(inventory: Inventory, manifest: Manifest) -> Resize | None:
    """The change that makes the model as small as the file's, or None if it is already."""
    if not manifest.shrunk:
        return None
    change = resize_to(inventory.model, manifest.shrunk, inventory.plain)
    if change.tensors or change.children:
        _check_can_fill(inventory, manifest, change)
    return change if change.tensors or change.children or change.skips or change.sizes else None


def _check_can_fill(inventory: Inventory, manifest: Manifest, change: Resize) -> None:
    if inventory.groups(replicas=True):
        raise MaskError(
            "holds a shrunk model, and a sharded or DDP-wrapped one cannot be cut to match. Load "
            "it into the bare model first."
        )
    for entry in manifest.parameters if change.tensors else ():
        is_partial = manifest.scope == "trainable" and (entry.frozen or not entry.requires_grad)
        if manifest.shrunk.keys() & entry.names and (is_partial or manifest.scope == "masks"):
            raise MaskError(
                f"{entry.names[0]}: is shrunk in the file, which does not hold all its values. "
                "First load a whole file of the shrunk model, saved without only=."
            )
