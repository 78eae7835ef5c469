"""Times a pruned, packed model against its dense forms, once it has given the same results."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import maskgrad as mg
from benchmarks.speed import baselines
from benchmarks.timing import median_seconds


@dataclass(frozen=True)
class Settings:
    """What the command line has chosen for all rows."""

    device: str = "cpu"
    compiles: bool = True
    gene_sets: str | None = None
    seconds: float = 1.5

    def hurried(self):
        """For the rows that have many cells."""
        return replace(self, seconds=self.seconds / 2)


@dataclass(frozen=True)
class SpeedUp:
    """How many times as fast as each baseline. `dense_ms` is the time of the fastest."""

    fastest: float
    plain: float
    compiled: float | None
    dense_ms: float


def magnitude_masks(density, scope):
    return lambda model: mg.select(mg.scores.magnitude(model), density=density, scope=scope)


def drawn_masks(density):
    return lambda model: {
        name: torch.rand(weight.shape, device=weight.device) < density
        for name, weight in model.named_parameters()
        if weight.ndim > 1
    }


def inference(model, x):
    model.eval()

    @torch.no_grad()
    def run():
        return [_first(model(x))]

    return run


def forward_and_backward(model, x):
    """The output and the gradients of the input and of all parameters."""
    x, gradients = x.detach().requires_grad_(), []

    def run():
        y = _first(model(x))
        if not gradients:
            gradients.append(torch.empty_like(y).copy_(_fixed_noise(y)))
        return [y, torch.autograd.grad(y, [x, *model.parameters()], gradients)[0]]

    return run


def training(make_optimizer):
    """A whole step. Its rate is zero, so that the models stay comparable while they are timed."""

    def workload(model, x):
        optimizer, targets = make_optimizer(model.train().parameters(), lr=0.0), []

        def run():
            optimizer.zero_grad()
            y = _first(model(x))
            if not targets:
                targets.append(_fixed_noise(y))
            torch.nn.functional.mse_loss(y, targets[0]).backward()
            optimizer.step()
            return [y]

        return run

    return workload


def compare(
    model, x, workload, maskings, settings, *, compiles=False, packs=True, tries_onednn=True
):
    """One `SpeedUp` for each function in `maskings`, which makes masks for the model."""
    model, x = model.to(settings.device), x.to(settings.device)
    inputs, dense = {"plain": x}, {"plain": model}
    if baselines.has_images(model):
        inputs["channels-last"] = x.contiguous(memory_format=torch.channels_last)
        dense["channels-last"] = baselines.channels_last(model)
    runs = {("dense", form): workload(dense[form], inputs[form]) for form in dense}
    if tries_onednn and len(dense) == 1 and (other := baselines.with_onednn(model)):
        runs["dense", "oneDNN"] = workload(other, x)
        _check(runs["dense", "oneDNN"](), runs["dense", "plain"](), "oneDNN")
    if isinstance(model, torch.nn.LSTM) and x.is_cpu:
        runs["dense", "MKL"] = baselines.without_onednn(runs["dense", "plain"])
    if compiles and settings.compiles:
        form = list(dense)[-1]
        runs["compiled", form] = workload(torch.compile(dense[form], dynamic=False), inputs[form])
        _check(runs["compiled", form](), runs["dense", "plain"](), "The compiled model")
    for index, masking in enumerate(maskings):
        keep = masking(model)
        expected = _reference(model, keep, workload, x)
        for form in dense:
            pruned = mg.prune(copy.deepcopy(dense[form]), keep=keep)
            runs[index, form] = workload(mg.pack(pruned) if packs else pruned, inputs[form])
            _check(_seeded(runs[index, form]), expected, "The pruned model")
    timed = {key: _waited_for(run, x.device) for key, run in runs.items()}
    seconds = median_seconds(timed, seconds=settings.seconds, min_rounds=5, warm_up=1)

    def best(kind):
        return min((time for key, time in seconds.items() if key[0] == kind), default=None)

    return [
        SpeedUp(
            best("dense") / best(index),
            seconds["dense", "plain"] / seconds[index, "plain"],
            best("compiled") and best("compiled") / best(index),
            1000 * best("dense"),
        )
        for index in range(len(maskings))
    ]


def _reference(model, keep, workload, x):
    """The results of a plain model whose weights were zeroed by hand."""
    model = copy.deepcopy(model)
    for name, mask in keep.items():
        model.get_parameter(name).data.mul_(mask)
    return _seeded(workload(model, x))


def _seeded(run):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return run()


@torch.no_grad()
def _check(results, expected, what):
    for got, wanted in zip(results, expected, strict=True):
        tolerance = 0.05 if wanted.dtype == torch.bfloat16 else 1e-3
        if got.shape != wanted.shape or not (got - wanted).norm() <= tolerance * wanted.norm():
            raise AssertionError(f"{what} gives other results than the plain, dense one.")


def _first(output):
    return output if isinstance(output, Tensor) else output[0]


def _fixed_noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def _waited_for(run, device):
    if device.type == "cpu":
        return run
    return lambda: (run(), torch.accelerator.synchronize(device))
