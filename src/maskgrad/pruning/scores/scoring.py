"""What all scores share: which weights, a pass over data that leaves no trace, and the result."""

import math
import operator
import reprlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.changes import state_of
from maskgrad.core.computed import add_stage, remove_stage
from maskgrad.core.distributed import is_sharded, whole
from maskgrad.core.names import choose, is_transposed_linear
from maskgrad.core.protocol import Owner, Stage
from maskgrad.core.scratch import evaluating, scratch_buffers
from maskgrad.core.slots import Slot, check_module
from maskgrad.core.stages import compute, helper_modules
from maskgrad.errors import MaskError
from maskgrad.gating.blocks import Block
from maskgrad.pruning import ranks
from maskgrad.pruning.selecting import OUTPUT_AXIS

Params: TypeAlias = str | Iterable[str] | None
BatchLoss: TypeAlias = Callable[[Any], Any]

_QUIET_SECONDS = 1.0
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Scoring:
    """One call of a score."""

    def __init__(self, model: nn.Module, params: Params, process_group: Any) -> None:
        check_module(model)
        self.model = model
        self.slots = choose(model, params)
        if not self.slots:
            raise MaskError(f"params: got {params!r}, expected at least one name or pattern.")
        for slot in self.slots:
            if slot.parameter.is_meta:
                raise MaskError(f"{slot.name}: is on the meta device. Load its values first.")
        self.group = ranks.group_for(model, process_group)
        self.device = self.slots[0].parameter.device
        self.batch_count = 0
        """Of the last pass, over all ranks."""

    def weights(self) -> Iterator[Tensor]:
        """Each weight as its module reads it in `eval()`, in at least single precision."""
        helpers = helper_modules(self.model)
        for slot in self.slots:
            with torch.no_grad(), evaluating(helpers):
                weight = whole(compute(*slot.readers[0]).detach())
            yield weight.to(precise(weight.dtype))

    def result(self, scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """The scores by name, with pruned elements last. It takes over the tensors."""
        named = {}
        for slot, score in zip(self.slots, scores, strict=True):
            named[slot.name] = score.masked_fill_(state_of(slot).pruned, -math.inf)
            module = slot.readers[0][0]
            if is_transposed_linear(module) or isinstance(module, _TRANSPOSED):
                setattr(score, OUTPUT_AXIS, 1)
        return named

    def shared_result(self, scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """For scores without data, which each rank could compute: the first rank's."""
        return self.result(ranks.from_first_rank(score, self.group) for score in scores)

    def check_not_sharded(self) -> None:
        for name, parameter in self.model.named_parameters():
            if is_sharded(parameter):
                raise MaskError(
                    f"{name}: is sharded, but this score needs the gradient of whole weights. "
                    "Score before fully_shard, with process_group= to share the batches."
                )

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Let the model run without changing a buffer, compiling a graph or involving DDP."""
        with ExitStack() as stack:
            stack.enter_context(scratch_buffers(self.model))
            stack.enter_context(_torch.without_compilation())
            for module in self.model.modules():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    # Its broadcast of buffers would hang ranks with unequal numbers of batches.
                    flag = "require_forward_param_sync"
                    stack.callback(setattr, module, flag, getattr(module, flag))
                    setattr(module, flag, False)
                    stack.enter_context(module.no_sync())
            yield

    def run(self, visit: Callable[[Any], None], batches: Iterable[Any], label: str | None) -> None:
        """Visit each batch. A long pass shows a bar with `label`, unless that is None."""
        count, total = 0, operator.length_hint(batches) or None
        start, bar = time.monotonic(), None
        with ExitStack() as stack:
            for batch in batches:
                visit(batch)
                count += 1
                if label and bar is None and time.monotonic() - start >= _QUIET_SECONDS:
                    bar = stack.enter_context(_progress_bar())
                    task = bar.add_task(label, total=total)
                if bar is not None:
                    bar.update(task, completed=count)
        (self.batch_count,) = ranks.summed_counts([count], self.device, self.group)
        if not self.batch_count:
            raise MaskError("batches: is empty, expected at least one. An iterator serves once.")


def check_data(batch_loss: Any, batches: Any) -> None:
    if not callable(batch_loss) or isinstance(batch_loss, Tensor):
        raise MaskError(
            f"batch_loss: got {reprlib.repr(batch_loss)}, expected a function that runs the model "
            "on a batch and returns the loss."
        )
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not is_iterable or isinstance(batches, str | Mapping):
        raise MaskError(
            f"batches: got a {type(batches).__name__}, expected an iterable of batches, such as a "
            "DataLoader. Put a single batch in a list."
        )


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Replacement(Stage):
    temporary = True

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self.replace = replace

    def __call__(self, module: nn.Module, weight: Tensor) -> Tensor:
        return self.replace(weight)


@contextmanager
def reading_as(readers: list[Owner], replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within the block, `readers` see `replace(weight)` for their weight."""
    stage = _Replacement(replace)
    add_stage(readers, stage)
    try:
        yield
    finally:
        remove_stage(readers, stage)


@contextmanager
def probing(slots: list[Slot]) -> Iterator[list[Tensor]]:
    """Add zeros to each weight: their gradient is the weight's, whatever is frozen or pruned.

    `mask_grad` gives that gradient times the weight, which is lost where the weight is zero.
    """
    probes, block = [], Block("mg.scores")

    def add(probe: Tensor, weight: Tensor) -> Tensor:
        block.note_read()
        block.refuse_reentrant()
        return weight + probe

    with ExitStack() as stack:
        stack.callback(block.close)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for slot in slots:
            with torch.no_grad():
                weight = compute(*slot.readers[0])
            zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
            probes.append(zero.expand(weight.shape).requires_grad_())
            stack.enter_context(reading_as(slot.readers, partial(add, probes[-1])))
        yield probes


def _progress_bar() -> Any:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
