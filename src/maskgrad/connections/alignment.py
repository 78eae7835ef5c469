"""Moving edges onto the axes of the user's data, or of a layer."""

import numpy as np

from maskgrad.connections.edges import Axis, EdgeList, Name, key_of, show
from maskgrad.errors import MaskError

Names = tuple[Name, ...]

_SHOWN = 5


class Alignment:
    """Keeps the edges whose ends are both among the given names, and describes the lost ones."""

    def __init__(self, edges: EdgeList, inputs: Names | None, outputs: Names | None) -> None:
        self._before = edges
        self._after = EdgeList(
            edges.inputs if inputs is None else edges.inputs.moved_to(inputs),
            edges.outputs if outputs is None else edges.outputs.moved_to(outputs),
            edges.values,
        )
        found = (self._after.inputs.ids >= 0) & (self._after.outputs.ids >= 0)
        self.lost = len(edges) - int(found.sum())
        self.edges = self._after.take(found) if self.lost else self._after

    def describe_loss(self) -> str:
        """How many edges went, and which names were not found."""
        before, after = self._before, self._after
        share = self.lost / len(before)
        parts = [
            *_describe_missing("inputs", before.inputs, after.inputs),
            *_describe_missing("outputs", before.outputs, after.outputs),
        ]
        return f"{self.lost:,} of {len(before):,} edges ({share:.1%}), for {' and '.join(parts)}"

    def describe_isolated(self) -> str:
        """Count the outputs that lost all their edges, and so would return only their bias."""
        moved = self._after.outputs.ids
        isolated = np.setdiff1d(moved[moved >= 0], self.edges.outputs.ids)
        return f" Outputs left with no edge: {len(isolated):,}." if len(isolated) else ""


def on_layer(edges: EdgeList, inputs: Names | None, outputs: Names | None, name: str) -> EdgeList:
    """The edges over a layer's axes. Names are looked up there, and ids stay positions."""
    for argument, axis, names in (
        ("inputs", edges.inputs, inputs),
        ("outputs", edges.outputs, outputs),
    ):
        if axis.names is None and names is not None:
            _check_ids_are_no_names(axis, names, argument, name)
    alignment = Alignment(
        edges, inputs if edges.inputs.names else None, outputs if edges.outputs.names else None
    )
    if alignment.lost:
        raise MaskError(
            f"{name}: the layer has no place for {alignment.describe_loss()}. Mend the names, or "
            "pass c.align(inputs=layer.input_names, outputs=layer.output_names, missing='drop')."
        )
    return alignment.edges


def _check_ids_are_no_names(axis: Axis, names: Names, argument: str, name: str) -> None:
    """Refuse an id that is also the name of another position of the layer."""
    as_names = axis.moved_to(names).ids
    clashes = (as_names >= 0) & (as_names != axis.ids)
    if clashes.any():
        number = axis.label(int(clashes.argmax()))
        raise MaskError(
            f"{name}: {number} among the {argument} may be a position or the name of one of the "
            f"layer's {argument}. Pass names as strings, such as '{number}', or positions with "
            "mg.at[outputs, inputs]."
        )


def _describe_missing(argument: str, before: Axis, after: Axis) -> list[str]:
    lost = np.flatnonzero(after.ids < 0)
    if not len(lost):
        return []
    first_edges = lost[np.unique(before.ids[lost], return_index=True)[1]]
    missing = [before.label(edge) for edge in first_edges[:_SHOWN]]
    listed = ", ".join(map(show, missing)) + ", ..." * (len(first_edges) > _SHOWN)
    hint = _near_name(missing[0], after.names or ())
    return [f"lack of {len(first_edges):,} of the {argument} ({listed}{hint})"]


def _near_name(name: Name, names: Names) -> str:
    """Suggest a name that differs only in case or padding. ABCA3 is no misspelling of ABCA13."""
    folded = key_of(name).strip().casefold()
    near = [other for other in names if key_of(other).strip().casefold() == folded]
    return f"; there is {show(near[0])}" if near else ""
