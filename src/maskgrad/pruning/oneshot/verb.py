"""`prune_oneshot`, which prunes and refits one block after another."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from maskgrad.core.masks import Model, apply_changes, prune, uninterrupted, watch_children
from maskgrad.core.running import copy_tensors, observing
from maskgrad.core.selection import Params, Selections, check_module
from maskgrad.errors import MaskError, listed, warn
from maskgrad.pruning.arguments import checked_device, checked_scale
from maskgrad.pruning.oneshot.amounts import choose_weights
from maskgrad.pruning.oneshot.fitting import METHODS, Fit, Fitter
from maskgrad.pruning.oneshot.statistics import block_grams
from maskgrad.pruning.oneshot.walk import visit_blocks
from maskgrad.pruning.oneshot.weights import ChosenWeight
from maskgrad.pruning.scores import Batch, BatchLoss, check_data, progress_bar


def prune_oneshot(
    model: Model,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    sparsity: float | Mapping[str, float] | None = None,
    method: str = "admm",
    params: Params = None,
    exclude: Params = None,
    *,
    pattern: tuple[int, int] | None = None,
    keep: Selections | None = None,
    damping: float | None = None,
    device: torch.device | str | int | None = None,
    report: Callable[[str, float], object] | None = None,
    progress: bool = True,
) -> Model:
    """Prune, and refit what stays so that each layer's output changes least. Returns `model`.

    It goes block by block, each seeing the pruned earlier ones. Frozen elements keep their values.
    If it is interrupted, each block is either done or untouched, and the exception names those
    that are done. Calling it again goes on from there.

    Args:
        model: Has linear layers, convolutions, attention or experts.
        batch_loss: Runs the model on a batch, in `eval()` and without gradients. What it returns
            is unused, and most calls are cut short.
        batches: The calibration data, which is read once. Padding does not count.
        sparsity: The fraction to remove from each weight, or a dict of them by name or pattern.
        method: `"admm"` is most accurate, `"sparsegpt"` is faster, and `"wanda"` refits nothing.
        params: Names or patterns; by default, all but a language model's head and its routers.
        exclude: Names or patterns to leave out of those.
        pattern: Instead of a fraction, `(n, m)` keeps `n` of each `m` consecutive inputs.
        keep: Instead of a fraction, the masks to refit under, as for `mg.prune`. With those of
            `units.select`, the layers that read the removed units make up for them.
        damping: How strongly weights are held near their old values, relative to the size of their
            inputs. Raise it if the batches are few, or unlike the data to come.
        device: Where one block at a time is run and refitted. The model stays where it is.
        report: Called with each weight's name and relative error: the norm of the change in its
            layer's outputs on the batches, over the norm of those outputs without the bias.
        progress: Whether a long call shows a bar on a terminal.

    >>> import torch, maskgrad as mg
    >>> layer, x, errors = torch.nn.Linear(16, 4), torch.randn(64, 4) @ torch.randn(4, 16), {}
    >>> _ = mg.prune_oneshot(layer, layer, [x], sparsity=0.5, report=errors.__setitem__)
    >>> int(layer.weight.count_nonzero()), errors["weight"] < 0.1
    (32, True)
    """
    check_module(model)
    check_data(batch_loss, batches)
    if not isinstance(method, str) or method not in METHODS:
        raise MaskError(f"method: got {method!r}, expected one of {', '.join(map(repr, METHODS))}.")
    solver, usual = METHODS[method]
    damping = usual if damping is None else checked_scale(damping, "damping")
    if not (report is None or callable(report)):
        raise MaskError(f"report: got {report!r}, expected a function such as print.")
    place = checked_device(device)
    weights, last_masks = choose_weights(model, params, exclude, sparsity, pattern, keep)
    # Copied, because a loader may fill the same tensors for every batch.
    if not (batches := [copy_tensors(batch) for batch in batches]):
        raise MaskError("batches: is empty, expected at least one. An iterator serves once.")

    unreached, count = [], 0
    with ExitStack() as stack:
        done = stack.enter_context(_naming_finished(model))
        stack.enter_context(observing(model))
        show = stack.enter_context(progress_bar("Pruning" if progress else None, len(weights)))
        for visit in visit_blocks(model, weights, batch_loss, batches, place):
            own, grams = visit.weights, block_grams(visit, len(batches), place)
            fitter, fits = Fitter(solver, damping, place), []
            for weight in own:
                with torch.autocast((place or weight.ref.parameter.device).type, enabled=False):
                    fits.append(fitter.fit(weight, grams.pop(weight, None)))
                count += 1
                show(count, f"{weight.ref.name}: error {fits[-1].error:.1%}")
            with uninterrupted():
                apply_changes(None, [fit.change for fit in fits])
                done.append(visit.name)
            torch.clear_autocast_cache()
            unreached += _reported(own, fits, report)
            del visit, fitter, fits
    if last_masks:
        with uninterrupted():
            prune(model, keep=last_masks)
            # The masks of `units.select` also tell normalisation layers which channels are gone.
            if after_prune := getattr(keep, "after_prune", None):
                after_prune(model)
    if unreached:
        warn(
            f"{listed(unreached)}: got no input from the batches, and so was pruned by magnitude "
            "and not refitted. More or more varied batches may reach it."
        )
    return model


def _reported(
    weights: list[ChosenWeight], fits: list[Fit], report: Callable[[str, float], object] | None
) -> list[str]:
    """Report the errors, and return the names of the matrices that had no inputs."""
    unreached = []
    for weight, fit in zip(weights, fits, strict=True):
        if report:
            report(weight.ref.name, fit.error)
        if len(fit.unreached) == weight.layout.count:
            unreached.append(weight.ref.name)
        elif fit.unreached and weight.layout.axes.experts is not None:
            unreached.append(f"{weight.ref.name} (experts {reprlib.repr(fit.unreached)})")
    return unreached


@contextmanager
def _naming_finished(model: nn.Module) -> Iterator[list[str]]:
    """Yield a list for the names of finished blocks, and add them to any exception's message."""
    done: list[str] = []
    try:
        yield done
    except BaseException as error:
        if done:
            note = (
                f"prune_oneshot has pruned {', '.join(done)}, and left the other blocks as they "
                "were. Call it again to go on."
            )
            if isinstance(error, KeyboardInterrupt | MaskError):
                error.args = (f"{error} {note}".strip(),)
            elif hasattr(error, "add_note"):
                error.add_note(note)
            else:
                warn(note)
        raise
    finally:
        if done:
            # Once, since it visits the whole model.
            with uninterrupted():
                watch_children(model)
