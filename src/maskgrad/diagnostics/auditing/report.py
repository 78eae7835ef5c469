"""What an audit returns."""

import itertools
import textwrap
from dataclasses import dataclass

CODES = (
    "non-finite",
    "stale-graph",
    "unregistered",
    "empty-layer",
    "no-grad",
    "zero-grad",
    "stale-optimizer",
    "not-in-optimizer",
    "drift",
    "shared-memory",
    "running-statistics",
    "constant-unit",
)
_WIDTH = 100
_NAME_WIDTH = 32
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    """One fault: its kind, the parameter, attribute or module at fault, and what to do."""

    code: str
    name: str
    message: str
    fix: str


@dataclass(frozen=True)
class OutputGradient:
    """How many elements of an output a mask keeps, and the L2 norm of the gradient on each side."""

    kept: int
    masked: int
    kept_norm: float
    masked_norm: float

    def __str__(self) -> str:
        if not self.masked:
            verdict = "The mask leaves nothing out."
        elif self.masked_norm != 0:
            verdict = "The mask does not hold: leave those elements out with mg.masked_loss."
        elif self.kept_norm == 0:
            verdict = "No gradient reaches this tensor at all."
        else:
            verdict = "The mask holds."
        return (
            f"Gradient norm at the output: {self.kept_norm:.3g} on {self.kept:,} kept elements, "
            f"{self.masked_norm:.3g} on {self.masked:,} masked ones.\n{verdict}"
        )


@dataclass(frozen=True, repr=False)
class Report:
    """Every finding, causes before their symptoms. Prints as a table with one row per cause."""

    findings: tuple[Finding, ...]
    output: OutputGradient | None = None

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def __repr__(self) -> str:
        causes: dict[tuple[str, str, str], list[str]] = {}
        for finding in self.findings:
            cause = (finding.code, finding.message, finding.fix)
            causes.setdefault(cause, []).append(_printable(finding.name))
        rows = [
            ([code], _listed(names), [_printable(message), f"Fix: {_printable(fix)}"])
            for (code, message, fix), names in causes.items()
        ]
        table = _table([(["code"], ["name"], ["finding"]), *rows]) if rows else "No findings."
        return table if self.output is None else f"{table}\n{self.output}"


def _listed(names: list[str]) -> list[str]:
    hidden = len(names) - _NAMES_SHOWN
    return names if hidden <= 1 else [*names[:_NAMES_SHOWN], f"and {hidden} more"]


def _table(rows: list[tuple[list[str], list[str], list[str]]]) -> str:
    """Each cell is a list of paragraphs."""
    code_width, name_width = (max(len(text) for row in rows for text in row[i]) for i in (0, 1))
    name_width = min(name_width, _NAME_WIDTH)
    widths = (code_width, name_width, _WIDTH - code_width - name_width - 4)
    lines = []
    for row in rows:
        cells = [
            [line for text in cell for line in textwrap.wrap(text, width)]
            for cell, width in zip(row, widths, strict=True)
        ]
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        lines.append("  ".join("-" * width for width in widths))
    return "\n".join(lines[:-1])


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
