"""`no-grad`: why the loss does not reach a parameter."""

import functools
import operator
from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.autograd.graph import Node

from maskgrad.diagnostics.auditing.graph import leaves, upstream
from maskgrad.diagnostics.auditing.report import Finding
from maskgrad.diagnostics.auditing.step import TracedStep
from maskgrad.diagnostics.auditing.trace import GraphCut

_CODE = "no-grad"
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


def explain_absent(step: TracedStep, parameters: Mapping[str, Tensor]) -> Iterator[Finding]:
    """A finding for each of `parameters`, which got no gradient."""
    cuts = _blamed_cuts(step) if parameters else {}
    wrapped = {id(leaf): site for _, site, node in step.wrapped if node for leaf in leaves([node])}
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
        yield Finding(_CODE, name, message, f"{fix} {_OR_FREEZE}")


def nothing_trains(name: str) -> Finding:
    """The finding for a model that is wholly frozen."""
    return Finding(
        _CODE,
        name,
        "No parameter of the model requires grad, and neither does the loss.",
        "Release what should train with mg.unfreeze or mg.train_only.",
    )


def _reaching(step: TracedStep) -> int:
    """The cuts whose values reach the loss."""
    return functools.reduce(operator.or_, map(step.trace.cuts_behind, step.losses), 0)


def _blamed_cuts(step: TracedStep) -> dict[int, int]:
    """By the `id` of a leaf, the cut that best explains why its values count but get no gradient.

    Most cuts are harmless, such as those for a metric. So those come first whose values are known
    to reach the loss, then those that may have by way of Python, and among equals the latest.
    """
    trace, reaching = step.trace, _reaching(step)
    suspects = [i for i in range(len(trace.cuts)) if (reaching | trace.escaped) >> i & 1]
    # Whatever runs inside a Function looks cut, although the Function usually makes up for it.
    suspects.sort(key=lambda i: (trace.cuts[i].reason != "function", reaching >> i & 1, i))
    blamed: dict[int, int] = {}
    seen: set[Node] = set()
    for index in reversed(suspects):
        for source in trace.cuts[index].sources:
            for leaf in [source] if isinstance(source, Tensor) else leaves([source], seen):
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
