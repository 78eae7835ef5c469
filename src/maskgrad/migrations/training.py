"""Pickled schedules, losses, reports and callbacks of earlier releases."""

from maskgrad.migrations.unpickling import Upgrade

MOVED: dict[str, str] = {
    "diagnostics.census:Row": "diagnostics.census:SummaryRow",
}
UPGRADES: dict[str, Upgrade] = {}
