"""Sums the Gram matrix `X.T @ X` of each layer's inputs, which is all that the methods need."""

import torch
from torch import Tensor

from maskgrad.pruning.oneshot.algebra import are_same, upper_gram
from maskgrad.pruning.oneshot.walk import BlockVisit
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import Batch, ModuleCall, Use


def block_grams(
    visit: BlockVisit[Batch], batch_count: int, device: torch.device | None
) -> dict[ChosenWeight, Tensor]:
    """Run a block on all batches, and return the upper triangles for each weight that was used.

    The sums are on `device`, or else where the inputs are.
    """
    sums: dict[ChosenWeight, Tensor] = {}
    last: list[Tensor] = []

    def gram_of(rows: Tensor) -> Tensor:
        # Queries, keys and values have one input, and so one product.
        if not (last and are_same(last[0], rows)):
            last.clear()
            with torch.autocast(rows.device.type, enabled=False):
                last.extend((rows.clone(), upper_gram(rows)))
        return last[1]

    def add(call: ModuleCall, uses: list[tuple[ChosenWeight, Use]]) -> object:
        for weight, use in uses:
            for first, rows in use.inputs(call, visit.padding.real_rows):
                gram = gram_of(rows.to(device))
                if weight not in sums:
                    with torch.inference_mode(False):
                        sums[weight] = gram.new_zeros(use.layout.count, *gram.shape[1:])
                sums[weight][first : first + len(gram)] += gram
        return call.run()

    with visit.watching(visit.weights, add):
        for number in range(batch_count):
            visit.run(number)
    return sums
