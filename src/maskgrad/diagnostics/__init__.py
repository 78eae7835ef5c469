"""Seeing what trains, and why something does not."""

from maskgrad.diagnostics.auditing.audit import audit
from maskgrad.diagnostics.response import responds

__all__ = ["audit", "responds"]
