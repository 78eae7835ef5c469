"""Runs a model, and measures how far its outputs are from the original's."""

import copy
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskgrad.core.running import (
    ExampleInputs,
    call_model,
    map_tensors,
    named_leaves,
    output_tensors,
)
from maskgrad.errors import MaskError
from maskgrad.pruning import ModuleCall, Padding, intercepting

# Outputs that show a model's inner workings, whose shapes change with its units.
_INTERNALS = ("past_key_values", "attentions", "hidden_states", "router_logits")
_HALF = (torch.float16, torch.bfloat16)

Outputs: TypeAlias = dict[str, Tensor]
"""A model's floating-point outputs on one batch, by name and without the rows of padding."""

_Kept = TypeVar("_Kept")


class Runner:
    """Runs a model on batches, which it first brings to the model's device and precision."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.padding = model, Padding(model)
        self._like = next(p for p in model.parameters() if p.is_floating_point())
        self._has_half = any(p.dtype in _HALF for p in model.parameters())

    def placed(self, batch: ExampleInputs) -> ExampleInputs:
        """Return `batch` as the model takes it."""

        def place(x: Tensor) -> Tensor:
            is_widened = x.dtype in _HALF and not self._has_half
            return x.to(self._like.device, self._like.dtype if is_widened else x.dtype)

        return map_tensors(place, batch)

    def __call__(self, batch: ExampleInputs) -> Outputs:
        """Run the model in the mode that it is in."""
        batch = self.placed(batch)
        self.padding.start(batch)
        with self.padding.watching(self.model):
            output = call_model(self.model, batch, "inputs")
        named = [(name, leaf) for name, leaf in named_leaves(output) if isinstance(leaf, Tensor)]
        return {
            name: self._real_rows(x)
            for name, x in named or ((f"[{n}]", x) for n, x in enumerate(output_tensors(output)))
            if x.is_floating_point() and x.ndim and not any(word in name for word in _INTERNALS)
        }

    def with_states(
        self,
        batch: ExampleInputs,
        blocks: Iterable[nn.Module],
        keep: Callable[[nn.Module, Tensor], _Kept],
    ) -> tuple[Outputs, dict[nn.Module, _Kept]]:
        """Run the model, and also return what `keep` makes of each block's first output.

        `keep` gets it at once, since the next layer may overwrite it.
        """
        kept: dict[nn.Module, _Kept] = {}

        def note(call: ModuleCall) -> object:
            output = call.run()
            if found := [x for x in output_tensors(output) if x.is_floating_point() and x.ndim]:
                kept[call.module] = keep(call.module, self._real_rows(found[0]))
            return output

        with intercepting(blocks, note):
            return self(batch), kept

    def _real_rows(self, x: Tensor) -> Tensor:
        real = self.padding.real_rows(x.shape[:-1], x) if x.ndim == 3 else None
        x = x if real is None else x[real.to(x.device)]
        return x.float() if x.dtype in _HALF else x


def working_copy(model: nn.Module, device: torch.device | None) -> nn.Module:
    """Copy a model for refitting or training: in `eval()`, in at least float32, on `device`."""
    own = copy.deepcopy(model).eval()
    own.zero_grad()
    if has_half_precision(own):
        own.float()
    if not any(parameter.requires_grad for parameter in own.parameters()):
        # A model that is frozen whole was frozen for inference, not to hold its values.
        own.requires_grad_()
    return own if device is None else own.to(device)


def has_half_precision(model: nn.Module) -> bool:
    """Whether any parameter is float16 or bfloat16."""
    return any(parameter.dtype in _HALF for parameter in model.parameters())


class Comparison:
    """The distance from the original's outputs, which every stage tries to keep small.

    It sums each output's relative squared error, and for class scores also the KL divergence.
    Class scores are the outputs named `logits`, or a lone matrix.

    Args:
        sample: What the original made of a batch.
    """

    def __init__(self, sample: Outputs) -> None:
        if not sample:
            raise MaskError(
                "model: returned no floating-point tensor, so there is nothing to compare. Wrap it "
                "in a module that returns its logits or its features."
            )
        check_finite(sample)
        self._temperatures = {
            name: _temperature(x)
            for name, x in sample.items()
            if x.shape[-1] > 1 and x.ndim > 1 and ("logits" in name or (not name and x.ndim == 2))
        }

    @property
    def has_scores(self) -> bool:
        """Whether any output is class scores."""
        return bool(self._temperatures)

    def distance(self, found: Outputs, expected: Outputs) -> Tensor:
        """Return the distance on one batch."""
        terms = []
        for name, x, target in _pairs(found, expected):
            terms.append(squared_error(x, target))
            if temperature := self._temperatures.get(name):
                # Each pass over a language model's scores takes as long as one of its layers.
                softened = (
                    (x, target) if temperature == 1 else (x / temperature, target / temperature)
                )
                new, old = (F.log_softmax(each, -1) for each in softened)
                terms.append((old.exp() * (old - new)).sum(-1).mean())
        return torch.stack(terms).sum()

    def mean_distance(self, found: Iterable[Outputs], expected: list[Outputs]) -> float:
        """Return the mean of the distances on several batches."""
        with torch.no_grad():
            pairs = zip(found, expected, strict=True)
            return sum(float(self.distance(*pair)) for pair in pairs) / len(expected)

    def probe(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """Project the outputs on a random direction, and return the sum.

        The expected square of the change in this sum is the change in `distance`, to second
        order. So its gradient tells how much an error anywhere in the model matters.
        """

        def signs(x: Tensor) -> Tensor:
            drawn = torch.randint(2, x.shape, generator=generator, dtype=torch.int8, device="cpu")
            return drawn.to(x).mul_(2).sub_(1)

        terms = []
        for name, x in outputs.items():
            direction = signs(x).div_(x.detach().norm().clamp(min=1e-12))
            if temperature := self._temperatures.get(name):
                chances = F.softmax(x.detach() / temperature, -1)
                noise = signs(x).mul_(chances.sqrt())
                noise -= chances * noise.sum(-1, keepdim=True)
                direction += noise / (temperature * (2 * x[..., 0].numel()) ** 0.5)
            terms.append((x * direction).sum())
        return torch.stack(terms).sum()

    def agreement(self, pairs: Iterable[tuple[Outputs, Outputs]]) -> tuple[float, float]:
        """Return the agreement and the relative error of the main output, over several batches.

        Agreement is the share of equal top classes, or else the mean cosine similarity of rows.
        """
        alike, lost, total = [], 0.0, 0.0
        for found, expected in pairs:
            name = next(iter(self._temperatures or expected))
            x, target = found[name], expected[name]
            if name in self._temperatures:
                alike.append((x.argmax(-1) == target.argmax(-1)).flatten().float())
            else:
                rows = len(x) if x.shape[1:].numel() > 1 else 1
                alike.append(F.cosine_similarity(x.reshape(rows, -1), target.reshape(rows, -1)))
            lost += float((x - target).square().sum())
            total += float(target.square().sum())
        return float(torch.cat(alike).mean()), (lost / max(total, 1e-30)) ** 0.5


def squared_error(found: Tensor, expected: Tensor) -> Tensor:
    """Return the mean squared difference, relative to the mean square of `expected`."""
    return F.mse_loss(found, expected) / expected.square().mean().clamp(min=1e-24)


def check_finite(outputs: Outputs) -> None:
    """Raise if the original's outputs cannot serve as targets."""
    for name, x in outputs.items():
        if x.numel() and not all(bound.isfinite() for bound in x.detach().aminmax()):
            raise MaskError(
                f"inputs: the model's output{name} is infinite or NaN on some of them, expected "
                "finite values to compare with. Check the inputs and the weights."
            )


def _pairs(found: Outputs, expected: Outputs) -> Iterable[tuple[str, Tensor, Tensor]]:
    for name, target in expected.items():
        x = found.get(name)
        if x is None or x.shape != target.shape:
            raise MaskError(
                f"model: its output{name} has shape {None if x is None else tuple(x.shape)}, "
                f"expected the original's {tuple(target.shape)}. Wrap both in a module that "
                "returns only the tensors to compare."
            )
        yield name, x, target.to(x)


def _temperature(logits: Tensor) -> float:
    """Soften a confident model's scores until the other classes count too."""
    for temperature in (1.0, 2.0):
        if F.softmax(logits / temperature, -1).amax(-1).mean() < 0.9:
            return temperature
    return 4.0
