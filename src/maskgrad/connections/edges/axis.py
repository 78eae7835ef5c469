"""One end of every edge: positions along an axis, and the names that the positions stand for."""

import itertools
import numbers
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from maskgrad.errors import MaskError

Name = str | int

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 8


def show(value: object) -> str:
    """A `repr` short enough for a message, whatever a damaged file holds."""
    return _brief.repr(value)


def key_of(name: Name) -> str:
    """Normalize a name. Two names with the same key are the same node.

    A file gives the id 7157 as text and a DataFrame as a number, macOS stores an accent apart
    from its letter, and text pasted from a web page has no-break spaces.
    """
    return unicodedata.normalize("NFC", str(name)).replace("\xa0", " ")


def keys_of(names: Iterable[Name]) -> list[str]:
    """`key_of` each name, quickly where all are ASCII."""
    texts = list(map(str, names))
    return texts if all(map(str.isascii, texts)) else list(map(key_of, texts))


@dataclass(frozen=True, eq=False)
class Axis:
    """The position of each edge on one axis. Bare ids have no names, and may have no size."""

    ids: np.ndarray
    names: tuple[Name, ...] | None = None
    declared_size: int | None = None

    @property
    def size(self) -> int | None:
        """The number of positions, if names or a file give it."""
        return self.declared_size if self.names is None else len(self.names)

    @property
    def extent(self) -> int:
        """The size, or else the least size that holds every id."""
        return int(self.ids.max(initial=-1)) + 1 if self.size is None else self.size

    def take(self, edges: np.ndarray) -> "Axis":
        """The same axis with only these edges, given by index or by mask."""
        return Axis(self.ids[edges], self.names, self.declared_size)

    def label(self, edge: int) -> Name:
        """The name, or else the id, of one edge."""
        position = int(self.ids[edge])
        return position if self.names is None else self.names[position]

    def labels(self) -> np.ndarray:
        """The name, or else the id, of each edge."""
        return self.ids.copy() if self.names is None else np.array(self.names, object)[self.ids]

    def is_named(self, name: Name) -> np.ndarray:
        """Whether each edge has this name."""
        names = self.names or ()
        return self.ids == names.index(name) if name in names else np.zeros(len(self.ids), bool)

    def moved_to(self, names: tuple[Name, ...]) -> "Axis":
        """The same edges over other names, at position -1 where theirs is not among them."""
        if self.names == names:
            return self
        own: Sequence[Name]
        if self.names is None:
            distinct, ids = np.unique(self.ids, return_inverse=True)
            own = distinct.tolist()
        else:
            own, ids = self.names, self.ids
        position = dict(zip(keys_of(names), itertools.count()))
        moves = np.array([position.get(key, -1) for key in keys_of(own)], np.int64)
        return Axis(moves[ids], names)


def sorted_axis(names: Sequence[Name], ids: np.ndarray | None = None) -> Axis:
    """An axis for edges whose `ids` index `names`, with each name once.

    The names are sorted, so that the order of the edges cannot change what a position means.
    """
    keys = keys_of(names)
    # Of several spellings of one name, the first is kept.
    spellings = dict(zip(reversed(keys), reversed(names), strict=True))
    ordered = sorted(spellings)
    if all(map(str.isdigit, ordered)):
        # In numeric order, so that a file's nodes 0 to n - 1 are at those positions.
        ordered.sort(key=len)
    position = dict(zip(ordered, itertools.count()))
    moves = np.fromiter(map(position.__getitem__, keys), np.int64, len(keys))
    return Axis(moves if ids is None else moves[ids], tuple(map(spellings.__getitem__, ordered)))


def axis_of(labels: object, argument: str) -> Axis:
    """Read one label per edge: integers are ids, and anything else is a name."""
    if isinstance(labels, torch.Tensor):
        labels = as_array(labels)
    if getattr(getattr(labels, "dtype", None), "kind", "") in ("i", "u"):
        array = np.asarray(labels)
        # A pandas integer column with gaps converts to floats.
        if array.ndim == 1 and array.dtype.kind in "iu":
            return _axis_of_ids(array, argument)
    listed = _as_list(labels, argument)
    kinds = set(map(type, listed))
    if not kinds:
        return Axis(np.empty(0, np.int64))
    if all(issubclass(kind, numbers.Integral) and kind is not bool for kind in kinds):
        return _axis_of_ids(np.array(listed, object), argument)
    # Strings are checked below, once for each distinct name instead of for each edge.
    names = cast(list[Name], listed) if kinds == {str} else _as_names(listed, argument)
    codes: dict[Name, int] = defaultdict(itertools.count().__next__)
    ids = np.fromiter(map(codes.__getitem__, names), np.int32, len(names))
    axis = sorted_axis(list(codes), ids)
    _as_names(axis.names or (), argument, where=listed.index)
    return axis


def names_of(labels: object, argument: str) -> tuple[Name, ...]:
    """Read the names of an axis, one per position."""
    names = tuple(_as_names(_as_list(labels, argument), argument))
    first: dict[str, int] = {}
    for position, name in enumerate(names):
        if first.setdefault(key_of(name), position) != position:
            raise MaskError(
                f"{argument} holds {show(name)} twice, at positions {first[key_of(name)]} and "
                f"{position}; expected each name once. Drop or rename one of them."
            )
    return names


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Copy a tensor to NumPy, with bfloat16 as float32, since NumPy lacks it."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def _as_list(labels: object, argument: str) -> list[object]:
    unordered = isinstance(labels, (set, frozenset, Mapping))
    flat = getattr(labels, "ndim", 1) == 1
    if (
        unordered
        or not flat
        or isinstance(labels, (str, bytes))
        or not isinstance(labels, Iterable)
    ):
        raise MaskError(
            f"{argument} is {show(labels)}; expected an ordered, flat sequence of ids or names. "
            "Pass a list, a 1-D array or a DataFrame's column."
        )
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def _as_names(
    labels: Sequence[object], argument: str, where: Callable[[object], int] | None = None
) -> list[Name]:
    names: list[Name] = []
    for position, label in enumerate(labels):
        if isinstance(label, str) and label.strip():
            names.append(str.__str__(label))
        elif isinstance(label, numbers.Integral) and not isinstance(label, bool):
            names.append(int(label))
        elif isinstance(label, tuple):
            # The nodes of a grid graph, or the columns of a MultiIndex.
            names.append(str(label))
        else:
            raise MaskError(
                f"{argument}[{where(label) if where else position}] is {show(label)}; expected an "
                "integer or a name. pandas reads the name 'NA' as missing unless it is given "
                "keep_default_na=False, and turns integers into floats where one is missing."
            )
    return names


def _axis_of_ids(ids: np.ndarray, argument: str) -> Axis:
    outside = np.flatnonzero((ids < 0) | (ids > np.iinfo(np.int64).max - 1))
    if len(outside):
        raise MaskError(
            f"{argument}[{outside[0]}] is {ids[outside[0]]}; expected an id from 0 to 2**63 - 2. "
            "To use such numbers as names, pass them as strings."
        )
    return Axis(ids.astype(np.int64))
