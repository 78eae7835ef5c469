"""Pickled schedules, losses, reports and callbacks of earlier releases."""

from maskgrad.migrations.unpickling import Upgrade

MOVED: dict[str, str] = {
    "diagnostics.census:Row": "diagnostics.census:SummaryRow",
    "pruning.schedules.resuming:Spare": "pruning.schedules.resuming:ResumeHook",
    "pruning.schedules.resuming:alarm": "migrations.training:idle_hook",
}
UPGRADES: dict[str, Upgrade] = {}


def idle_hook(*_: object) -> None:
    """Stand in for a forward pre-hook that warned once, and did nothing in a copy."""
