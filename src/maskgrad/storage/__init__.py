"""Files that hold a model's weights together with its masks."""

from maskgrad.storage.loading import load
from maskgrad.storage.saving import save

__all__ = ["load", "save"]
