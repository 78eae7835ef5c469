"""Edges that run both ways."""

import numpy as np

from maskgrad.connections.edges.axis import Axis, keys_of, sorted_axis
from maskgrad.connections.edges.edge_list import EdgeList
from maskgrad.errors import MaskError


def with_reverses(edges: EdgeList, duplicates: str) -> EdgeList:
    """Append the reverse of each edge that lacks one. `edges` must hold no pair twice.

    An edge that is given both ways, as in a symmetric matrix, is no error if its values agree.
    """
    inputs, outputs = _on_same_nodes(edges)
    starts, ends = inputs.ids, outputs.ids
    pairs = EdgeList(Axis(np.minimum(starts, ends)), Axis(np.maximum(starts, ends)))
    _, first, group = np.unique(pairs.pair_codes(), return_index=True, return_inverse=True)
    is_lone = (np.bincount(group)[group] == 1) & (starts != ends)
    values = edges.values
    if values is not None:
        if duplicates == "error" and (differs := values != values[first][group]).any():
            edge = int(differs.argmax())
            raise MaskError(
                f"The edge {edges.describe(edge)} has the value {values[edge]} and its reverse has "
                f"{values[first[group[edge]]]}; with undirected=True they must agree. Pass "
                "duplicates='sum' to add them, or duplicates='first' to keep the first."
            )
        values = (edges.sums(group) if duplicates == "sum" else values[first])[group]
        values = np.concatenate([values, values[is_lone]])
    return EdgeList(
        Axis(np.concatenate([starts, ends[is_lone]]), inputs.names, inputs.declared_size),
        Axis(np.concatenate([ends, starts[is_lone]]), inputs.names, inputs.declared_size),
        values,
    )


def _on_same_nodes(edges: EdgeList) -> tuple[Axis, Axis]:
    inputs, outputs = edges.inputs, edges.outputs
    if inputs.names is None and outputs.names is None:
        if inputs.size != outputs.size:
            raise MaskError(
                f"undirected=True got a matrix of {inputs.extent:,} inputs and {outputs.extent:,} "
                "outputs without labels; expected a square one, whose rows and columns are the "
                "same nodes. Label both, or leave undirected out."
            )
        return inputs, outputs
    if inputs.names is None or outputs.names is None:
        named, bare = ("outputs", "inputs") if inputs.names is None else ("inputs", "outputs")
        raise MaskError(
            f"undirected=True makes each node an input and an output, but the {named} are names "
            f"and the {bare} are bare ids. Name both ends, or neither."
        )
    if keys_of(inputs.names) == keys_of(outputs.names):
        return inputs, outputs
    nodes = sorted_axis([*inputs.names, *outputs.names]).names or ()
    return inputs.moved_to(nodes), outputs.moved_to(nodes)
