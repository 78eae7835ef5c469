"""Formats the tables, and puts them and the plot into the manual's page."""

import re
from pathlib import Path

from benchmarks.speed.contenders import PEERS

DOCS = Path(__file__).parents[2] / "docs"
CONTENDERS = ("SparseLinear", *PEERS)
HEADERS = {
    "models": ("Case", "Dense, ms", "Over the fastest", "Over plain", "Over compiled", "Target"),
    "peers": ("Layer", "Density", "Dense, ms", *CONTENDERS, "SparseLinear over plain"),
    "shapes": ("Layer", "Pattern", "Density", "Over the fastest", "Over plain"),
    "others": ("Case", "Measured", "Target"),
}


def table(title, rows, *, targets=True):
    """One of the tables, in Markdown. The targets are for contributors, and not for the page."""
    cells = {"models": _model_row, "peers": _peer_row, "shapes": _shape_row}.get(title, tuple)
    lines = (HEADERS[title], ["---"] * len(HEADERS[title]), *map(cells, rows))
    if not targets and HEADERS[title][-1] == "Target":
        lines = [line[:-1] for line in lines]
    return "\n".join(f"| {' | '.join(map(_escape, line))} |" for line in lines)


def write(tables):
    """Replace each table, which follows a comment with its title, and the plot."""
    path = DOCS / "benchmarks.md"
    text = path.read_text(encoding="utf-8")
    for title, rows in tables.items():
        before, after = re.split(rf"<!-- {title} -->\n(?:\n(?:\|.*\n)+)?", text)
        text = f"{before}<!-- {title} -->\n\n{table(title, rows, targets=False)}\n{after}"
    path.write_text(text, encoding="utf-8")
    _plot(tables["peers"]).savefig(DOCS / "benchmarks.png", dpi=110)


def _model_row(row):
    case, found, target = row
    if isinstance(found, str):
        return case, "", found, "", "", target
    ratios = (_ratio(found[key]) for key in ("fastest", "plain", "compiled"))
    missed = ", missed" if round(found["fastest"], 2) < target else ""
    return case, _number(found["dense_ms"]), *ratios, f"{target}{missed}"


def _peer_row(cell):
    speed_ups = [_ratio(_speed_up(cell, name)) for name in CONTENDERS]
    dense = _number(1000 * _fastest_dense(cell))
    return cell["layer"], f"{cell['density']:.0%}", dense, *speed_ups, _over_plain(cell)


def _shape_row(cell):
    speed_ups = _ratio(_speed_up(cell, "SparseLinear")), _over_plain(cell)
    return cell["layer"], cell["pattern"], f"{cell['density']:.1%}", *speed_ups


def _fastest_dense(cell):
    return min(time for name, time in cell["seconds"].items() if name in ("dense", "oneDNN"))


def _speed_up(cell, name):
    return _fastest_dense(cell) / cell["seconds"][name] if name in cell["seconds"] else None


def _over_plain(cell):
    return _ratio(cell["seconds"]["dense"] / cell["seconds"]["SparseLinear"])


def _ratio(value):
    return "" if value is None else f"{value:.{2 if value < 10 else 0}f}"


def _number(value):
    return f"{value:.{2 if value < 1 else 1 if value < 100 else 0}f}"


def _escape(text):
    text = re.sub(r"(?<=\d)x\b|(?<=\d)x(?=\d)", "\N{MULTIPLICATION SIGN}", str(text))
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")


def _plot(cells):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, layer in zip(panels, dict.fromkeys(cell["layer"] for cell in cells), strict=False):
        for name, marker in zip(CONTENDERS, "os^", strict=True):
            points = [
                (100 * cell["density"], _speed_up(cell, name))
                for cell in cells
                if cell["layer"] == layer and name in cell["seconds"]
            ]
            axes.loglog(*zip(*points, strict=True), marker=marker, label=name)
        axes.axhline(1, color="gray", linestyle="--", label="the fastest dense")
        axes.set(title=layer, xlabel="Density, %")
        for set_ticks, ticks in (
            (axes.set_xticks, (1, 2, 5, 10, 20, 50, 100)),
            (axes.set_yticks, (0.5, 1, 2, 5, 10, 20, 50)),
        ):
            set_ticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Speed-up, forward plus backward")
    panels[0].legend()
    return figure
