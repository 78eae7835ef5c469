"""Pickled scores and one-shot pruning of earlier releases."""

from maskgrad.migrations.unpickling import Upgrade

MOVED: dict[str, str] = {}
UPGRADES: dict[str, Upgrade] = {}
