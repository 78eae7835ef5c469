"""Reads `sparsity=`, `pattern=` and `keep=` of `prune_oneshot` into the weights to prune."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from maskgrad.core.selection import Params, Selections, choose_params, resolve
from maskgrad.errors import MaskError
from maskgrad.pruning.arguments import checked_pattern, density_of
from maskgrad.pruning.oneshot.weights import ChosenWeight, prunable
from maskgrad.pruning.scores import Scoring, uses_of


def choose_weights(
    model: nn.Module,
    params: Params,
    exclude: Params,
    sparsity: object,
    pattern: object,
    keep: Selections | None,
) -> tuple[list[ChosenWeight], dict[str, Tensor]]:
    """Return the weights to refit, and the masks to apply once all of them are refitted.

    The latter remove whole units. Until then the layers that read those units still see them, and
    so can make up for them.
    """
    given = {"sparsity=": sparsity, "pattern=": pattern, "keep=": keep}
    if len(named := [name for name, amount in given.items() if amount is not None]) != 1:
        raise MaskError(
            f"prune_oneshot: got {' and '.join(named) or 'no amount'}, expected exactly one of "
            "sparsity= (the fraction removed), pattern= and keep=."
        )
    by_name: Mapping[str, float | Tensor] | None = None
    if keep is not None:
        by_name = {ref.name: found.mask for ref, found in resolve(model, keep).items()}
    elif isinstance(sparsity, Mapping):
        by_name = _densities(model, sparsity)
    argument, kind = ("sparsity", "fraction") if keep is None else ("keep", "mask")
    if by_name is not None and not by_name:
        raise MaskError(
            f"{argument}: got {reprlib.repr(given[argument + '='])}, expected a {kind} for at "
            "least one weight."
        )
    scoring = Scoring(model, list(by_name) if by_name and params is None else params, exclude, None)
    if scoring.group is not None:
        raise MaskError(
            "model: is spread over ranks, but prune_oneshot runs in one process. Prune it before "
            "DistributedDataParallel or fully_shard, and let the ranks load the result."
        )

    def amount(name: str) -> float | tuple[int, int] | Tensor:
        if by_name is None:
            return density_of(sparsity) if pattern is None else checked_pattern(pattern)
        if name not in by_name:
            raise MaskError(f"{name}: is among params=, but {argument}= has no {kind} for it.")
        return by_name[name]

    refs = scoring.refs
    masks = {ref.name: mask for ref in refs if isinstance(mask := amount(ref.name), Tensor)}
    if masks:
        # Biases, norms and the like are only pruned. If there is nothing else, `prunable` raises.
        refs = [ref for ref, uses in uses_of(model, refs).items() if uses] or refs
    weights = []
    for ref, uses in prunable(model, refs, params is not None or by_name is not None).items():
        weight = ChosenWeight(ref, uses, amount(ref.name))
        weight.budget()
        weights.append(_with_removed_outputs_kept(weight))
    return weights, masks


def _densities(model: nn.Module, sparsities: Mapping[str, object]) -> dict[str, float]:
    densities: dict[str, float] = {}
    for key, sparsity in sparsities.items():
        density = density_of(sparsity, f"sparsity[{key!r}]")
        for ref in choose_params(model, key):
            if densities.setdefault(ref.name, density) != density:
                raise MaskError(
                    f"{ref.name}: sparsity= gives it both {1 - densities[ref.name]:g} and "
                    f"{sparsity}, expected one fraction. Use patterns that do not overlap."
                )
    return densities


def _with_removed_outputs_kept(weight: ChosenWeight) -> ChosenWeight:
    """If the weight's mask removes only whole inputs and outputs, keep those outputs for now."""
    if not isinstance(weight.amount, Tensor):
        return weight
    mask = weight.layout.as_matrices(weight.amount)
    outputs, inputs = mask.any(2, keepdim=True), mask.any(1, keepdim=True)
    if not mask.equal(outputs & inputs):
        return weight
    # A removed output should still be as good as it can be, so it loses no input either.
    return replace(weight, amount=weight.layout.as_weight(mask | ~outputs))
