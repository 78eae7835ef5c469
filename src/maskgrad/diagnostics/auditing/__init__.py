"""Explaining a training step: `step` runs and watches it, and the checks read what it saw."""

from maskgrad.diagnostics.auditing.audit import audit
from maskgrad.diagnostics.auditing.graph import leaf_of, leaves, node_of, upstream
from maskgrad.diagnostics.auditing.report import Finding, Report

__all__ = ["Finding", "Report", "audit", "leaf_of", "leaves", "node_of", "upstream"]
