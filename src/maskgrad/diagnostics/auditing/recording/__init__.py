"""Runs a training step in a sandbox, and records its forward and backward passes."""

from maskgrad.diagnostics.auditing.recording.forward import GraphCut
from maskgrad.diagnostics.auditing.recording.layers import CHANNEL_NORMS, LayerCalls
from maskgrad.diagnostics.auditing.recording.origins import Origin
from maskgrad.diagnostics.auditing.recording.sandbox import Sandbox
from maskgrad.diagnostics.auditing.recording.self_test import check_tracing
from maskgrad.diagnostics.auditing.recording.sites import CallSite
from maskgrad.diagnostics.auditing.recording.step import TracedStep
from maskgrad.diagnostics.auditing.recording.values import GradLevel, address

__all__ = [
    "CHANNEL_NORMS",
    "CallSite",
    "GradLevel",
    "GraphCut",
    "LayerCalls",
    "Origin",
    "Sandbox",
    "TracedStep",
    "address",
    "check_tracing",
]
