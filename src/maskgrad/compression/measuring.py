"""Measures how much an error in each layer's outputs changes the model's.

A change `D` of a weight moves the model's outputs by about `trace(G @ D @ H @ D.T)`, where `H` is
the Gram matrix of the layer's inputs and `G` that of the gradient at its outputs (Martens and
Grosse, 2015). The gradient is that of a random projection of the outputs, so no labels are needed.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from maskgrad.compression.offloading import Save, offloading
from maskgrad.compression.outputs import Comparison, Runner, check_finite
from maskgrad.core.running import ExampleInputs, map_tensors, observing, tensors_in
from maskgrad.core.selection import ParamRef
from maskgrad.pruning import (
    Importance,
    ModuleCall,
    Moments,
    RowFilter,
    Use,
    intercepting,
    joined,
    sampled_rows,
)

# For a layer with more outputs, only the diagonal of `G` is kept.
_MOST_OUTPUTS = 4096
# So many outputs serve to tell signal from noise in `G`. Below this share of signal it is not used.
_CHECKED_OUTPUTS, _LEAST_SIGNAL = 256, 0.25
# One random direction gives a noisy gradient, so a share of all importance is spread evenly.
_EVEN_ROWS, _EVEN_OUTPUTS = 0.3, 0.1
# Errors add up over the places of a sample less than the signal does, hence a root. In a
# convolution they add up as much, since neighbouring places read the same inputs.
_COHERENCE, _CONVOLUTION_COHERENCE = 0.5, 1.0


class LayerStatistics:
    """The two Gram matrices of one weight.

    Attributes:
        moments: Those of the inputs, with each row weighted by the gradient at its outputs.
    """

    def __init__(self, ref: ParamRef, use: Use) -> None:
        self.ref, self.layout = ref, use.layout
        self.matrices = self.layout.as_matrices(ref.parameter.detach())
        count, outputs, _ = self.matrices.shape
        has_bias = isinstance(getattr(ref.owners[0][0], "bias", None), Tensor)
        self.moments = Moments(self.layout, self.matrices, has_bias)
        self._squares = self.matrices.new_zeros(count, outputs)
        self._gram = self.matrices.new_zeros(2 * [size]) if (size := _gram_size(use)) else None
        self._checked = slice(None, None, math.ceil(outputs / _CHECKED_OUTPUTS))
        # Those outputs' part of `G`, for the even and for the odd batches.
        self._halves = self.matrices.new_zeros(2, *2 * [len(range(outputs)[self._checked])])
        self._row_weights: dict[tuple[int, int], Tensor] = {}
        self._coherent, self._separate, self._shift = 0.0, 0.0, 0.0

    def watch(
        self,
        key: tuple[int, int],
        use: Use,
        call: ModuleCall,
        rows: RowFilter,
        output: Tensor,
        save: Save,
    ) -> Callable[[Tensor], None]:
        """Note one call of the layer. Returns the hook that takes the gradient at its output."""
        # Both are read now: by the backward pass the input may be overwritten, and the masks gone.
        inputs = {first: save(x.clone()) for first, x in joined(use.inputs(call, rows)).items()}
        mask, saved = use.output_rows(output, call, rows), save(output)
        return lambda gradient: self._add(
            key, use, {first: load() for first, load in inputs.items()}, mask, saved(), gradient
        )

    def _add(
        self,
        key: tuple[int, int],
        use: Use,
        inputs: dict[int, Tensor],
        rows: Tensor | None,
        output: Tensor,
        gradient: Tensor,
    ) -> None:
        total = gradient.square().sum()
        if use.channel_axis is None:
            # The product is hidden within its module, whose gradient has to stand in for its own.
            count = sum(x.shape[1] for x in inputs.values())
            for first, x in inputs.items():
                self.moments.add(key[0], first, x, (total / max(count, 1)).expand(x.shape[1]))
            return
        sampled = use.outputs(gradient, rows)
        norms = sampled.square().sum((0, 2)).sqrt_()
        if not (len(norms) and inputs):
            return
        weights = _EVEN_ROWS + (1 - _EVEN_ROWS) * norms / norms.mean().clamp(min=1e-30)
        self._row_weights[key] = weights
        self.moments.add(key[0], 0, inputs[0], weights * (total / len(norms)))
        self._squares += sampled.square().sum(1)
        if self._gram is not None:
            checked = sampled[0, :, self._checked]
            self._gram.addmm_(sampled[0].T, sampled[0])
            self._halves[key[0] % 2].addmm_(checked.T, checked)
        self._note_coherence(*(x.movedim(use.channel_axis, -1) for x in (output, gradient)))

    def _note_coherence(self, output: Tensor, gradient: Tensor) -> None:
        """Errors at the places of one sample add up, as under pooling, which `G` cannot show."""
        shape = (len(output) if output.ndim > 1 else 1, -1, output.shape[-1])
        output, gradient = output.reshape(shape), gradient.reshape(shape)
        mean = output.mean((0, 1))
        effects = (output - mean) * gradient
        self._coherent += float(effects.sum(1).square().sum())
        self._separate += float(effects.square().sum())
        self._shift += float((gradient.sum(1) @ mean).square().sum())

    @property
    def mean_error(self) -> float:
        """The error of losing the layer's mean output, which a bias would otherwise keep."""
        return self._shift

    def importance(self) -> Importance:
        """Return how much each output and each row counts when the layer is refitted."""
        return Importance(self._output_shares(), self._row_weights, self._correlations())

    def _output_shares(self) -> Tensor:
        mean = self._squares.mean()
        shares = self._squares / mean if mean > 0 else torch.ones_like(self._squares)
        return self._even + (1 - self._even) * shares

    def _correlations(self) -> Tensor | None:
        """Return those of `G`, shrunk by the share that the two halves of the batches disagree on.

        The places of one sample may share their gradient, so the number of rows does not tell that.
        """
        even, odd, both = map(_off_diagonal_correlations, (*self._halves, self._halves.sum(0)))
        signal = min(float((even * odd).sum() / both.square().sum()), 1 - self._even)
        if self._gram is None or not signal >= _LEAST_SIGNAL:
            return None
        return _off_diagonal_correlations(self._gram).mul_(signal).fill_diagonal_(1)

    @property
    def _even(self) -> float:
        """The share of importance to spread evenly over the outputs.

        It is all of it with fewer rows than outputs. Otherwise a classifier would give up the
        classes that the inputs happen to lack.
        """
        rows = sum(map(len, self._row_weights.values()))
        return min(max(_EVEN_OUTPUTS, self._squares.shape[1] / max(rows, 1)), 1.0)

    def scaled(self, number: int, mixes_outputs: bool) -> Tensor:
        """Return a matrix times the root of `G`, or of its diagonal if outputs may not be mixed."""
        matrix, outputs = self.matrices[number], self._squares.numel()
        power = _CONVOLUTION_COHERENCE if len(self.layout.shape) > 2 else _COHERENCE
        coherence = (self._coherent / self._separate) ** power if self._separate else 1.0
        if mixes_outputs and self._gram is not None and (mean := self._gram.diagonal().mean()) > 0:
            gram = self._gram * ((1 - self._even) / mean)
            gram.diagonal().add_(self._even)
            return torch.linalg.cholesky(gram).T @ matrix * (coherence / outputs) ** 0.5
        return matrix * (self._output_shares()[number, :, None] * coherence / outputs).sqrt()


