"""Draws a chart of each layer's density, above a picture of each mask."""

import math
from typing import TYPE_CHECKING

from torch import Tensor, nn

from maskgrad.compression import CompressionReport
from maskgrad.core.selection import (
    ParamRef,
    Params,
    check_module,
    choose_params,
    helper_modules,
    param_refs,
)
from maskgrad.diagnostics.census import (
    SummaryRow,
    count_elements,
    overall_density,
    percent,
    printable,
)
from maskgrad.diagnostics.pictures import COLOURS, as_matrix, picture
from maskgrad.errors import MaskError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PARAMETERS = 1000
_MOST_COLUMNS = 10
_MOST_TICKS = 40
_PIXELS_PER_INCH = 64
# In inches.
_LEAST_WIDTH, _COLUMN, _MARGIN, _GAP, _CAPTION, _CHART = 8.0, 1.7, 0.8, 0.2, 0.45, 3.0
_BAR = 0.17


def plot(
    model: nn.Module | CompressionReport, params: Params = None, *, exclude: Params = None
) -> "Figure":
    """Draw each parameter's density and mask in a new pyplot figure. Needs `maskgrad[plot]`.

    Args:
        model: The module to draw, or a report of `mg.compress`, to draw what each weight kept.
        params: Names or patterns; by default, the parameters with two or more axes, and the others
            if they are partly masked.
        exclude: Names or patterns to leave out of those.

    It draws at most 1,000 parameters. A weight's first axis runs down its picture. The density
    axis is logarithmic when parameters differ more than a hundredfold.

    >>> import torch, maskgrad as mg
    >>> layer = mg.prune(torch.nn.Linear(8, 8), keep=torch.ones(8, 8).tril())
    >>> mg.plot(layer).axes[1].get_title()
    '1. weight\\n8x8, 56.2% dense'
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("mg.plot needs matplotlib: pip install 'maskgrad[plot]'") from error
    if isinstance(model, CompressionReport):
        if params is not None or exclude is not None:
            raise MaskError(
                "params= and exclude=: choose among a module's parameters, but got a report. "
                "Leave them out."
            )
        height = 1 + _BAR * len(model.kept)
        figure = pyplot.figure(figsize=(_LEAST_WIDTH, height), layout="constrained")
        _draw_report(figure.add_subplot(), model)
        return figure
    rows = _rows_to_draw(model, params, exclude)
    columns = min(len(rows), max(3, math.ceil(math.sqrt(len(rows)))), _MOST_COLUMNS)
    width = max(_LEAST_WIDTH, columns * _COLUMN + _MARGIN)
    cell_width = (width - _MARGIN) / columns
    panel_width, panel_height = cell_width - _GAP, min(cell_width - _GAP, 3.0) * 0.8
    height = _CHART + math.ceil(len(rows) / columns) * (panel_height + _CAPTION) + _GAP
    side = round(panel_height * _PIXELS_PER_INCH)
    pictures = [picture(ref, side) for ref in rows]
    # Placed by hand, since a layout engine takes many seconds over a hundred panels.
    figure = pyplot.figure(figsize=(width, height), layout="none")

    def place(top: float, left: float, across: float, down: float) -> "Axes":
        return figure.add_axes(
            (left / width, 1 - (top + down) / height, across / width, down / height)
        )

    _draw_chart(place(0.45, _MARGIN, width - _MARGIN - _GAP, _CHART - 1), list(rows.values()))
    for index, (row, image) in enumerate(zip(rows.values(), pictures, strict=True)):
        line, column = divmod(index, columns)
        top = _CHART + _CAPTION + line * (panel_height + _CAPTION)
        axes = place(top, _MARGIN + column * cell_width, panel_width, panel_height)
        _draw_picture(axes, index + 1, row, image, panel_width)
    return figure


def _rows_to_draw(model: nn.Module, params: Params, exclude: Params) -> dict[ParamRef, SummaryRow]:
    check_module(model)
    helpers = helper_modules(model)
    refs = param_refs(model)
    if params is not None or exclude is not None:
        refs = choose_params(model, "*" if params is None else params, exclude)
    rows = {ref: row for ref in refs if (row := count_elements(ref, helpers)).total}
    if params is None:
        usual = {
            ref: row
            for ref, row in rows.items()
            if ref.owners[0][0] not in helpers
            and (len(row.shape) > 1 or row.closed or row.total not in (row.trainable, row.frozen))
        }
        rows = usual or rows
    if not 0 < len(rows) <= _MOST_PARAMETERS:
        raise MaskError(
            f"{type(model).__name__}: has {len(rows):,} parameters to draw, expected 1 to "
            f"{_MOST_PARAMETERS:,}. Choose some with params=, or pass a submodule."
        )
    return rows


def _draw_chart(axes: "Axes", rows: list[SummaryRow]) -> None:
    from matplotlib.ticker import FuncFormatter

    numbers = range(1, len(rows) + 1)
    densities = [row.density for row in rows]
    # A bar is as high as the density, and divided as the unpruned elements are.
    trainable = [row.density * row.trainable / max(row.total - row.pruned, 1) for row in rows]
    axes.bar(numbers, densities, color=COLOURS["frozen"])
    axes.bar(numbers, trainable, color=COLOURS["trainable"])
    positive = [share for share in densities if share > 0]
    if positive and min(positive) < max(positive) / 100:
        axes.set_yscale("log")
        axes.set_ylim(min(positive) / 3, max(positive) * 1.2)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: percent(share)))
    axes.set_xticks(numbers[:: math.ceil(len(rows) / _MOST_TICKS)])
    axes.set(xlim=(0.3, len(rows) + 0.7), ylabel="density", xlabel="parameter")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{percent(overall_density(rows))} dense", loc="left", fontsize=11)
    _draw_legend(axes, has_gates=any(row.closed for row in rows))


def _draw_report(axes: "Axes", report: CompressionReport) -> None:
    places = range(len(report.kept))
    names = [_shortened(printable(name.removesuffix(".weight")), 60) for name in report.kept]
    bars = axes.barh(places, list(report.kept.values()), color=COLOURS["trainable"])
    axes.bar_label(bars, list(map(percent, report.kept.values())), fontsize=8, padding=2)
    axes.set_yticks(places, names, fontsize=8, parse_math=False, usetex=False)
    axes.set(xlim=(0, 1.08), ylim=(len(places), -1), xticks=[], xlabel="share of elements kept")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(f'how="{report.how}": {report.speedup:.2f}x faster', loc="left", fontsize=11)


def _draw_legend(axes: "Axes", *, has_gates: bool) -> None:
    from matplotlib.patches import Patch

    shown = {**dict(list(COLOURS.items())[: 2 + has_gates]), "pruned": (1.0, 1.0, 1.0)}
    handles = [Patch(facecolor=shown[name], edgecolor="0.6", label=name) for name in shown]
    axes.legend(
        handles=handles,
        ncols=len(handles),
        frameon=False,
        fontsize=9,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
    )


def _draw_picture(axes: "Axes", number: int, row: SummaryRow, image: Tensor, inches: float) -> None:
    rows, columns = as_matrix(row.shape)
    axes.imshow(image.numpy(), aspect="auto", interpolation="nearest", extent=(0, columns, rows, 0))
    axes.set(xticks=[], yticks=[])
    # Clear of the picture, whose outermost pixels may be the ones that matter.
    axes.spines[:].set(color="0.6", position=("outward", 1))
    size = 7 if inches < 2 else 9
    letters = int(inches * 125 / size) - len(f"{number}. ")
    name = _shortened(printable(row.name), letters)
    shape = "x".join(map(str, row.shape)) or "scalar"
    caption = f"{number}. {name}\n{shape}, {percent(row.density)} dense"
    # Dollar signs in a name are not mathematics. A fixed `y` spares measuring every caption.
    axes.set_title(caption, fontsize=size, pad=3, y=1, parse_math=False, usetex=False)


def _shortened(name: str, letters: int) -> str:
    """Shorten a name by dropping a final `.weight`, and then its start."""
    if len(name) > letters:
        name = name.removesuffix(".weight")
    return name if len(name) <= letters else "…" + name[1 - letters :]
