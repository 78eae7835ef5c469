"""Files that hold a model's weights together with its masks, and loads that can be undone."""

from maskgrad.storage.container import seal, unseal, write_file
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.loading import Loaded, load, load_contents, resume
from maskgrad.storage.saving import capture, save
from maskgrad.storage.state_dicts import rewind

__all__ = [
    "Inventory",
    "Loaded",
    "capture",
    "load",
    "load_contents",
    "resume",
    "rewind",
    "save",
    "seal",
    "unseal",
    "write_file",
]
