"""What a file says it holds, and the JSON that says it.

To extend it, add a field with the next format in its `metadata`, and a line in `_IS_VALID`. It is
left out while it is empty, so that a file which does not use it stays readable by older releases.
"""

import json
import reprlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields

from maskgrad.core.masks import CODINGS
from maskgrad.errors import MaskError

SCOPES = ("all", "trainable", "masks")
FORMATS = (1, 2, 3)
_FORMAT_2, _FORMAT_3 = {"format": 2}, {"format": 3}


@dataclass
class Entry:
    """One parameter. Its tensors are named after the first of its `names`."""

    names: list[str]
    shape: list[int]
    """For a packed or sparse weight, the dense shape."""
    requires_grad: bool
    cleared_flag: bool = False
    """Whether it was this library that turned `requires_grad` off."""
    frozen: str | None = None
    pruned: str | None = None
    pattern: str | None = None
    gate: str | None = None
    bounded: bool = field(default=False, metadata=_FORMAT_2)
    statistics: str | None = field(default=None, metadata=_FORMAT_2)
    """For a normalisation's scale: the coding of the channels whose statistics are frozen."""

    def key(self, part: str) -> str:
        """The name of one of this parameter's tensors."""
        # No state_dict has such a key, since a parameter has no children.
        return f"{self.names[0]}.{part}"


@dataclass
class Manifest:
    """The table of contents of a file."""

    scope: str
    parameters: list[Entry] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    extra_state: dict[str, object] = field(default_factory=dict)
    complex: list[str] = field(default_factory=list)
    """Tensors whose last axis holds the real and the imaginary part."""
    shrunk: dict[str, int | list[int]] = field(default_factory=dict, metadata=_FORMAT_2)
    """What `shrink` has changed: sizes such as `out_channels`, and the shapes of tensors."""
    frozen_norms: list[str] = field(default_factory=list, metadata=_FORMAT_3)
    """The norms without a scale whose running statistics are frozen."""

    @property
    def format(self) -> int:
        """The oldest that has all the fields in use."""
        records: list[Manifest | Entry] = [self, *self.parameters]
        used = (part for record in records for part in fields(record) if getattr(record, part.name))
        return max(part.metadata.get("format", 1) for part in used)

    def to_json(self) -> str:
        """Without the fields that have their default."""
        table = {key: value for key, value in asdict(self).items() if value or key in _ALWAYS}
        table["parameters"] = [
            {key: value for key, value in entry.items() if value or key in _REQUIRED}
            for entry in table["parameters"]
        ]
        return json.dumps(table, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        """Read and check a manifest."""
        try:
            table = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise MaskError(f"its manifest is not JSON ({error}). Use an undamaged file.") from None
        _check(table, cls, required=_ALWAYS)
        for entry in table["parameters"]:
            _check(entry, Entry, required=_REQUIRED)
        return cls(**{**table, "parameters": [Entry(**entry) for entry in table["parameters"]]})


def _list_of(kind: type) -> Callable[[object], bool]:
    return lambda value: type(value) is list and all(type(item) is kind for item in value)


_ALWAYS = ("scope", "parameters", "buffers", "extra_state", "complex")
_REQUIRED = ("names", "shape", "requires_grad")
_IS_VALID: dict[str, Callable[[object], bool]] = {
    "scope": lambda value: value in SCOPES,
    "parameters": _list_of(dict),
    "buffers": _list_of(str),
    "extra_state": lambda value: type(value) is dict,
    "complex": _list_of(str),
    "frozen_norms": _list_of(str),
    "shrunk": lambda value: (
        type(value) is dict and all(type(v) is int or _list_of(int)(v) for v in value.values())
    ),
    "names": lambda value: bool(value) and _list_of(str)(value),
    "shape": _list_of(int),
    "requires_grad": lambda value: type(value) is bool,
    "cleared_flag": lambda value: type(value) is bool,
    "frozen": lambda value: value in CODINGS,
    "pruned": lambda value: value in CODINGS,
    "pattern": lambda value: value in ("bits", "gaps"),
    "bounded": lambda value: type(value) is bool,
    "statistics": lambda value: value in CODINGS,
    "gate": lambda value: type(value) is str,
}


def _check(table: object, kind: type, required: tuple[str, ...]) -> None:
    known = {part.name for part in fields(kind)}
    if not (isinstance(table, dict) and set(required) <= table.keys() <= known):
        raise MaskError(
            f"its manifest has {reprlib.repr(table)}, expected the fields {', '.join(required)}. "
            "Use an undamaged file."
        )
    for key, value in table.items():
        if not _IS_VALID[key](value):
            raise MaskError(
                f"its manifest has {key}={reprlib.repr(value)}, which is not valid. Use an "
                "undamaged file."
            )
