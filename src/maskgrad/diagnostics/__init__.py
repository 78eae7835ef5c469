"""Seeing what trains, and why something does not."""

from maskgrad.diagnostics.auditing import Finding, Report, audit
from maskgrad.diagnostics.census import SummaryRow
from maskgrad.diagnostics.plotting import plot
from maskgrad.diagnostics.response import responds
from maskgrad.diagnostics.summarizing import Summary, summary

__all__ = ["Finding", "Report", "Summary", "SummaryRow", "audit", "plot", "responds", "summary"]
