"""The masks and bounds of one tensor, and what they do to its values and its gradient."""

from maskgrad.core.masks.tensors import bits, coding
from maskgrad.core.masks.tensors.bits import is_empty, zero_dropped_
from maskgrad.core.masks.tensors.clamping import Clamp
from maskgrad.core.masks.tensors.coding import (
    CODINGS,
    decode_mask,
    decode_positions,
    encode_gaps,
    encode_mask,
    encode_positions,
)
from maskgrad.core.masks.tensors.limits import Bounds, Limit, as_limit_tensor, compact
from maskgrad.core.masks.tensors.param_masks import CodedMask, ParamMasks, StepId, in_shared_memory
from maskgrad.core.masks.tensors.tensor_hooks import (
    follow_copies,
    hook_tensor,
    is_bare,
    masks_on,
    unhook_tensor,
)

__all__ = [
    "CODINGS",
    "Bounds",
    "Clamp",
    "CodedMask",
    "Limit",
    "ParamMasks",
    "StepId",
    "as_limit_tensor",
    "bits",
    "coding",
    "compact",
    "decode_mask",
    "decode_positions",
    "encode_gaps",
    "encode_mask",
    "encode_positions",
    "follow_copies",
    "hook_tensor",
    "in_shared_memory",
    "is_bare",
    "is_empty",
    "masks_on",
    "unhook_tensor",
    "zero_dropped_",
]
