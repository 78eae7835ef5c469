"""What a file says it holds, and the JSON that says it."""

import json
import reprlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields

from maskgrad.errors import MaskError
from maskgrad.storage.coding import CODINGS

SCOPES = ("all", "trainable", "masks")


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

    def to_json(self) -> str:
        """Without the fields that have their default."""
        table = asdict(self)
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
        _check(table, cls, required=tuple(part.name for part in fields(cls)))
        for entry in table["parameters"]:
            _check(entry, Entry, required=_REQUIRED)
        return cls(**{**table, "parameters": [Entry(**entry) for entry in table["parameters"]]})


def _list_of(kind: type) -> Callable[[object], bool]:
    return lambda value: type(value) is list and all(type(item) is kind for item in value)


_REQUIRED = ("names", "shape", "requires_grad")
_IS_VALID: dict[str, Callable[[object], bool]] = {
    "scope": lambda value: value in SCOPES,
    "parameters": _list_of(dict),
    "buffers": _list_of(str),
    "extra_state": lambda value: type(value) is dict,
    "complex": _list_of(str),
    "names": lambda value: bool(value) and _list_of(str)(value),
    "shape": _list_of(int),
    "requires_grad": lambda value: type(value) is bool,
    "cleared_flag": lambda value: type(value) is bool,
    "frozen": lambda value: value in CODINGS,
    "pruned": lambda value: value in CODINGS,
    "pattern": lambda value: value in ("bits", "gaps"),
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
