"""`non-finite`: where the NaN or inf in the loss or in a gradient began.

One that reaches neither, like the -inf of an attention mask, does no harm and is not reported.
"""

from collections.abc import Iterator

from maskgrad.diagnostics.auditing.recording import CallSite, GradLevel, Origin, TracedStep
from maskgrad.diagnostics.auditing.report import Finding

_CODE = "non-finite"


def check_finite(step: TracedStep) -> Iterator[Finding]:
    """Yield a finding for each origin of a NaN or inf in the loss, or else in the gradients."""
    origins = step.trace.origins
    in_loss = dict.fromkeys(filter(None, map(origins.of, step.losses)))
    for origin in in_loss:
        yield _forward(origin, "It reaches the loss.", hidden=False)
    if in_loss:
        return
    affected: dict[Origin | CallSite | None, list[str]] = {}
    for name, parameter in step.parameters.items():
        if step.level(name) == GradLevel.NON_FINITE:
            site = step.trace.sites.of(step.flow.source(parameter, GradLevel.NON_FINITE))
            # A reentrant checkpoint hides its nodes, but not what its forward pass computed.
            seen = site or step.trace.first_uses.get(id(parameter))
            affected.setdefault((seen and origins.at.get(seen)) or site, []).append(name)
    for cause, names in affected.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        gradients = f"the gradient of {names[0]}{others}"
        if isinstance(cause, Origin):
            effect = (
                f"The loss leaves it out, but going backward 0 times it is NaN, in {gradients}."
            )
            yield _forward(cause, effect, hidden=True)
        elif cause is not None:
            yield Finding(
                _CODE,
                cause.name,
                f"The backward pass of {cause} makes a NaN or inf, which reaches {gradients}.",
                "Keep its operand away from where the derivative is infinite, as in "
                "(x + 1e-12).sqrt(), or pass it mg.stop_grad(x, where=x == 0).",
            )
        else:
            yield Finding(
                _CODE,
                names[0],
                f"The loss is finite, but not {gradients}. The cause is a gradient hook, an "
                "overflowing sum, or inside a reentrant checkpoint.",
                "Audit again without the hook, or with use_reentrant=False.",
            )


def _forward(origin: Origin, effect: str, *, hidden: bool) -> Finding:
    if origin.site is None:
        return _given(origin, effect)
    if origin.cause is not None:
        source = origin.cause.site or origin.cause.description
        made = f"{origin.site} makes {origin.value} of the {origin.cause.value} from {source}."
    else:
        made = f"{origin.site} is the first to make {origin.value}."
    if origin.cause is not None or origin.deliberate:
        fix = (
            "Leave each row something finite, or mask with torch.finfo(dtype).min instead of "
            "-inf. Drop rows and labels that are wholly masked with mg.masked_loss."
        )
    elif hidden:
        fix = (
            "Replace the bad operands before this operation, not its results after it: "
            "torch.where(good, x, 1.0). For a loss, mg.masked_loss does that."
        )
    else:
        fix = (
            "Keep its operands in range (clamp, add an epsilon, use float32). If it is a mean "
            "over no elements, use mg.masked_loss, which gives 0."
        )
    return Finding(_CODE, origin.site.name, f"{made} {effect}", fix)


def _given(origin: Origin, effect: str) -> Finding:
    message = f"There is {origin.value} in {origin.description} before the step."
    if origin.stored is not None:
        fix = "Initialise it, or go back to the last finite checkpoint and audit the steps after."
        return Finding(_CODE, origin.stored, f"{message} {effect}", fix)
    entry = origin.entry
    if entry is not None:
        message += f" It enters the graph at {entry}."
    if entry is None or entry.module is None:
        fix = "Leave those elements out: mg.masked_loss(..., keep=target.isfinite())."
    else:
        fix = (
            "Fill the input before the model sees it, with x.nan_to_num(0, 0, 0), and leave "
            "those rows out of the loss with mg.masked_loss."
        )
    return Finding(_CODE, entry.name if entry else "loss", f"{message} {effect}", fix)
