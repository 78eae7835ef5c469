"""`recover`: trains a pruned model to give the original's outputs."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskgrad.compression.batches import Batches
from maskgrad.compression.offloading import offloading
from maskgrad.compression.outputs import (
    Comparison,
    Outputs,
    Runner,
    check_finite,
    has_half_precision,
    working_copy,
)
from maskgrad.compression.states import StatePairs
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks import Model, has_statistics, uninterrupted
from maskgrad.core.running import ExampleInputs, observing
from maskgrad.core.selection import ParamRef, check_module, param_refs
from maskgrad.errors import MaskError
from maskgrad.pruning import (
    Group,
    checked_device,
    checked_int,
    checked_scale,
    group_for,
    progress_bar,
    summed,
)

# Without `steps=` and `minutes=`, recovery ends after this time or this many passes over the data.
_MINUTES, _PASSES, _LEAST_STEPS = 2.0, 10, 200
# Adam's step is this share of a parameter's root mean square, over the root of its layer's number
# of inputs: the steps of all the weights of one output can add up.
_RATE, _WARM_UP = 0.03, 0.05
# With more classes than this, most are rare in the inputs.
_MANY_CLASSES = 100
_CHECKS = 4


class Duration(NamedTuple):
    """How long to train. Whichever limit is reached first ends it."""

    steps: float
    seconds: float


def checked_duration(steps: object, minutes: object, batches: int) -> Duration:
    """Read `steps=` and `minutes=`, for training on so many batches."""
    if steps is None and minutes is None:
        return Duration(max(_PASSES * batches, _LEAST_STEPS), 60 * _MINUTES)
    return Duration(
        math.inf if steps is None else checked_int(steps, "steps", 0),
        math.inf if minutes is None else 60 * checked_scale(minutes, "minutes"),
    )


def recover(
    model: Model,
    original: nn.Module,
    inputs: Iterable[ExampleInputs],
    steps: int | None = None,
    minutes: float | None = None,
    *,
    device: torch.device | str | int | None = None,
    progress: bool = True,
) -> Model:
    """Train a pruned model to imitate its original, without labels. Returns `model`.

    It distils the outputs and the hidden states of the blocks, with dropout off. Masks hold.
    Embedding tables and a head with over a hundred classes are not trained. `model` gets the state
    that is closest to the original on held-out inputs, so it never gets worse there. Ctrl-C ends
    the training and keeps that state.

    Under `DistributedDataParallel`, pass the wrapper and each rank's own inputs. The ranks then
    average their gradients, and end with the same model.

    Args:
        model: A pruned, packed or shrunk copy of `original`.
        original: The model before pruning. It is left as it is.
        inputs: Batches, each a tensor, a tuple of arguments or a dict of keyword arguments. They
            are read once, and a tenth is held out.
        steps: Stop after this many batches.
        minutes: Stop after this time. Without either, it stops after two minutes or ten passes.
        device: Where copies of both models are trained and run. The models stay where they are.
        progress: Whether a long call shows a bar on a terminal.

    >>> import copy, torch, maskgrad as mg
    >>> original, x = torch.nn.Linear(16, 4), torch.randn(320, 4) @ torch.randn(4, 16)
    >>> model = mg.prune(copy.deepcopy(original), {"weight": mg.at[:, :8]})
    >>> before = (model(x) - original(x)).norm()
    >>> bool((mg.recover(model, original, x.split(16))(x) - original(x)).norm() < before)
    True
    """
    check_module(model)
    if not isinstance(original, nn.Module):
        raise MaskError(f"original: got {original!r}, expected the module before it was pruned.")
    group, place = group_for(model, None), checked_device(device)
    bare, teacher = (
        each.module if isinstance(each, DistributedDataParallel) else each
        for each in (model, original)
    )
    _check_trainable(bare, teacher)
    checked_duration(steps, minutes, 0)
    batches = Batches(inputs)
    with torch.inference_mode(False):
        student = working_copy(bare, place)
        home = next(student.parameters()).device
        if has_half_precision(teacher) or next(teacher.parameters()).device != home:
            teacher = working_copy(teacher, home)
        duration = checked_duration(steps, minutes, len(batches.training))
        distil(student, teacher, batches, duration, progress, group, renews_statistics=True)
        copy_values(student, bare)
    return model


def _check_trainable(model: nn.Module, original: nn.Module) -> None:
    own = {id(parameter) for parameter in model.parameters()}
    if own <= {id(parameter) for parameter in original.parameters()}:
        raise MaskError(
            "model: has no parameters apart from the original's. Keep the original with "
            "copy.deepcopy(model) before you prune."
        )
    if any(map(is_sharded, (*model.parameters(), *original.parameters()))):
        raise MaskError(
            "model: is sharded, but recover needs whole weights. Use DistributedDataParallel."
        )


def _values(model: nn.Module) -> dict[str, Tensor]:
    """Collect what refitting and training can change: parameters and running statistics."""
    statistics = {
        f"{path}.{name}": getattr(module, name)
        for path, module in model.named_modules()
        for name in ("running_mean", "running_var")
        if has_statistics(module)
    }
    return dict(model.named_parameters()) | statistics


def copy_values(source: nn.Module, model: nn.Module) -> None:
    """Give `model` the values of a working copy, in its own dtypes and on its own devices."""
    values = _values(source)
    with uninterrupted(), torch.no_grad():
        for name, tensor in _values(model).items():
            tensor.copy_(values[name])


class _BestState:
    """The values with which the model has been closest to the original on held-out batches."""

    def __init__(self, model: nn.Module, measure: Callable[[], float]) -> None:
        self._tensors = [x for x in _values(model).values() if x.requires_grad or not _is_weight(x)]
        self._measure = measure
        self.distance = measure()
        self._saved = [tensor.detach().clone() for tensor in self._tensors]

    def offer(self) -> float:
        """Keep the model's present values if they are better. Returns their distance."""
        distance = self._measure()
        if distance < self.distance or math.isnan(self.distance):
            with uninterrupted():
                self.distance = distance
                for saved, tensor in zip(self._saved, self._tensors, strict=True):
                    saved.copy_(tensor.detach())
        return distance

    def restore(self) -> None:
        """Give the model the best values."""
        with uninterrupted(), torch.no_grad():
            for saved, tensor in zip(self._saved, self._tensors, strict=True):
                tensor.copy_(saved)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def distil(
    model: nn.Module,
    original: nn.Module,
    batches: Batches,
    duration: Duration,
    progress: bool,
    group: Group = None,
    renews_statistics: bool = False,
) -> int:
    """Train a working copy in place, and leave it in its best state. Returns the steps taken."""
    if 0 in duration:
        return 0
    start, student, teacher = perf_counter(), Runner(model), Runner(original)
    device = next(model.parameters()).device

    def mean(*numbers: float) -> list[float]:
        sums = summed(torch.tensor([*numbers, 1.0], device=device), group)
        return (sums[:-1] / sums[-1]).tolist()

    def measure() -> float:
        return mean(comparison.mean_distance(map(student, batches.validation), expected))[0]

    steps = 0
    with observing(original), progress_bar("Recovering" if progress else None, 100) as show:
        expected = [teacher(batch) for batch in batches.validation]
        comparison = Comparison(expected[0])
        best = _BestState(model, measure)
        with suppress(KeyboardInterrupt):
            if renews_statistics and _renew_statistics(student, batches.training[:32], group):
                best.offer()
                best.restore()
            states = StatePairs(student, teacher, batches.training[0])
            # The two terms of the loss start equally large, whatever their scales.
            with offloading() as save:
                *_, apart = states.compare(batches.validation[0], save)
            weight = best.distance / max(mean(float(apart))[0], 1e-12)
            trained = _trained(model, expected[0] if comparison.has_scores else None)
            optimizer, rate, checks = _adam(trained), _RATE, 0
            # The schedule spans the time that is left, or setting up would use up the warm-up.
            begun = perf_counter()
            seconds = max(duration.seconds - (begun - start), 1e-9)
            for batch in batches.endless():
                # The ranks agree on their progress, and so on each step's rate and on the end.
                (done,) = mean(max(steps / duration.steps, (perf_counter() - begun) / seconds))
                if done * _CHECKS >= checks + 1:
                    checks = int(done * _CHECKS)
                    if not best.offer() <= 1.02 * best.distance:
                        best.restore()
                        optimizer, rate = _adam(trained), rate / 3
                if done >= 1:
                    break
                schedule = min((done + 0.01) / _WARM_UP, 1) * (1 - done)
                with offloading() as save:
                    with torch.enable_grad():
                        found, targets, apart = states.compare(batch, save)
                        check_finite(targets)
                        loss = comparison.distance(found, targets) + weight * apart
                    _step(optimizer, loss, rate * schedule, group)
                steps += 1
                show(int(100 * done), f"(distance {best.distance:.3g})")
        best.restore()
    model.zero_grad()
    return steps


