"""`running-statistics` and `shared-memory`: what changes although its parameter is frozen."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from maskgrad.core.masks import mask_state
from maskgrad.core.selection import ParamRef, helper_modules
from maskgrad.diagnostics.auditing.graph import leaves, node_of
from maskgrad.diagnostics.auditing.layers import LayerCalls
from maskgrad.diagnostics.auditing.report import Finding
from maskgrad.diagnostics.auditing.values import address


def check_statistics(model: nn.Module, calls: LayerCalls) -> Iterator[Finding]:
    """Find normalisations whose running statistics this step moved in a frozen channel."""
    of_gates = {id(parameter) for gate in helper_modules(model) for parameter in gate.parameters()}
    partly_trained = {
        id(ref.parameter)
        for ref in calls.refs
        if calls.fresh and not mask_state(ref).trainable.all()
    }
    for norm, given in calls.inputs.items():
        scale, moved = calls.ref(norm, "weight"), calls.moved_statistics(norm)
        if scale is None or moved is None:
            continue
        state = mask_state(scale)
        if not (state.effectively_frozen & ~state.pruned & moved).any():
            continue
        # Statistics must follow gates. So they must in sparse training from scratch, where the
        # norm is frozen merely for not being selected, and has learnt nothing that it could lose.
        from_scratch = norm in calls.fresh and not state.requires_grad
        followed = of_gates | partly_trained if from_scratch else of_gates
        if followed and given.requires_grad and followed & set(map(id, leaves([node_of(given)]))):
            continue
        yield Finding(
            "running-statistics",
            scale.name,
            "It has frozen channels whose running statistics still move in training mode, so "
            "their outputs in eval() change.",
            "Pass statistics=True to mg.freeze or mg.train_only, which holds them for the frozen "
            "channels.",
        )


def check_shared_memory(calls: LayerCalls) -> Iterator[Finding]:
    """Find wholly frozen parameters that a step moves through another view of their memory.

    A partly frozen one is put back after each step, whatever moved it.
    """
    by_storage: dict[tuple[torch.device, int], list[ParamRef]] = defaultdict(list)
    for ref in calls.refs:
        if ref.storage is None and (start := address(ref.parameter)):
            by_storage[ref.parameter.device, start].append(ref)
    for refs in by_storage.values():
        frozen = [ref for ref in refs if not ref.parameter.requires_grad]
        for other in refs if frozen else []:
            if not other.parameter.requires_grad:
                continue
            size = other.parameter.untyped_storage().nbytes()
            moving = torch.zeros(size, dtype=torch.bool, device=other.parameter.device)
            _bytes_of(other.parameter, moving).copy_(mask_state(other).trainable.unsqueeze(-1))
            for ref in frozen:
                if _bytes_of(ref.parameter, moving).any():
                    yield Finding(
                        "shared-memory",
                        ref.name,
                        f"It is frozen, but shares its memory with {other.name}, which trains "
                        "and so moves it.",
                        f"Freeze {other.name} too, or untie them: make one from a .clone().",
                    )


def _bytes_of(tensor: Tensor, flags: Tensor) -> Tensor:
    """Of one flag for each byte of a tensor's storage, its own, with the bytes on a last axis."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return flags.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)
