"""`no-grad` and `zero-grad`: why the loss does not reach a parameter, or gives it only zeros."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from maskgrad.core.running import leaf_tensors, upstream
from maskgrad.diagnostics.auditing.recording import CallSite, GradLevel, GraphCut, TracedStep
from maskgrad.diagnostics.auditing.report import Finding

# By the reason of a cut: what it does, and the remedy.
_CUTS = {
    "detach": (
        "detaches it",
        "Remove the detach() or .data; to stop only some elements, use mg.stop_grad.",
    ),
    "python": (
        "copies the numbers out of it",
        "Stay with tensors: combine losses with torch.stack or sum, and keep .item(), float(), "
        "NumPy and torch.tensor([...]) for logging.",
    ),
    "no_grad": (
        "runs under torch.no_grad() or inference mode",
        "Move it out of that block.",
    ),
    "function": (
        "runs inside an autograd.Function or reentrant checkpoint that passes no gradient back",
        "Give a checkpoint use_reentrant=False. Give a Function the tensor as an argument, and "
        "return its gradient.",
    ),
    "operation": (
        "has no derivative",
        "Compute the loss from the scores before it, or use a smooth stand-in such as sigmoid "
        "or softmax.",
    ),
}
_OR_FREEZE = "If it is not meant to train, say so with mg.freeze."
_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "sgn")
_SATURATING = ("relu", "clamp", "clip", "hard", "sigmoid", "tanh", "softmax", "threshold")


def explain_absent(step: TracedStep, parameters: Mapping[str, Tensor]) -> Iterator[Finding]:
    """Yield a finding for each of `parameters`, which got no gradient."""
    cuts = _blamed_cuts(step) if parameters else {}
    wrapped = {
        id(leaf): site for _, site, node in step.new_leaves if node for leaf in leaf_tensors([node])
    }
    for name, parameter in parameters.items():
        use, index = step.trace.first_uses.get(id(parameter)), cuts.get(id(parameter))
        # A cut whose values are not seen to reach the loss may be that of a metric.
        is_certain = index is not None and _reaching(step) >> index & 1
        if id(parameter) in wrapped and not is_certain:
            message = (
                f"The graph is cut after {wrapped[id(parameter)]}: its result becomes a new leaf."
            )
            fix = "Use the result as it is, without nn.Parameter(...) or Variable(...) around it."
        elif index is not None:
            cut = step.trace.cuts[index]
            message = _describe(step, cut, bool(step.trace.reentered >> index & 1))
            fix = _CUTS[cut.reason][1]
        elif use is not None:
            message = f"It is used by {use}, but the loss does not depend on the result."
            fix = "Use that result in the loss."
        else:
            message = "The step never uses it."
            fix = "Call its module in the forward pass, or audit a batch that needs it."
        yield Finding("no-grad", name, message, f"{fix} {_OR_FREEZE}")


def nothing_trains(name: str) -> Finding:
    """Build the finding for a model that is wholly frozen."""
    return Finding(
        "no-grad",
        name,
        "No parameter of the model requires grad, and neither does the loss.",
        "Release what should train with mg.unfreeze or mg.train_only.",
    )


def _reaching(step: TracedStep) -> int:
    """Return the set of cuts whose values reach the loss."""
    return functools.reduce(operator.or_, map(step.trace.cuts_behind, step.losses), 0)


def _blamed_cuts(step: TracedStep) -> dict[int, int]:
    """Map each leaf's `id` to the cut (a break in the graph) that explains its missing gradient.

    Most cuts are harmless, such as those for a metric. Prefer a cut whose values reach the loss,
    then one whose values became Python numbers, and among equals the latest.
    """
    trace, reaching = step.trace, _reaching(step)
    suspects = [i for i in range(len(trace.cuts)) if (reaching | trace.escaped) >> i & 1]
    # Whatever runs inside a Function looks cut, although its backward usually passes a gradient.
    suspects.sort(key=lambda i: (trace.cuts[i].reason != "function", reaching >> i & 1, i))
    blamed: dict[int, int] = {}
    seen: set[Node] = set()
    for index in reversed(suspects):
        for source in trace.cuts[index].sources:
            for leaf in [source] if isinstance(source, Tensor) else leaf_tensors([source], seen):
                blamed.setdefault(id(leaf), index)
    return blamed


def _describe(step: TracedStep, cut: GraphCut, reenters_model: bool) -> str:
    effect = f"{cut.site} {_CUTS[cut.reason][0]}"
    if cut.site.module is None and not reenters_model:
        return f"The graph is cut in the loss itself: {effect}."
    computed = [source for source in cut.sources if not isinstance(source, Tensor)]
    if cut.reason == "no_grad" and not computed:
        # The same for all the parameters of a block, so that they share a row of the table.
        return f"The graph is cut at its use, which {_CUTS[cut.reason][0]} ({cut.site.line})."
    for site in filter(None, map(step.trace.sites.of, upstream(computed))):
        if site.module not in (None, cut.site.module):
            return f"The graph is cut after {site.module}: {effect}."
    return f"The graph is cut in {cut.site.module or 'the closure'}: {effect}."


def explain_zero(
    step: TracedStep, parameters: Mapping[str, Tensor], empty: Sequence[Finding]
) -> Iterator[Finding]:
    """Yield a finding for each of `parameters`, whose gradient is all zero.

    `empty` holds the findings of wholly pruned weights, which may be the cause.
    """
    by_layer = {finding.name.rpartition(".")[0]: finding for finding in empty}
    for name, parameter in parameters.items():
        senders = step.flow.senders(parameter)
        if any(sent > GradLevel.ZERO for sent in senders.values()):
            yield Finding(
                "zero-grad",
                name,
                "A gradient arrives, but only at elements that are frozen, pruned or zeroed by a "
                "hook.",
                "Audit a batch that uses its trainable elements, or release the right ones with "
                "mg.unfreeze or mg.unprune.",
            )
            continue
        site = step.trace.sites.of(step.flow.source(parameter, GradLevel.ZERO))
        # A bias just before a softmax or a batch norm, like an attention key's, has no effect on
        # the output. That is no fault, and rounding decides whether its gradient is exactly zero.
        is_bias = "bias" in name.rpartition(".")[2]
        if site and (cause := by_layer.get(site.name)):
            message = f"It vanishes going backward through {site}: {cause.name} is wholly pruned."
            yield Finding("zero-grad", name, f"Its gradient is all zero. {message}", cause.fix)
        elif not (site and is_bias and site in map(step.trace.sites.of, senders)):
            where = f" It vanishes going backward through {site}." if site else ""
            yield Finding(
                "zero-grad", name, f"Its gradient is all zero.{where}", _fix_for_zero(site)
            )


def _fix_for_zero(site: CallSite | None) -> str:
    operation = site.operation if site else ""
    if operation.startswith(_STEP_FUNCTIONS):
        return "That function is flat. Let the gradient through with x + (f(x) - x).detach()."
    if operation.startswith(_SATURATING):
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