def _gram_size(use: Use) -> int:
    """Return the number of outputs if all of `G` is kept, and otherwise zero."""
    is_plain = use.layout.count == 1 and use.channel_axis is not None
    return use.layout.outputs if is_plain and use.layout.outputs <= _MOST_OUTPUTS else 0


def _off_diagonal_correlations(gram: Tensor) -> Tensor:
    scales = gram.diagonal().clamp(min=1e-30).rsqrt()
    return (gram * scales).mul_(scales[:, None]).fill_diagonal_(0)


def measure_layers(
    model: nn.Module,
    uses: Mapping[ParamRef, list[Use]],
    batches: list[ExampleInputs],
    count: int,
    comparison: Comparison,
    show: Callable[[float], None],
) -> Iterator[LayerStatistics]:
    """Yield each weight's statistics on the first `count` batches. `show` gets the fraction done.

    The Gram matrices of one pass over the batches take no more memory than the model, or than a
    gigabyte. So a few passes serve any depth.
    """
    room = max(sum(parameter.numel() for parameter in model.parameters()), 2**28)
    passes: list[list[ParamRef]] = [[]]
    used = 0
    for ref, (use, *_) in uses.items():
        size = use.layout.count * use.layout.features**2 + _gram_size(use) ** 2
        if passes[-1] and used + size > room:
            passes, used = [*passes, []], 0
        passes[-1].append(ref)
        used += size
    runner = Runner(model)
    for done, refs in enumerate(passes):
        found = [LayerStatistics(ref, uses[ref][0]) for ref in refs]
        readers: dict[nn.Module, list[tuple[LayerStatistics, Use]]] = {}
        for statistics in found:
            for use in uses[statistics.ref]:
                readers.setdefault(use.module, []).append((statistics, use))
        with observing(model):
            for number in range(count):
                with offloading() as save:
                    _measure_batch(runner, readers, batches, number, comparison, save)
                show((done + (number + 1) / count) / len(passes))
        del readers
        while found:
            yield found.pop(0)


def _measure_batch(
    runner: Runner,
    readers: Mapping[nn.Module, list[tuple[LayerStatistics, Use]]],
    batches: list[ExampleInputs],
    number: int,
    comparison: Comparison,
    save: Save,
) -> None:
    # Asking for this scalar's gradient alone passes through every layer, but skips the weights'.
    anchor = next(iter(readers.values()))[0][0].matrices.new_zeros(()).requires_grad_()
    calls: dict[LayerStatistics, int] = {}

    def watch(call: ModuleCall) -> object:
        output = call.run()
        first = tensors_in(output)[0]
        probed = first + anchor
        for statistics, use in readers[call.module] if probed.requires_grad else ():
            index = calls[statistics] = calls.get(statistics, -1) + 1
            rows = sampled_rows(runner.padding, use.layout, number, len(batches))
            with torch.no_grad():
                hook = statistics.watch((number, index), use, call, rows, first, save)
            probed.register_hook(hook)
        return map_tensors(lambda x: probed if x is first else x, output)

    with torch.enable_grad():
        with intercepting(readers, watch):
            outputs = runner(batches[number])
        check_finite(outputs)
        probe = comparison.probe(outputs, torch.Generator().manual_seed(number))
    if probe.requires_grad:
        torch.autograd.grad(probe, anchor, allow_unused=True)