def _trained(model: nn.Module, scores: Outputs | None) -> list[ParamRef]:
    """List the parameters to train: all but embedding tables, and a head with many classes.

    Few of their rows occur in the inputs, and training would favour those over the others.
    """
    classes = {x.shape[-1] for x in scores.values()} if scores else set()
    spared: list[nn.Module]
    spared = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    heads = [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    spared += [head for head in heads if _MANY_CLASSES < head.out_features in classes]
    fixed = {id(parameter) for module in spared for parameter in module.parameters()}
    refs = [r for r in param_refs(model) if r.parameter.requires_grad and r.parameter.numel()]
    return [ref for ref in refs if id(ref.parameter) not in fixed] or refs


def _adam(refs: list[ParamRef]) -> torch.optim.Adam:
    """Make an optimizer with a group for each parameter, whose `scale` multiplies the rate."""
    sizes = [float(ref.parameter.detach().square().mean().sqrt()) for ref in refs]
    inputs = [math.prod(ref.shape[1:]) for ref in refs]
    # Biases and norms move like a typical weight, even if they are zero now.
    least, usual = median(sizes) / 4, median([count for count in inputs if count > 1] or [1])
    groups = [
        {"params": [ref.parameter], "scale": max(size, least) / (usual if n < 2 else n) ** 0.5}
        for ref, size, n in zip(refs, sizes, inputs, strict=True)
    ]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=refs[0].parameter.is_cpu or None)


def _step(optimizer: torch.optim.Adam, loss: Tensor, rate: float, group: Group) -> None:
    parameters = [each["params"][0] for each in optimizer.param_groups]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    if group is not None:
        for parameter in parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = summed(gradient, group)
    for each in optimizer.param_groups:
        each["lr"] = rate * each["scale"]
    optimizer.step()


def _renew_statistics(runner: Runner, batches: list[ExampleInputs], group: Group) -> bool:
    """Measure the batch norms' statistics again, since pruning moves them. False without any."""
    norms = {
        module: module.momentum
        for module in runner.model.modules()
        if has_statistics(module) and all(p.requires_grad for p in module.parameters())
    }
    try:
        for count, batch in enumerate(batches if norms else (), 1):
            for norm in norms:
                vars(norm).update(training=True, momentum=1 / count)
            # A batch with one value for each channel has no variance.
            with suppress(ValueError):
                runner(batch)
    finally:
        for norm, momentum in norms.items():
            vars(norm).update(training=False, momentum=momentum)
    for tensor in (
        getattr(norm, name) for norm in norms for name in ("running_mean", "running_var")
    ):
        tensor.copy_(summed(tensor.clone(), group) / (1 if group is None else group.size()))
    return bool(norms)
