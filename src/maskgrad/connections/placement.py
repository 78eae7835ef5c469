"""Where edges lie in a weight of a given shape."""

import math
from collections.abc import Sequence

import numpy as np

from maskgrad.connections.edges import Axis, EdgeList, keys_of
from maskgrad.errors import MaskError

# A GRU stacks the weights of three gates, and an LSTM those of four.
_GATE_COUNTS = (3, 4)


def flat_positions(edges: EdgeList, shape: Sequence[int], name: str) -> np.ndarray:
    """Row-major positions, with the edges in their own order along the last axis.

    An edge covers its weight in every gate of a recurrent layer, and its whole kernel in a
    convolution. The result then has a row for each, so that one value per edge broadcasts.
    """
    shape = tuple(shape)
    if len(shape) < 2:
        raise MaskError(
            f"Connections lie over (outputs, inputs), but {name} has the shape {shape}. Use a "
            "mask or mg.at[...] for it."
        )
    own_name = name.rpartition(".")[2]
    if own_name.startswith("weight_hh"):
        _check_same_nodes(edges, name)
        _check_not_first_gate_only(edges.outputs, shape, name)
    stacked = own_name.startswith(("weight_ih", "weight_hh")) and edges.outputs.size
    gates = next((n for n in _GATE_COUNTS if stacked and shape[0] == n * stacked), 1)
    rows, columns, kernel = shape[0] // gates, shape[1], math.prod(shape[2:])
    _check_fits(edges.outputs, "outputs", rows, shape, name)
    _check_fits(edges.inputs, "inputs", columns, shape, name)
    if math.prod(shape) > np.iinfo(np.int64).max:
        raise MaskError(
            f"{name}: the shape {shape} has more than 2**63 elements. To use large numbers as "
            "names rather than as ids, pass them as strings."
        )
    starts = (edges.outputs.ids * columns + edges.inputs.ids) * kernel
    offsets = np.add.outer(np.arange(gates) * (rows * columns * kernel), np.arange(kernel))
    return starts if offsets.size == 1 else offsets.reshape(-1, 1) + starts


def _check_same_nodes(edges: EdgeList, name: str) -> None:
    inputs, outputs = edges.inputs.names, edges.outputs.names
    if inputs and outputs and keys_of(inputs) != keys_of(outputs):
        raise MaskError(
            f"{name} feeds a layer's state back to itself, so a position must mean one node on "
            f"both axes, but the {len(inputs):,} inputs and {len(outputs):,} outputs of the "
            "connections differ in their names or order. Pass c.align(inputs=c.nodes, "
            "outputs=c.nodes)."
        )


def _check_not_first_gate_only(outputs: Axis, shape: tuple[int, ...], name: str) -> None:
    units = shape[1]
    is_stacked = any(shape[0] == gates * units for gates in _GATE_COUNTS)
    if is_stacked and outputs.size is None and 0 < outputs.extent <= units:
        raise MaskError(
            f"{name} stacks {shape[0] // units} gates of {units:,} units, and the ids of the "
            "connections would reach only the first gate. To wire every gate, pass "
            f"c.align(inputs=range({units}), outputs=range({units})); for the first alone, "
            "mg.at[outputs, inputs]."
        )


def _check_fits(axis: Axis, argument: str, size: int, shape: tuple[int, ...], name: str) -> None:
    if axis.size not in (None, size):
        raise MaskError(
            f"The connections have {axis.size:,} {argument}, but {name}, of shape {shape} as "
            f"(outputs, inputs), has {size:,}. Give the name of each of its {argument}, in order, "
            f"with c.align({argument}=...)."
        )
    if axis.extent > size:
        raise MaskError(
            f"The connections have the id {axis.extent - 1:,} among their {argument}, but {name}, "
            f"of shape {shape} as (outputs, inputs), has only {size:,}. Ids count from 0; to use "
            "numbers as names, pass them as strings."
        )
