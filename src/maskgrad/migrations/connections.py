"""Pickled connections of earlier releases."""

from maskgrad.migrations.unpickling import Upgrade

MOVED: dict[str, str] = {
    "layers.connections.axis:Axis": "connections.edges.axis:Axis",
    "layers.connections.connections:Connections": "connections.connections:Connections",
    "layers.connections.edge_list:EdgeList": "connections.edges.edge_list:EdgeList",
}
UPGRADES: dict[str, Upgrade] = {}
