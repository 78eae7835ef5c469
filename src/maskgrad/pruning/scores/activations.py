"""Wanda: a weight's magnitude times the size of the input that it multiplies."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from maskgrad.core.running import observing
from maskgrad.core.selection import ParamRef, Params
from maskgrad.errors import MaskError
from maskgrad.pruning import ranks
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.scores.inputs import Use, uses_of
from maskgrad.pruning.scores.intercepting import ModuleCall, intercepting
from maskgrad.pruning.scores.padding import Padding
from maskgrad.pruning.scores.scoring import Batch, BatchLoss, Scoring, check_data


def wanda(
    model: nn.Module,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    params: Params = None,
    *,
    exclude: Params = None,
    process_group: Group = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Wanda (Sun et al., 2024): `|w|` times the L2 norm of its input feature over all batches.

    Select with `scope="row"`. It is called like `snip`, but `batch_loss` only has to run the
    model, which is in `eval()` and records no gradient. Padding does not count.
    Linear, convolution and attention layers can be scored, and experts by the tokens they get.

    >>> import torch, maskgrad as mg
    >>> layer, x = torch.nn.Linear(2, 1), torch.tensor([[3.0, 0.0], [4.0, 1.0]])
    >>> scores = mg.scores.wanda(layer, layer, [x])
    >>> torch.allclose(scores["weight"], layer.weight.abs() * torch.tensor([5.0, 1.0]))
    True
    """
    scoring = Scoring(model, params, exclude, process_group)
    check_data(batch_loss, batches)
    uses = uses_of(model, scoring.refs)
    for ref, found in uses.items():
        if not found:
            raise MaskError(
                f"{ref.name}: belongs to a {type(ref.readers[0][0]).__name__}, but Wanda needs "
                "the weight of a linear, convolution or attention layer. Name those with params=."
            )
    squares: dict[Use, Tensor] = {}
    padding = Padding(model)
    uses_in: dict[nn.Module, list[Use]] = {}
    for use in (use for found in uses.values() for use in found):
        uses_in.setdefault(use.module, []).append(use)

    def measure(call: ModuleCall) -> object:
        for use in uses_in[call.module]:
            for first, rows in use.inputs(call, padding.real_rows):
                sums = rows.abs().square_().sum(1, keepdim=True)
                # Not in place, since only some calls may be under inference mode.
                total = squares.get(use, sums.new_zeros(use.layout.count, 1, sums.shape[-1]))
                squares[use] = total.clone()
                squares[use][first : first + len(sums)] += sums
        return call.run()

    def run(batch: Batch) -> None:
        padding.start(batch)
        batch_loss(batch)

    with (
        observing(model, restore_rng=False),
        intercepting(uses_in, measure),
        padding.watching(model),
    ):
        scoring.run(run, batches, "Wanda" if progress else None)

    seen = [int(any(use in squares for use in uses[ref])) for ref in scoring.refs]
    seen = ranks.summed_counts(seen, scoring.device, scoring.group)
    if not all(seen):
        raise MaskError(
            f"{scoring.refs[seen.index(0)].name}: its layer was never called, so it has no inputs "
            "to measure. Pass batches that reach it, or leave it out with params=."
        )

    def score(ref: ParamRef, weight: Tensor) -> Tensor:
        total = torch.zeros_like(weight.real)
        for use in filter(squares.__contains__, uses[ref]):
            sums = squares.pop(use)
            # A sparse layer has one score for each connection.
            columns = ref.sparse.pattern.coordinates()[1] if ref.sparse else None
            total += use.layout.as_weight(sums) if columns is None else sums.flatten()[columns]
        return wanda_scores(weight, ranks.summed(total, scoring.group))

    return scoring.result(map(score, scoring.refs, scoring.weights()))


def wanda_scores(weight: Tensor, squares: Tensor) -> Tensor:
    """Compute the scores from the summed squares of the inputs, which broadcast to `weight`."""
    # The floor ranks the weights of inputs that were always zero last, and among them by magnitude.
    return weight.abs() * squares.clamp(min=1e-30).sqrt_()
