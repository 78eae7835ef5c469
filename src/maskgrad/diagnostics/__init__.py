"""Seeing what trains, and why something does not."""

from maskgrad.diagnostics.auditing import audit
from maskgrad.diagnostics.plotting import plot
from maskgrad.diagnostics.response import responds
from maskgrad.diagnostics.summarizing import summary

__all__ = ["audit", "plot", "responds", "summary"]
