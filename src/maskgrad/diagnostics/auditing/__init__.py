"""Explains a training step: `recording` runs and watches it, and `checks` read what it saw."""

from maskgrad.diagnostics.auditing.audit import audit
from maskgrad.diagnostics.auditing.report import Finding, Report

__all__ = ["Finding", "Report", "audit"]
