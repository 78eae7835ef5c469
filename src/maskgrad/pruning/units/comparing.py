"""Running a model on the example, and comparing its outputs with earlier ones."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from maskgrad.core.running import (
    ExampleInputs,
    as_arguments,
    copy_tensors,
    observing,
    output_tensors,
)
from maskgrad.pruning.units.resizing import Resize, trying


def run(
    model: nn.Module,
    example: ExampleInputs,
    training: Sequence[nn.Module] = (),
    watching: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> list[Tensor]:
    """Return the output tensors, with all modules but `training` in `eval()`."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    with observing(model):
        arguments, keywords = copy_tensors(as_arguments(example))
        for module in training:
            module.training = True
        with watching():
            output = model(*arguments, **keywords)
    return output_tensors(output)


def tolerance_of(model: nn.Module, outputs: list[Tensor]) -> float:
    """The change that counts as rounding, relative to the largest output."""
    tensors = [t for t in (*outputs, *model.parameters()) if t.is_floating_point()]
    # Accelerators may multiply float32 with the ten bits of float16.
    dtypes = {torch.half if t.dtype == torch.float and not t.is_cpu else t.dtype for t in tensors}
    return max((torch.finfo(dtype).eps ** 0.5 for dtype in dtypes), default=0)


def problem_with(
    model: nn.Module,
    example: ExampleInputs,
    change: Resize,
    expected: list[Tensor],
    tolerance: float | None,
) -> str | None:
    """Run the changed model, and say how it fails to give `expected`.

    With `tolerance=None`, any outputs of the same shapes will do.
    """
    try:
        with trying(model, change):
            found = run(model, example)
    except Exception as error:
        return str(error).partition("\n")[0][:100] or type(error).__name__
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return "an output changes its shape"
    for new, old in zip(found, expected, strict=True) if tolerance is not None else ():
        is_rounded = old.numel() and (old.is_floating_point() or old.is_complex())
        limit = (tolerance or 0) * float(old.abs().nan_to_num(0, 0, 0).max()) if is_rounded else 0
        if not torch.allclose(new, old, rtol=0, atol=limit, equal_nan=True):
            difference = float((new * 1.0 - old * 1.0).abs().max())
            return f"its output changes by {difference:.3g}, expected at most {limit:.3g}"
    return None
