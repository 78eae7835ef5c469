"""Checks that this release of torch shows the audit what it needs to see."""

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.running import leaf_of, node_of
from maskgrad.diagnostics.auditing.recording.forward import ForwardTrace


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return tensor.neg()


@_torch.checked_once("mg.audit may miss a fault, or blame the wrong operation for it")
def check_tracing() -> bool:
    """Trace a step with a known answer for each thing that torch does not promise.

    Those are the order of autograd's nodes, the leaf of a node, the base of a view, the sign of
    being inside an `autograd.Function`, and which calls reach a `TorchFunctionMode`.
    """
    model, leaf = nn.Tanh(), torch.ones((), requires_grad=True, device="cpu")
    stale = leaf * 2
    passes: list[object] = []
    trace = ForwardTrace(model, lambda _: None, lambda *call: passes.append(call))
    with trace:
        output = model(stale)
        _ = output.data
        _Opaque.apply(output)
        with torch.no_grad():
            output.neg()
        output.backward()
    site = trace.sites.of(output.grad_fn)
    return (
        site is not None
        and (site.operation, site.module) == ("tanh", "Tanh")
        and list(trace.older) == [stale.grad_fn]
        and [cut.reason for cut in trace.cuts] == ["detach", "function", "no_grad"]
        and len(passes) == 1
        and leaf_of(node_of(leaf)) is leaf
        and _torch.is_view_of_leaf(leaf.view(1))
        and not _torch.is_view_of_leaf(stale.view(1))
    )
