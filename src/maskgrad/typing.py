"""The types that calls take and return, for your own annotations.

>>> import torch, maskgrad as mg
>>> isinstance(mg.summary(torch.nn.Linear(2, 1)), mg.typing.Summary)
True
"""

from maskgrad.compression import CompressionReport
from maskgrad.core.selection import Index, Params, Selection, Selections
from maskgrad.diagnostics import Finding, Report, Summary, SummaryRow
from maskgrad.gating import Gates
from maskgrad.inference import FusedModel
from maskgrad.pruning import ExampleInputs, UnitGroup, UnitSlice
from maskgrad.storage import Loaded

__all__ = [
    "CompressionReport",
    "ExampleInputs",
    "Finding",
    "FusedModel",
    "Gates",
    "Index",
    "Loaded",
    "Params",
    "Report",
    "Selection",
    "Selections",
    "Summary",
    "SummaryRow",
    "UnitGroup",
    "UnitSlice",
]
