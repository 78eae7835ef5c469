"""Explaining a training step: `step` runs and watches it, and the checks read what it saw."""
