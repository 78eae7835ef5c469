"""`select`, which turns scores into masks."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import whole
from maskgrad.core.selection import Selections, Shape, highest, resolve
from maskgrad.errors import MaskError
from maskgrad.layer_types import Axes
from maskgrad.pruning.arguments import checked_fraction, checked_pattern, density_of
from maskgrad.pruning.budgets import erk_counts, least_count
from maskgrad.pruning.pools import Pools
from maskgrad.pruning.score_tensor import axes_of
from maskgrad.pruning.thresholds import highest_overall

OneOrMany = TypeVar("OneOrMany", Tensor, dict[str, Tensor])

SCOPES = ("global", "layer", "erk", "row")


def select(
    scores: OneOrMany,
    sparsity: float | None = None,
    *,
    density: float | None = None,
    scope: str = "global",
    among: Selections | None = None,
    pattern: tuple[int, int] | None = None,
    block: Sequence[int] | None = None,
    per: int | None = None,
    output_axis: int | None = None,
    min_density: float | None = None,
) -> OneOrMany:
    """Masks that are True at the highest scores, for `mg.prune(keep=...)` or `mg.train_only`.

    Of `n` candidates exactly `round(density * n)` are kept, and the earlier one wins a tie. No
    tensor is emptied: one that would be keeps its best element, at the others' expense. Under
    `"layer"` and `"row"` there are no others, so a count of zero becomes one.

    Args:
        scores: Tensors by name, or one tensor. The result has the same form.
        sparsity: The fraction to remove.
        density: Instead of `sparsity`, the fraction to keep.
        scope: Where the fraction holds: `"global"` over all tensors, `"layer"` in each, `"row"`
            among the inputs of each output unit, or `"erk"` over all, with small layers denser.
        among: The candidates, as a selection over the scores. The fraction is of these, and all
            other elements come out False. A tensor that a dict does not name takes part whole.
        pattern: Instead of a fraction, `(n, m)` keeps `n` of each `m` consecutive inputs.
        block: Rank blocks of this shape by their mean score. Further axes go into a block whole.
        per: Rank the slices along this axis by their mean score: 0 for a Linear's output units.
        output_axis: For `"row"` and `pattern`: 0 if weights are (outputs, inputs), 1 if they are
            transposed. What `mg.scores` returns knows its own, and other tensors have 0.
        min_density: Each tensor keeps at least this fraction of its candidates, rounded up, at the
            others' expense. Pass 0 to let a tensor keep nothing.

    >>> import torch, maskgrad as mg
    >>> scores = torch.tensor([[1.0, 2.0, 3.0, 4.0], [8.0, 7.0, 6.0, 5.0]])
    >>> mg.select(scores, sparsity=0.75).int().tolist()
    [[0, 0, 0, 0], [1, 1, 0, 0]]
    >>> mg.select({"weight": scores}, pattern=(2, 4))["weight"].int().tolist()
    [[0, 0, 1, 1], [1, 1, 0, 0]]
    """
    _check_options(sparsity, density, scope, pattern, block, per, output_axis)
    given = {"scores": scores} if isinstance(scores, Tensor) else scores
    if not isinstance(given, Mapping):
        raise MaskError(f"scores: got {reprlib.repr(scores)}, expected a dict of tensors, or one.")
    tensors = {name: checked_scores(name, tensor) for name, tensor in given.items()}
    eligible = _eligible(tensors, among, is_bare=isinstance(scores, Tensor))
    layers = [
        Pools(name, tensor, eligible.get(name), block, per) for name, tensor in tensors.items()
    ]
    axes = [
        axes_of(tensor) if output_axis is None else Axes(output_axis, 1 - output_axis)
        for tensor in given.values()
    ]
    if pattern is not None:
        count, size = checked_pattern(pattern)
        fraction = count / size
        _checked_floor(min_density, fraction)
        kept = [
            _in_groups(layer, count, size, axis) for layer, axis in zip(layers, axes, strict=True)
        ]
    else:
        fraction = (
            checked_fraction(density, "density") if sparsity is None else density_of(sparsity)
        )
        floor = _checked_floor(min_density, fraction)
        if scope == "row":
            kept = [
                _in_rows(pools, fraction, floor, axis)
                for pools, axis in zip(layers, axes, strict=True)
            ]
        else:
            kept = _in_layers(layers, fraction, floor, scope)
    masks = {layer.name: layer.spread(mask) for layer, mask in zip(layers, kept, strict=True)}
    return masks["scores"] if isinstance(scores, Tensor) else masks


def _check_options(
    sparsity: object,
    density: object,
    scope: object,
    pattern: object,
    block: object,
    per: object,
    output_axis: object,
) -> None:
    amounts = {"sparsity=": sparsity, "density=": density, "pattern=": pattern}
    named = [name for name, amount in amounts.items() if amount is not None]
    if len(named) != 1:
        raise MaskError(
            f"select: got {' and '.join(named) or 'no amount'}, expected exactly one of sparsity= "
            "(the fraction removed), density= (the fraction kept) and pattern=."
        )
    if scope not in SCOPES:
        raise MaskError(f"scope: got {scope!r}, expected one of {', '.join(map(repr, SCOPES))}.")
    if block is not None and per is not None:
        raise MaskError("select: got both block= and per=, expected at most one.")
    if per is not None and (scope == "row" or pattern is not None):
        raise MaskError(
            "select: per= ranks whole slices, which cannot be done within a row or a pattern. "
            "Use scope='layer' with a fraction."
        )
    if output_axis not in (None, 0, 1):
        raise MaskError(f"output_axis: got {output_axis!r}, expected 0 or 1.")
    if pattern is not None and scope != "global":
        raise MaskError(f"scope: got {scope!r} with pattern=, which has its own. Leave it out.")


def _checked_floor(min_density: object, density: float) -> float | None:
    if min_density is None:
        return None if density > 0 else 0.0
    floor = checked_fraction(min_density, "min_density")
    if floor > density:
        raise MaskError(
            f"min_density: got {floor}, expected at most the density of the whole, {density:g}."
        )
    return floor


def checked_scores(name: str, given: Tensor) -> Tensor:
    """`given` as a whole, plain tensor of floats without NaN."""
    is_dense = isinstance(given, Tensor) and given.layout == torch.strided and not given.is_meta
    if not is_dense or given.is_complex():
        raise MaskError(
            f"{name}: got {reprlib.repr(given)}, expected a dense tensor of real scores."
        )
    scores = whole(given.detach()).as_subclass(Tensor)
    scores = scores if scores.is_floating_point() else scores.double()
    # The maximum is NaN if any score is, and needs no temporary.
    if scores.numel() and scores.max().isnan():
        raise MaskError(
            f"{name}: {int(scores.isnan().sum())} of its scores are NaN, which has no rank. Check "
            "that the weights and the loss are finite."
        )
    return scores


class Scores(nn.Module):
    """Presents scores as parameters, so that `among=` is read like any other selection."""


def _eligible(scores: dict[str, Tensor], among: object, is_bare: bool) -> dict[str, Tensor]:
    if among is None:
        return {}
    if is_bare:
        (found,) = resolve(scores["scores"].contiguous(), among).values()
        return {"scores": found.mask}
    holder, among = Scores(), among if isinstance(among, Mapping) else {"*": among}
    for name, tensor in scores.items():
        _torch.own_parameters(holder)[name] = cast(nn.Parameter, tensor.contiguous())
    return {ref.name: found.mask for ref, found in resolve(holder, among).items()}


def _in_layers(
    layers: list[Pools], density: float, floor: float | None, scope: str
) -> list[Tensor]:
    candidates = [layer.candidates() for layer in layers]
    sizes = [len(scores) for scores in candidates]
    left, free = round(density * sum(sizes)), list(range(len(layers)))
    if floor is not None:
        least = [least_count(floor, size) for size in sizes]
    else:
        # A tensor that is already pruned whole has no best element.
        least = [int(len(scores) > 0 and scores.max() > -math.inf) for scores in candidates]
        if scope != "layer" and left < sum(least):
            raise MaskError(
                f"select: a density of {density:g} keeps {left} of {sum(sizes)} candidates, too "
                f"few to leave one in each of {sum(least)} tensors. Keep more, or pass "
                "min_density=0 to let a tensor keep nothing."
            )
    chosen: dict[int, Tensor] = {}
    # A tensor that falls short gets its least, and the others share what is left anew.
    while free:
        if scope == "global":
            masks = highest_overall([candidates[i] for i in free], left)
        else:
            counts = [round(density * sizes[i]) for i in free]
            if scope == "erk":
                share = left / max(sum(sizes[i] for i in free), 1)
                counts = erk_counts(
                    [layers[i].shape for i in free], [sizes[i] for i in free], share
                )
            masks = [
                highest_overall([candidates[i]], n)[0] for i, n in zip(free, counts, strict=True)
            ]
        short = [
            i
            for i, mask in zip(free, masks, strict=True)
            if least[i] and mask.count_nonzero() < least[i]
        ]
        if not short:
            chosen.update(zip(free, masks, strict=True))
            break
        del masks  # Or two rounds' masks would be in memory at once.
        for i in short:
            (chosen[i],) = highest_overall([candidates[i]], least[i])
            left = max(left - least[i], 0)
            free.remove(i)
    return [layer.place(chosen[i]) for i, layer in enumerate(layers)]


def _in_rows(layer: Pools, density: float, floor: float | None, axes: Axes) -> Tensor:
    layer.check_has_rows("scope='row'", axes)
    # A row is one output unit of one expert.
    units = (axes.outputs,) if axes.experts is None else (axes.experts, axes.outputs)
    front = tuple(range(len(units)))
    scores, eligible = _moved(layer, units, front)
    rows = (math.prod(scores.shape[: len(units)]), math.prod(scores.shape[len(units) :]))
    sizes = eligible.reshape(rows).sum(1).cpu().double()
    counts = (sizes * density).round().long()
    if floor:
        counts = counts.maximum(torch.tensor([least_count(floor, n) for n in sizes.tolist()]))
    elif floor is None and not counts.any():
        counts += 1
    kept = highest(scores.reshape(rows), counts.to(scores.device), eligible.reshape(rows))
    return kept.view(scores.shape).movedim(front, units)


def _in_groups(layer: Pools, count: int, size: int, axes: Axes) -> Tensor:
    layer.check_has_rows("pattern=", axes)
    scores, eligible = _moved(layer, (axes.inputs,), (-1,))
    if scores.shape[-1] % size:
        raise MaskError(
            f"{layer.name}: has {scores.shape[-1]} inputs, expected a multiple of {size} for "
            f"pattern={count, size}. Leave this parameter out of the scores."
        )
    groups = scores.reshape(-1, size)
    counts = torch.tensor(count, device=scores.device).expand(len(groups))
    kept = highest(groups, counts, eligible.reshape(-1, size))
    return kept.view(scores.shape).movedim(-1, axes.inputs)


def _moved(layer: Pools, axis: Shape, destination: Shape) -> tuple[Tensor, Tensor]:
    """The scores and which of them are eligible, with some axes moved."""
    eligible = layer.eligible
    if eligible is None:
        eligible = layer.scores.new_ones((), dtype=torch.bool).expand(layer.scores.shape)
    return layer.scores.movedim(axis, destination), eligible.movedim(axis, destination)
