"""What becomes of masks when a tool puts something else in their parameter's place."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks.param_masks import ParamMasks
from maskgrad.core.masks.statistics import pass_on_statistics
from maskgrad.core.masks.tensor_hooks import masks_on
from maskgrad.core.selection import ParamRef, param_refs
from maskgrad.errors import MaskError, warn


def can_follow(masks: ParamMasks, parameter: Tensor) -> bool:
    """False for a quantized weight, whose elements have no bits of their own. Says what is lost."""
    if not (masks.has_elements and is_quantized(parameter)):
        return True
    pruned = masks.mask("pruned")
    try:
        zeros_stay = pruned is None or not parameter.dequantize()[pruned.to(parameter.device)].any()
    except (RuntimeError, IndexError):
        zeros_stay = False
    # A weight that cannot train needs no masks to stay as it is.
    if parameter.requires_grad or not zeros_stay:
        warn(
            f"{masks.name}: was replaced by a {type(parameter).__name__} of {parameter.dtype}, "
            "which masks cannot follow, so its frozen and pruned elements may change. Call mg.bake "
            "before quantizing, and choose a scheme that keeps zeros."
        )
    return False


def check_has_elements(ref: ParamRef, *, whole: bool = False) -> None:
    """Raise unless the parameter's single elements, or with `whole` all at once, can be held."""
    parameter = ref.parameter
    hooks = [getattr(module, "_hf_hook", None) for module, _ in ref.owners]
    if is_quantized(parameter) and not whole:
        problem = (
            f"is a {type(parameter).__name__}, whose single elements cannot be held. Mask the "
            "model first, and quantize it afterwards."
        )
    elif parameter.is_meta and any(getattr(hook, "offload", False) for hook in hooks):
        problem = (
            "is offloaded by accelerate, so the masks would not reach its values. Mask the model "
            "before offloading it, or load it without a device_map."
        )
    elif parameter.is_inference():
        problem = (
            "was made under torch.inference_mode(), so autograd cannot hook it. Create or load the "
            "model outside that mode."
        )
    else:
        return
    raise MaskError(f"{ref.name}: {problem}")


def is_quantized(parameter: Tensor) -> bool:
    """Whether its memory holds something other than its floating-point elements."""
    is_number = parameter.is_floating_point() or parameter.is_complex()
    return not is_number or (_torch.is_wrapper(parameter) and not is_sharded(parameter))


def inherited(originals: Iterable[ParamMasks], parameter: Tensor) -> ParamMasks | None:
    """The masks for a weight that a removed norm has folded from these parameters."""
    masked = [masks for masks in originals if masks.has_elements]
    # A norm scales its direction, so zeros stay where they were, and bounds do not.
    heir = next((m for m in masked if m.shape == parameter.shape and not m.clamp), None)
    for masks in masked:
        if masks is not heir:
            warn(
                f"{masks.name}: was folded into a weight of another shape or scale, which its "
                "masks and bounds cannot follow. Set them again on that weight."
            )
    return heir


def check_departed(module: nn.Module, name: str, masks: ParamMasks) -> None:
    """For a parameter that its module no longer has: raise or warn if `name` escapes the masks."""
    if not masks.has_elements or not (
        parametrize.is_parametrized(module, name) or getattr(module, name, None) is not None
    ):
        return
    original = next((p for p in module.parameters() if masks_on(p) is masks), None)
    if original is None:
        raise MaskError(
            f"{masks.name}: is masked, but is now computed from other parameters, which the masks "
            "cannot follow. Drop them with mg.bake(module) and mask those parameters."
        )
    if parametrize.is_parametrized(module, name) and not _held_through(
        module, name, original, masks
    ):
        warn(
            f"{masks.name}: its masks now hold the original of a parametrization, but the weight "
            "that is computed from it may not be zero where pruned, still where frozen, or within "
            "its bounds. Use an element-wise parametrization that keeps zeros, or mg.masked."
        )


def _held_through(module: nn.Module, name: str, original: Tensor, masks: ParamMasks) -> bool:
    chain = module.get_submodule(f"parametrizations.{name}")
    was_training = chain.training
    try:
        # In `eval()`, a spectral norm leaves its buffers alone.
        with torch.inference_mode(False), torch.enable_grad():
            weight = chain.eval()()
    finally:
        chain.train(was_training)
    if weight.shape != original.shape or not _torch.has_values(weight) or is_sharded(weight):
        return True
    if masks.clamp:
        return False
    pruned, frozen = (masks.mask(kind) for kind in ("pruned", "frozen"))
    if pruned is not None and weight[pruned.to(weight.device)].any():
        return False
    if frozen is None or not (weight.requires_grad and original.requires_grad):
        return True
    # The gradient is masked, so what is left of it comes from trainable elements.
    noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    (gradient,) = torch.autograd.grad(weight, original, (noise * frozen.cpu()).to(weight))
    return not gradient.any()


def on_replacing_child(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A global hook: pass on frozen statistics, and warn of a resized copy without masks."""
    old = _torch.own_children(parent).get(name)
    if old is None or new is None or old is new:
        return
    pass_on_statistics(old, new)
    if type(new).__name__ != type(old).__name__ or any(child is old for child in new.modules()):
        return
    copies = {ref.name: ref for ref in param_refs(new)}
    for ref in param_refs(old):
        copy = copies.get(ref.name)
        if copy and _is_partly_held(ref) and not _is_partly_held(copy) and _starts_alike(ref, copy):
            warn(
                f"{name}.{ref.name}: its layer was replaced by a copy that has no masks, as by "
                "resize_token_embeddings. Mask the new layer again."
            )


def _is_partly_held(ref: ParamRef) -> bool:
    masks = masks_on(ref.parameter)
    return ref.has_fixed_masks or bool(masks and masks.has_elements)


@torch.no_grad()
def _starts_alike(first: ParamRef, second: ParamRef) -> bool:
    tensors = (first.parameter, second.parameter)
    if any(
        is_sharded(t) or is_quantized(t) or nn.parameter.is_lazy(t) or t.is_meta for t in tensors
    ):
        return False
    old, new = first.weight(), second.weight()
    if old.ndim != new.ndim:
        return False
    both = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
    return torch.equal(old[both], new[both].to(old))
