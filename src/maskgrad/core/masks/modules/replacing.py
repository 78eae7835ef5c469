"""What becomes of masks when a tool puts something else in their parameter's place."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks.modules.statistics import pass_on_statistics
from maskgrad.core.masks.optimizers import require_new_masks
from maskgrad.core.masks.tensors import ParamMasks, bits, masks_on
from maskgrad.core.selection import ParamRef, param_refs
from maskgrad.errors import MaskError


def check_can_follow(masks: ParamMasks, quantized: Tensor) -> None:
    """Raise unless a quantized weight, which masks cannot hold, keeps its elements by itself."""
    pruned = masks.mask("pruned")
    try:
        zeros_stay = pruned is None or not quantized.dequantize()[pruned.to(quantized.device)].any()
    except (RuntimeError, IndexError):
        zeros_stay = False
    if quantized.requires_grad or not zeros_stay:
        raise MaskError(
            f"{masks.name}: is masked, and a {type(quantized).__name__} of {quantized.dtype} in "
            "its place would not keep its frozen and pruned elements. Choose a scheme that keeps "
            "zeros and does not train, or give the masks up with mg.bake before quantizing."
        )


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
    """The masks for a weight that a removed norm has folded from a direction and a scale."""
    masked = [masks for masks in originals if masks.has_elements]
    if not masked:
        return None
    heir = ParamMasks(masked[0].name, parameter.shape)
    for masks in masked:
        is_direction = masks.shape == parameter.shape
        if masks.clamp or ("frozen" in masks.keep_bits and not is_direction):
            require_new_masks(parameter, f"{masks.name}: was folded into a weight of another scale")
        for kind, keep in masks.keep_bits.items():
            # A zero of either factor is a zero of the weight.
            if is_direction or kind == "pruned":
                held = (keep == 0).expand(parameter.shape).to(parameter.device)
                new = bits.keep_bits_without(held, parameter.detach())
                heir.keep_bits[kind] = heir.keep_bits.get(kind, new) & new
    return heir


def on_replacing_child(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """A global hook: pass on frozen statistics, and notice a resized copy without masks."""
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
            event = "its layer was replaced by a copy, as by resize_token_embeddings"
            require_new_masks(copy.parameter, f"{name}.{ref.name}: {event}")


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
