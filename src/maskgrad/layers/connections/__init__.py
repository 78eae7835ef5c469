"""Edge lists, by id or by name, from memory or from files."""

from maskgrad.layers.connections.connections import Connections

__all__ = ["Connections"]
