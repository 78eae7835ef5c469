"""Follows each NaN and inf of a forward pass back to where it was made."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maskgrad.core.running import leaves
from maskgrad.diagnostics.auditing.recording.sites import CallSite
from maskgrad.diagnostics.auditing.recording.values import worst_value

_ROWS_SHOWN = 8


@dataclass(eq=False)
class Origin:
    """Where a non-finite value began.

    Attributes:
        value: "NaN", "inf" or "-inf".
        site: The operation that made it, or None if it was there before the step.
        stored: The name of the parameter or buffer that held it, if one did.
        description: Which tensor held it, if it was there before the step.
        deliberate: An infinity that was asked for, as in an attention mask.
        cause: The deliberate infinity that `site` made this value from.
        entry: Where it first met a tensor that requires grad.
    """

    value: str
    site: CallSite | None = None
    stored: str | None = None
    description: str = ""
    deliberate: bool = False
    cause: "Origin | None" = None
    entry: CallSite | None = None


class Origins:
    """The origin of what is non-finite in each tensor, and in each operation's results."""

    def __init__(self, model: nn.Module) -> None:
        stored = (*model.named_parameters(), *model.named_buffers())
        self._names = {id(tensor): name for name, tensor in stored}
        self._made = WeakIdKeyDictionary()
        self._given: dict[int, tuple[Tensor, Origin]] = {}
        self.at: dict[CallSite, Origin] = {}

    def of(self, tensor: Tensor) -> Origin | None:
        """Return the origin of the tensor's NaN or inf, or None if it is finite now."""
        value = worst_value(tensor)
        if value is None:
            return None
        made = self._made.get(tensor)
        if isinstance(made, CallSite):  # Changed since, through a view or by a custom kernel.
            made = self._made[tensor] = Origin(value, made)
        if made is not None:
            return made
        if id(tensor) not in self._given:
            name = self._names.get(id(tensor))
            origin = Origin(value, stored=name, description=name or _describe(tensor))
            origin.deliberate = value == "-inf" and not tensor.requires_grad
            self._given[id(tensor)] = tensor, origin
        return self._given[id(tensor)][1]

    def follow(
        self,
        site: CallSite,
        operands: list[Tensor],
        arguments: object,
        outputs: list[Tensor],
        overwritten: dict[int, Origin | None],
    ) -> None:
        """Record an operation. `overwritten` has an in-place target's old origin, by `id`."""
        for output in outputs:
            value = worst_value(output)
            made: Origin | CallSite = site
            if value is not None:
                sources = [
                    overwritten[id(operand)] if id(operand) in overwritten else self.of(operand)
                    for operand in operands
                ]
                made = self.at[site] = _blame(site, output, value, sources, arguments)
                if output.requires_grad and made.entry is None:
                    made.entry = site
            if not isinstance(output, nn.Parameter):
                self._made[output] = made


def _blame(
    site: CallSite, output: Tensor, value: str, sources: list[Origin | None], arguments: object
) -> Origin:
    accidents = [source for source in sources if source and not source.deliberate]
    if accidents:
        return max(accidents, key=lambda source: source.value == "NaN")
    cause = next(filter(None, sources), None)
    if value != "NaN":
        if cause and (cause.value == value or not output.requires_grad):
            return cause
        asked = any(isinstance(a, float) and math.isinf(a) for a in leaves(arguments))
        # The second case is the logarithm of a mask.
        if asked or (value == "-inf" and not output.requires_grad):
            return Origin(value, site, deliberate=True)
    return Origin(value, site, cause=cause)


def _describe(tensor: Tensor) -> str:
    if tensor.is_nested or tensor.layout != torch.strided or not tensor.ndim:
        return "an input"
    rows = tensor.isfinite().reshape(len(tensor), -1).all(1).logical_not().nonzero()[:, 0].tolist()
    listed = ", ".join(map(str, rows[:_ROWS_SHOWN]))
    if len(rows) > _ROWS_SHOWN:
        listed += f" and {len(rows) - _ROWS_SHOWN} more"
    return f"row{'s' * (len(rows) > 1)} {listed} of an input of shape {tuple(tensor.shape)}"
