"""Scores from the gradient of a loss. The model runs in the mode it is in."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from maskgrad.core.masks import mask_state
from maskgrad.core.running import copy_tensors, without_side_effects
from maskgrad.core.selection import Params
from maskgrad.errors import MaskError
from maskgrad.kernels import working_dtype
from maskgrad.pruning import ranks
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.scores.scoring import Batch, BatchLoss, Scoring, check_data, probing


def snip(
    model: nn.Module,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    params: Params = None,
    *,
    exclude: Params = None,
    process_group: Group = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """SNIP (Lee et al., 2019): `|w * g|`, with the gradient `g` summed over the batches.

    Args:
        model: The module to score.
        batch_loss: Runs the model on one batch and returns a scalar loss.
        batches: Any iterable, such as a `DataLoader`.
        progress: Whether a pass that takes over a second shows a bar on a terminal.

    >>> import torch, maskgrad as mg
    >>> layer, x = torch.nn.Linear(2, 1), torch.tensor([3.0, -2.0])
    >>> scores = mg.scores.snip(layer, lambda batch: layer(batch).sum(), [x])
    >>> torch.allclose(scores["weight"], (layer.weight * x).abs())
    True
    """
    scoring = Scoring(model, params, exclude, process_group)
    gradients = _sum(scoring, batch_loss, batches, gradients_of, "SNIP" if progress else None)
    return scoring.result(product.abs() for product in _times_weights(scoring, gradients))


def grasp(
    model: nn.Module,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    params: Params = None,
    *,
    exclude: Params = None,
    process_group: Group = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """GraSP (Wang et al., 2020): `w * (H @ g)`, signed, with Hessian `H` and gradient `g`.

    It is called like `snip`, and goes over the batches twice. The authors divide the logits by
    200, which is for `batch_loss` to do.

    >>> import torch, maskgrad as mg
    >>> layer, x = torch.nn.Linear(2, 1, bias=False), torch.tensor([1.0, 2.0])
    >>> _ = torch.nn.init.ones_(layer.weight)
    >>> mg.scores.grasp(layer, lambda batch: layer(batch).square().sum() / 2, [x])
    {'weight': tensor([[15., 30.]])}
    """
    scoring = Scoring(model, params, exclude, process_group)
    check_data(batch_loss, batches)
    if isinstance(batches, Iterator):
        # Copied, because a loader may fill the same tensors for every batch.
        batches = [copy_tensors(batch) for batch in batches]
    labels = ("GraSP, gradient", "GraSP, Hessian") if progress else (None, None)
    direction = _sum(scoring, batch_loss, batches, gradients_of, labels[0])
    for ref, gradient in zip(scoring.refs, direction, strict=True):
        gradient.masked_fill_(mask_state(ref).pruned, 0)

    def hessian_products(loss: Tensor, probes: list[Tensor]) -> Sequence[Tensor]:
        pairs = zip(gradients_of(loss, probes, create_graph=True), direction, strict=True)
        flow = sum((new * fixed.conj()).real.sum().to(loss.device) for new, fixed in pairs)
        if isinstance(flow, Tensor) and flow.requires_grad:
            return gradients_of(flow, probes)
        return [torch.zeros_like(probe) for probe in probes]

    # The fused attention kernels have no second derivative.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        products = _sum(scoring, batch_loss, batches, hessian_products, labels[1])
    return scoring.result(product.real for product in _times_weights(scoring, products))


def fisher(
    model: nn.Module,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    params: Params = None,
    *,
    exclude: Params = None,
    process_group: Group = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """The empirical Fisher information (Sung et al., 2021): the mean squared gradient.

    It is called like `snip`, but **pass single examples**: it squares the gradient of each item of
    `batches`, and the square of a batch's gradient is another quantity.

    >>> import torch, maskgrad as mg
    >>> layer, examples = torch.nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [3.0, -2.0]])
    >>> mg.scores.fisher(layer, lambda x: layer(x).sum(), examples.split(1))
    {'weight': tensor([[5., 4.]])}
    """
    scoring = Scoring(model, params, exclude, process_group)

    def squares(loss: Tensor, probes: list[Tensor]) -> Iterator[Tensor]:
        for gradient in gradients_of(loss, probes):
            gradient = gradient.to(working_dtype(gradient.dtype))
            yield gradient * gradient.conj()

    totals = _sum(scoring, batch_loss, batches, squares, "Fisher" if progress else None)
    return scoring.result(total.real.div_(scoring.batch_count) for total in totals)


def gradients_of(loss: Tensor, probes: list[Tensor], create_graph: bool = False) -> list[Tensor]:
    """The dense gradient of `loss` for each probe; zeros for one that it does not depend on."""
    gradients = torch.autograd.grad(loss, probes, create_graph=create_graph, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise MaskError(
            "The result does not depend on any of the scored weights. Run the model that is being "
            "scored, and not a copy of it."
        )
    return [
        torch.zeros_like(probe) if gradient is None else gradient.to_dense()
        for probe, gradient in zip(probes, gradients, strict=True)
    ]


def _sum(
    scoring: Scoring,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    terms: Callable[[Tensor, list[Tensor]], Iterable[Tensor]],
    label: str | None,
) -> list[Tensor]:
    """For each weight, the sum of `terms(loss, probes)` over all batches and ranks."""
    check_data(batch_loss, batches)
    scoring.check_not_sharded()
    with probing(scoring.refs) as probes, without_side_effects(scoring.model, restore_rng=False):
        totals = [
            probe.new_zeros(probe.shape, dtype=working_dtype(probe.dtype)) for probe in probes
        ]

        def add(batch: Batch) -> None:
            loss = batch_loss(batch)
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise MaskError(
                    f"batch_loss: returned {reprlib.repr(loss)}, expected a scalar loss that is "
                    "attached to the graph. Do not call .item(), .detach() or .backward() in it."
                )
            for total, term in zip(totals, terms(loss, probes), strict=True):
                total += term.detach()

        scoring.run(add, batches, label)
    return [ranks.summed(total, scoring.group) for total in totals]


def _times_weights(scoring: Scoring, tensors: list[Tensor]) -> Iterator[Tensor]:
    for tensor, weight in zip(tensors, scoring.weights(), strict=True):
        yield tensor.mul_(weight.conj())
