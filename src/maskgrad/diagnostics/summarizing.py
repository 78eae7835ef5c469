"""A table of what trains, for a terminal and for a notebook."""

import html
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import nn

from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import check_module, helper_modules, param_refs
from maskgrad.diagnostics.census import (
    SummaryRow,
    count_elements,
    overall_density,
    percent,
    printable,
)
from maskgrad.pruning import usage_of

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, JustifyMethod
    from rich.table import Table

_TEXT_COLUMNS = ("parameter", "shape", "kind")
_TRACED_COLUMNS = {"MACs": "macs", "live MACs": "live_macs", "dead units": "dead_units"}
# In characters: the width to which a name may fold, and the gap between columns.
_FOLDED, _PADDING = 20, 3


@dataclass(frozen=True, repr=False)
class Summary:
    """A row for each parameter, tied ones once, and their sums. Prints as a table.

    Attributes:
        macs: The multiply-adds on the example inputs, with those of attention, which no row has.
        live_macs: The same without pruned and closed elements, and without dead heads.
        dead_units: How many units `mg.shrink` would remove. One may be in several rows.
    """

    rows: tuple[SummaryRow, ...]
    macs: int | None = None
    live_macs: int | None = None
    dead_units: int | None = None

    @property
    def total(self) -> int:
        return sum(row.total for row in self.rows)

    @property
    def trainable(self) -> int:
        return sum(row.trainable for row in self.rows)

    @property
    def frozen(self) -> int:
        return sum(row.frozen for row in self.rows)

    @property
    def pruned(self) -> int:
        return sum(row.pruned for row in self.rows)

    @property
    def closed(self) -> int:
        return sum(row.closed for row in self.rows)

    @property
    def density(self) -> float:
        """The fraction that is neither pruned nor closed, without the gates' own parameters."""
        return overall_density([row for row in self.rows if "gate" not in row.kind.split(", ")])

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> Iterator["Table"]:
        from rich import box
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=True)
        columns = self._columns()
        # On a narrow terminal, these columns are dropped before the counts have to wrap.
        for title in ("shape", "total", "kind"):
            widths = (min(max(map(len, [t, *cells])), _FOLDED) for t, cells in columns.items())
            if sum(width + _PADDING for width in widths) - _PADDING > options.max_width:
                columns.pop(title, None)
        for title, cells in columns.items():
            side: JustifyMethod = "left" if title in _TEXT_COLUMNS else "right"
            table.add_column(title, cells[-1], justify=side, overflow="fold")
        for row in list(zip(*columns.values(), strict=True))[:-1]:
            # As Text, so that brackets in a name are not read as markup.
            table.add_row(*map(Text, row))
        yield table

    def __repr__(self) -> str:
        from rich.console import Console

        page = io.StringIO()
        # Wide enough for any row: a log file has no edge, and `rich.print` fits the terminal.
        Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(self)
        # In ASCII, which every stream can encode.
        return "\n".join(line.rstrip() for line in page.getvalue().replace("─", "-").splitlines())

    def _repr_html_(self) -> str:
        columns = self._columns()
        sides = ["left" if title in _TEXT_COLUMNS else "right" for title in columns]

        def line(cells: tuple[str, ...], tag: str) -> str:
            parts = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        *body, sums = zip(*columns.values(), strict=True)
        return (
            f"<table><thead>{line(tuple(columns), 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in body)}</tbody>"
            f"<tfoot>{line(sums, 'th')}</tfoot></table>"
        )

    def _columns(self) -> dict[str, list[str]]:
        """List each column's cells by its title, with the sum last. Empty columns are left out."""
        lines: list[SummaryRow | Summary] = [*self.rows, self]
        counts = ["total", "trainable", "frozen", "pruned"]
        if any("gated" in row.kind for row in self.rows):
            counts.append("closed")
        columns = {
            "parameter": [*(printable(row.name) for row in self.rows), "all"],
            "shape": [*("x".join(map(str, row.shape)) for row in self.rows), ""],
            "kind": [*(row.kind for row in self.rows), ""],
            **{title: [f"{getattr(line, title):,}" for line in lines] for title in counts},
            "density": [percent(line.density) for line in lines],
        }
        for title, name in _TRACED_COLUMNS.items() if self.macs is not None else ():
            columns[title] = [f"{getattr(line, name):,}" if line.macs else "" for line in lines]
        return {title: cells for title, cells in columns.items() if any(cells)}


def summary(model: nn.Module, example_inputs: ExampleInputs | None = None) -> Summary:
    """Count the trainable, frozen and pruned elements of `model`. It needs no other rank.

    With `example_inputs` (a tensor, a tuple of arguments or a dict of keyword arguments) it runs
    the model in `eval()`, and adds multiply-adds and dead units; it must not be sharded then. A
    packed or sparse weight counts by its dense shape, and a tied one once. `rich.print` fits the
    table to the terminal.

    >>> import torch, maskgrad as mg
    >>> layer = mg.prune(torch.nn.Linear(4, 2), where=mg.at[0])
    >>> mg.summary(mg.freeze(layer, {"bias": True}))
    parameter   shape   total   trainable   frozen   pruned   density
    -----------------------------------------------------------------
    weight      2x4         8           4        0        4       50%
    bias        2           2           0        2        0      100%
    -----------------------------------------------------------------
    all                    10           4        2        4       60%
    """
    check_module(model)
    helpers = helper_modules(model)
    rows = [count_elements(ref, helpers) for ref in param_refs(model)]
    if example_inputs is None:
        return Summary(tuple(rows))
    usage = usage_of(model, example_inputs)
    dense, live = usage.other_macs
    for place, row in enumerate(rows):
        uses = usage.uses.get(row.name, 0)
        macs, live_macs = (
            round(uses * row.total),
            round(uses * (row.total - row.pruned - row.closed)),
        )
        dead = usage.dead_units.get(row.name, 0)
        rows[place] = replace(row, macs=macs, live_macs=live_macs, dead_units=dead)
        dense, live = dense + macs, live + live_macs
    return Summary(tuple(rows), dense, live, usage.all_dead_units)
