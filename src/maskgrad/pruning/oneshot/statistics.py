"""The Gram matrix `X.T @ X` of each layer's inputs, which is all that the methods need of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from maskgrad.pruning.oneshot.algebra import are_same, upper_gram
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import Arguments, Keywords, Use


class Grams:
    """Sums the upper triangles, for each matrix of each of `weights`.

    Args:
        weights: Those to measure.
        tokens: Gives the mask of the call under way that is False at padding.
        copies: The modules that run in place of the model's own.
        device: Where to sum; by default, where the inputs are.
    """

    def __init__(
        self,
        weights: list[ChosenWeight],
        tokens: Callable[[], Tensor | None],
        copies: dict[nn.Module, nn.Module],
        device: torch.device | None,
    ) -> None:
        self.sums: dict[ChosenWeight, Tensor] = {}
        self._tokens, self._device = tokens, device
        self._uses: dict[nn.Module, list[tuple[ChosenWeight, Use]]] = {}
        for weight in weights:
            for use in weight.uses:
                self._uses.setdefault(copies.get(use.module, use.module), []).append((weight, use))
        self._last: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Add each call of the weights' modules within the block."""
        with ExitStack() as stack:
            for module in self._uses:
                stack.enter_context(module.register_forward_pre_hook(self.add, with_kwargs=True))
            yield

    def add(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> None:
        """Add the inputs that this call gives to the module's weights."""
        for weight, use in self._uses.get(module, ()):
            for first, rows in use.inputs(module, arguments, keywords, self._tokens()):
                gram = self._gram(rows.to(self._device))
                if weight not in self.sums:
                    with torch.inference_mode(False):
                        self.sums[weight] = gram.new_zeros(use.layout.count, *gram.shape[1:])
                self.sums[weight][first : first + len(gram)] += gram

    def _gram(self, rows: Tensor) -> Tensor:
        # Queries, keys and values have one input, and so one product.
        if self._last is None or not are_same(self._last[0], rows):
            self._last = None
            with torch.autocast(rows.device.type, enabled=False):
                self._last = rows.clone(), upper_gram(rows)
        return self._last[1]
