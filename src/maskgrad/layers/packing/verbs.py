"""`pack` and `unpack`."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from maskgrad.core.computed import (
    adapt_parents,
    add_transform,
    check_loads_early,
    compute,
    remove_transform,
    stop_checking_loads,
    transforms_of,
)
from maskgrad.core.distributed import is_sharded, replica_groups
from maskgrad.core.masks import (
    Model,
    bounds_of,
    is_quantized,
    mask_state,
    masks_of,
    set_bounds,
    uninterrupted,
    watch_children,
)
from maskgrad.core.selection import ParamRef, check_module, param_refs
from maskgrad.errors import MaskError
from maskgrad.interop import adapt_enclosing_models
from maskgrad.layer_types import weight_type
from maskgrad.layers.packing.packed_weight import PackedWeight
from maskgrad.layers.packing.transform import PackTransform, swap_parameter


def pack(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Replace each pruned or partly frozen parameter by a 1-D `<name>_values`. Returns `model`.

    The values are the elements that are neither pruned nor frozen, in row-major order, and keep the
    parameter's `requires_grad`. Gradients and optimizer state shrink to them, and linear,
    convolutional, recurrent, attention and embedding layers skip the pruned elements. Ties are
    kept. Make the optimizer, and wrap in DDP or FSDP2, afterwards.

    Args:
        model: A module with frozen or pruned elements.
        dtype: That of the new parameters, such as float32 over a bf16 model; by default, the
            weight's. Parameters that train whole keep theirs.

    >>> import torch, maskgrad as mg
    >>> layer = mg.pack(mg.train_only(torch.nn.Linear(100, 100), mg.at[0, :3]))
    >>> [(name, p.shape) for name, p in layer.named_parameters() if p.requires_grad]
    [('weight_values', torch.Size([3]))]
    """
    check_module(model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise MaskError(f"dtype: got {dtype!r}, expected a floating-point dtype or None.")
    replicated = replica_groups(model)
    with torch.inference_mode(False), torch.no_grad():
        plans = []
        for ref in param_refs(model):
            if _has_masked_elements(ref):
                _check_packable(ref, replicated)
                plans.append((ref, *_split(ref, dtype)))
        with uninterrupted():
            for ref, values, transform in plans:
                stored = [(module, transform.stored_name(name)) for module, name in ref.owners]
                bounds = bounds_of(ref)
                swap_parameter(ref.parameter, values, ref.owners, stored, f"{ref.name}: was packed")
                add_transform(ref.owners, transform, first=True)
                set_bounds(
                    ParamRef(ref.name, values, owners=stored, storage=transform.weight), bounds
                )
            if plans:
                check_loads_early(model)
                adapt_parents(model)
                adapt_enclosing_models(model)
            watch_children(model)
    return model


def unpack(model: Model) -> Model:
    """Undo `pack`, with the current values and the same masks. Returns `model`.

    The weights are new parameters, so make a new optimizer afterwards.

    >>> import torch, maskgrad as mg
    >>> layer = mg.pack(mg.train_only(torch.nn.Linear(8, 4), {"weight": mg.at[0]}))
    >>> [(name, tuple(p.shape)) for name, p in sorted(mg.unpack(layer).named_parameters())]
    [('bias', (4,)), ('weight', (4, 8))]
    """
    check_module(model)
    replicated = replica_groups(model)
    refs = [ref for ref in param_refs(model) if isinstance(ref.storage, PackedWeight)]
    for ref in refs:
        _check_not_distributed(ref, replicated)
    with torch.inference_mode(False), uninterrupted():
        for ref in refs:
            module, name = ref.readers[0]
            remove_transform(ref.readers, transforms_of(module)[name][0])
        stop_checking_loads(model)
        adapt_parents(model)
        watch_children(model)
    return model


def _has_masked_elements(ref: ParamRef) -> bool:
    if isinstance(ref.storage, PackedWeight) or masks_of(ref) is None:
        return False
    state = mask_state(ref)
    if not state.requires_grad:
        # Such a parameter has no gradient to shrink, so only pruning makes it worth packing.
        return bool(state.pruned.any()) and not is_quantized(ref.parameter)
    # One with no trainable element is packed too, or an optimizer would keep state for all of it.
    return not state.trainable.all()


def _check_packable(ref: ParamRef, replicated: Container[int]) -> None:
    ref.check_computable()
    _check_not_distributed(ref, replicated)
    for module, name in ref.owners:
        _check_product(ref, module, name)
        for needed in (f"{name}_{ending}" for ending in ("values", "positions", "pattern", "base")):
            if hasattr(module, needed):
                raise MaskError(
                    f"{ref.name}: packing needs the name {needed}, which its module uses. "
                    "Rename that attribute."
                )


def _check_product(ref: ParamRef, module: nn.Module, name: str) -> None:
    """The kernels stand in for `forward`, so check that a user's layer is what it declares."""
    entry, weight = weight_type(type(module), name), ref.parameter
    if not (entry and entry.product == "linear" and weight.ndim == 2):
        return
    if entry.layer.__module__.startswith(("torch.", "transformers.", "maskgrad.")):
        return
    if weight.is_meta:
        raise MaskError(
            f"{ref.name}: is on the meta device, so the product that {entry.layer.__name__} is "
            "registered with cannot be tried. Load its values before packing."
        )
    weight = compute(module, name) if entry.axes.outputs == 0 else compute(module, name).mT
    x = torch.randn(
        8, weight.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu"
    ).to(weight)
    expected = nn.functional.linear(x, weight, getattr(module, "bias", None))
    found = entry.layer.forward(module, x)
    is_alike = isinstance(found, Tensor) and found.shape == expected.shape
    if (
        not is_alike
        or (found - expected).norm() > torch.finfo(x.dtype).eps ** 0.5 * expected.norm()
    ):
        raise MaskError(
            f"{ref.name}: {entry.layer.__name__} is registered with product='linear', but its "
            "forward is not that product plus `bias`. Check outputs= and inputs=, or register it "
            "without product=."
        )


def _check_not_distributed(ref: ParamRef, replicated: Container[int]) -> None:
    if is_sharded(ref.parameter):
        raise MaskError(
            f"{ref.name}: is sharded, and FSDP2 cannot take a new parameter. Pack before "
            "fully_shard, on the meta device if need be; mg.save and mg.load carry the weights "
            "between packed and plain models."
        )
    if id(ref.parameter) in replicated:
        raise MaskError(
            f"{ref.name}: DistributedDataParallel would not see its new parameter. Call this on "
            "the bare model, and wrap it afterwards."
        )


def _split(ref: ParamRef, dtype: torch.dtype | None) -> tuple[nn.Parameter, PackTransform]:
    weight = ref.parameter
    masks = masks_of(ref)
    assert masks is not None
    masks.rezero(weight, thorough=True)
    packed = PackedWeight(weight, mask_state(ref), ref.name)
    packed.turned_off_grad = masks.turned_off_grad
    if dtype is not None and weight.is_complex():
        dtype = dtype.to_complex()
    values = nn.Parameter(
        packed.pattern.gather(weight).to(dtype or weight.dtype), weight.requires_grad
    )
    if weight.grad is not None:
        values.grad = packed.pattern.gather(weight.grad.to_dense()).to(values.dtype)
    return values, PackTransform(packed)
