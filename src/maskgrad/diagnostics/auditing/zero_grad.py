"""`zero-grad`: where a gradient that reaches a parameter became all zero."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from maskgrad.diagnostics.auditing.report import Finding
from maskgrad.diagnostics.auditing.sites import CallSite
from maskgrad.diagnostics.auditing.step import TracedStep
from maskgrad.diagnostics.auditing.values import GradLevel

_CODE = "zero-grad"
_STEPPED = ("round", "floor", "ceil", "trunc", "sign", "sgn")
_FLAT = ("relu", "clamp", "clip", "hard", "sigmoid", "tanh", "softmax", "threshold")


def explain_zero(
    step: TracedStep, parameters: Mapping[str, Tensor], empty: Sequence[Finding]
) -> Iterator[Finding]:
    """A finding for each of `parameters`, whose gradient is all zero.

    `empty` holds the findings of wholly pruned weights, which may be the cause.
    """
    by_layer = {finding.name.rpartition(".")[0]: finding for finding in empty}
    for name, parameter in parameters.items():
        senders = step.flow.senders(parameter)
        if any(sent > GradLevel.ZERO for sent in senders.values()):
            yield Finding(
                _CODE,
                name,
                "A gradient arrives, but only at elements that are frozen, pruned or zeroed by a "
                "hook.",
                "Audit a batch that uses its trainable elements, or release the right ones with "
                "mg.unfreeze or mg.unprune.",
            )
            continue
        site = step.trace.sites.of(step.flow.source(parameter, GradLevel.ZERO))
        # A bias just before a softmax or a batch norm, like an attention key's, cancels out of
        # its own layer's sound gradient. It is redundant, and whether it is exactly zero is luck.
        is_bias = "bias" in name.rpartition(".")[2]
        if site and (cause := by_layer.get(site.name)):
            message = f"It vanishes going backward through {site}: {cause.name} is wholly pruned."
            yield Finding(_CODE, name, f"Its gradient is all zero. {message}", cause.fix)
        elif not (site and is_bias and site in map(step.trace.sites.of, senders)):
            where = f" It vanishes going backward through {site}." if site else ""
            yield Finding(_CODE, name, f"Its gradient is all zero.{where}", _fix(site))


def _fix(site: CallSite | None) -> str:
    operation = site.operation if site else ""
    if operation.startswith(_STEPPED):
        return "That function is flat. Let the gradient through with x + (f(x) - x).detach()."
    if operation.startswith(_FLAT):
        return (
            "All its inputs lie where it is flat. Normalise them or initialise the layer before "
            "it anew, or use a function with a slope there, such as leaky_relu."
        )
    if site is None or site.module is None:
        return (
            "Check that the loss's mask keeps something and is not inverted, that its weight is "
            "not zero, and that the batch is not fitted exactly."
        )
    return (
        "Its other operand, an input, weight or mask, is all zero and will stay so. Give that "
        "other values, or release it with mg.unprune or mg.unfreeze."
    )
