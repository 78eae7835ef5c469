"""`requires_grad` for single elements of PyTorch tensors."""
# ruff: noqa

from maskgrad.errors import MaskError, MaskWarning

from maskgrad.core import *
from maskgrad.diagnostics import *
from maskgrad.gating import *
from maskgrad.layers import *
from maskgrad.losses import *
from maskgrad.pruning import *
from maskgrad.storage import *
