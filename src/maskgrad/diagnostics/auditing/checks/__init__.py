"""Turns a recorded step into findings. Each file names the codes that it reports."""

from maskgrad.diagnostics.auditing.checks.attributes import (
    check_registered,
    check_stale,
    loose_attributes,
)
from maskgrad.diagnostics.auditing.checks.gradients import (
    explain_absent,
    explain_zero,
    nothing_trains,
)
from maskgrad.diagnostics.auditing.checks.masks import (
    EMPTY_LAYER,
    check_pruned,
    check_shared_memory,
    check_statistics,
)
from maskgrad.diagnostics.auditing.checks.non_finite import check_finite
from maskgrad.diagnostics.auditing.checks.optimizers import check_drift, check_membership
from maskgrad.diagnostics.auditing.checks.output import measure_output

__all__ = [
    "EMPTY_LAYER",
    "check_drift",
    "check_finite",
    "check_membership",
    "check_pruned",
    "check_registered",
    "check_shared_memory",
    "check_stale",
    "check_statistics",
    "explain_absent",
    "explain_zero",
    "loose_attributes",
    "measure_output",
    "nothing_trains",
]
