"""Masking the gradients of the tensors that `torch.func.functional_call` puts into a module."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.masks.modules.module_record import MaskRecord


def stop_held_gradients(module: nn.Module, masked: Iterable[tuple[nn.Module, MaskRecord]]) -> None:
    """For the forward pass that `module` is starting: give held elements of stand-ins no gradient.

    A gradient hook would miss forward mode, and stay on the caller's tensor. So each stand-in is
    replaced by an equal tensor until the pass ends, and then put back, since `functional_call`
    writes what it finds in the module into the caller's dict. A computed tensor, such as
    `weight * mask`, is left alone, because what it is computed from needs the whole gradient.
    """
    replaced: list[tuple[dict[str, Tensor], str, Tensor]] = []
    for owner, record in masked:
        table = cast(dict[str, Tensor], _torch.own_parameters(owner))
        for name in record.by_name:
            tensor = table.get(name)
            if (
                tensor is not None
                and record.is_stand_in(name, tensor)
                and not _torch.is_computed(tensor)
            ):
                table[name] = _stopped(tensor, record, name)
                replaced.append((table, name, tensor))

    def put_back() -> None:
        for table, name, tensor in replaced:
            table[name] = tensor

    if replaced:
        _torch.run_after_this_call(module, put_back)


def refuse_compiled_transform(module: nn.Module, record: MaskRecord) -> None:
    """Dynamo can neither trace `stop_held_gradients` nor leave the graph inside a transform."""
    for name in record.by_name:
        tensor = _torch.own_parameters(module).get(name)
        if tensor is not None and not isinstance(tensor, nn.Parameter):
            _torch.raise_while_tracing(
                f"{name}: is masked, and a compiled torch.func transform would give its held "
                "elements a gradient. Call the transform outside torch.compile, or mg.pack first."
            )


def _stopped(tensor: Tensor, record: MaskRecord, name: str) -> Tensor:
    if record.is_wholly_frozen(name):
        # Still part of the graph, so that `autograd.grad` returns zeros for it.
        kept = [torch.zeros((), dtype=torch.bool)]
    else:
        kept = [keep != 0 for keep in record.by_name[name].keep_bits.values()]
    result = tensor
    for keep in kept:
        result = torch.where(keep.to(tensor.device), result, tensor.detach())
    return result
