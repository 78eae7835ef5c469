"""Refusing a parametrization whose result would escape the masks of its weight."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks.tensors import ParamMasks, masks_on
from maskgrad.errors import MaskError

_EARLIER = "_maskgrad_earlier_memory"


def check_original(chain: nn.Module, original: Tensor) -> None:
    """As `register_parametrization` moves a weight into its list, before it changes the layer."""
    if not isinstance(chain, parametrize.ParametrizationList) or _torch.own_parameters(chain):
        return
    masks, earlier = masks_on(original), chain.__dict__.pop(_EARLIER, {})
    if masks and not _preserves_masks(list(chain), original, masks):
        original.data = earlier.get(id(original), original.data)
        raise _escape_error(masks)


def check_added(chain: nn.Module, name: str, function: nn.Module | None) -> None:
    """A global hook, for each function that a list of parametrizations takes."""
    if function is None or not isinstance(chain, parametrize.ParametrizationList):
        return
    if hasattr(function, "right_inverse") and not _torch.own_parameters(chain):
        # Torch is about to give the weight other memory, which a refusal has to undo. The list
        # does not have the weight yet, so this notes the memory of every masked one.
        tables = (record.parameters.values() for record in list(state.module_masks))
        masked = (p for table in tables for p in table if p is not None and masks_on(p))
        chain.__dict__[_EARLIER] = {id(parameter): parameter.data for parameter in masked}
    original = _torch.own_parameters(chain).get("original")
    masks = masks_on(original)
    # Masks that the list escapes already were put on its original on purpose.
    if original is None or not masks or not _preserves_masks(list(chain), original, masks):
        return
    if not _preserves_masks([*chain, function], original, masks):
        raise _escape_error(masks)


def check_departed(module: nn.Module, name: str, masks: ParamMasks) -> None:
    """For a parameter that its module no longer has: raise if other ones now make up `name`."""
    if not masks.has_elements or any(masks_on(p) is masks for p in module.parameters()):
        return
    if parametrize.is_parametrized(module, name) or getattr(module, name, None) is not None:
        raise MaskError(
            f"{masks.name}: is masked, but is now computed from other parameters, which the masks "
            "cannot follow. Drop them with mg.bake(module) and mask those parameters."
        )


def _escape_error(masks: ParamMasks) -> MaskError:
    return MaskError(
        f"{masks.name}: is masked, but the result of this parametrization would not be zero where "
        "pruned, constant where frozen, or within its bounds. Use an element-wise function that "
        "keeps zeros, or mg.masked. To mask the parametrization's input instead, register it "
        "first and then mask parametrizations.<name>.original."
    )


def _parametrized_weight(functions: Sequence[nn.Module], original: Tensor) -> Tensor:
    modes = {module: module.training for function in functions for module in function.modules()}
    try:
        for function in functions:
            # In `eval()`, a spectral norm leaves its buffers alone.
            original = function.eval()(original)
    finally:
        for module, mode in modes.items():
            module.training = mode
    return original


@torch.inference_mode(False)
@torch.enable_grad()
def _preserves_masks(functions: Sequence[nn.Module], original: Tensor, masks: ParamMasks) -> bool:
    if not (masks.has_elements and _torch.has_values(original)) or is_sharded(original):
        return True
    if masks.clamp:
        return False
    weight = _parametrized_weight(functions, original)
    if weight.shape != original.shape:
        return True
    pruned, frozen = masks.mask("pruned"), masks.mask("frozen")
    if pruned is not None and weight[pruned.to(weight.device)].any():
        return False
    if not (weight.requires_grad and original.requires_grad):
        return True
    held = torch.stack([mask.cpu() for mask in (pruned, frozen) if mask is not None]).any(0)
    noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    # The gradient is masked, so what is left of it comes from trainable elements.
    (gradient,) = torch.autograd.grad(weight, original, (noise * held).to(weight))
    return not gradient.any()
