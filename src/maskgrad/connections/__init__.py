"""Edge lists, by id or by name, from memory or from files."""

from maskgrad.connections.connections import Connections
from maskgrad.connections.edges import Axis, Name, as_array, keys_of, names_of, show

__all__ = ["Axis", "Connections", "Name", "as_array", "keys_of", "names_of", "show"]
