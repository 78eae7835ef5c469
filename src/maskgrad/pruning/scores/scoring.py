"""What all scores share: which weights, a pass over data that leaves no trace, and the result."""

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import (
    WeightTransform,
    add_transform,
    compute,
    evaluating,
    remove_transform,
    scratch_buffers,
)
from maskgrad.core.distributed import is_sharded, whole
from maskgrad.core.masks import mask_state
from maskgrad.core.selection import (
    Owner,
    ParamRef,
    Params,
    check_module,
    choose_params,
    helper_modules,
)
from maskgrad.errors import MaskError
from maskgrad.gating import Block
from maskgrad.kernels import working_dtype
from maskgrad.layer_types import weight_type
from maskgrad.pruning import ranks
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.score_tensor import with_axes
from maskgrad.pruning.scores.progress import progress_bar

Batch = TypeVar("Batch")
BatchLoss: TypeAlias = Callable[[Batch], object]


class Scoring:
    """One call of a score."""

    def __init__(
        self, model: nn.Module, params: Params, exclude: Params, process_group: Group
    ) -> None:
        check_module(model)
        self.model = model
        self.refs = choose_params(model, params, exclude)
        if not self.refs:
            raise MaskError(f"params: got {params!r}, expected at least one name or pattern.")
        for ref in self.refs:
            if ref.parameter.is_meta:
                raise MaskError(f"{ref.name}: is on the meta device. Load its values first.")
        self.group = ranks.group_for(model, process_group)
        self.device = self.refs[0].parameter.device
        self.batch_count = 0
        """Of the last pass, over all ranks."""

    def weights(self) -> Iterator[Tensor]:
        """Each weight as its module reads it in `eval()`, in at least single precision."""
        helpers = helper_modules(self.model)
        for ref in self.refs:
            with torch.no_grad(), evaluating(helpers):
                weight = whole(compute(*ref.readers[0]).detach())
            yield weight.to(working_dtype(weight.dtype))

    def result(self, scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """The scores by name, with pruned elements last. It takes over the tensors."""
        named = {}
        for ref, score in zip(self.refs, scores, strict=True):
            module, name = ref.readers[0]
            entry = weight_type(type(module), name)
            score.masked_fill_(mask_state(ref).pruned, -math.inf)
            named[ref.name] = with_axes(score, entry.axes) if entry else score
        return named

    def shared_result(self, scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """For scores without data, which each rank could compute: the first rank's."""
        return self.result(ranks.from_first_rank(score, self.group) for score in scores)

    def check_not_sharded(self) -> None:
        """Raise under FSDP2, for scores that need gradients."""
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

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Let the model run in `eval()` without gradients, and call each of its layers."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(evaluating(self.model.modules()))
            stack.enter_context(self.leaving_no_trace())
            # The fused transformer layer would call none of its children.
            fast_path = torch.backends.mha
            stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
            fast_path.set_fastpath_enabled(False)
            yield

    def run(
        self, visit: Callable[[Batch], object], batches: Iterable[Batch], label: str | None
    ) -> None:
        """Visit each batch. A long pass shows a bar with `label`, unless that is None."""
        count = 0
        with progress_bar(label, operator.length_hint(batches) or None) as show:
            for batch in batches:
                visit(batch)
                count += 1
                show(count, "")
        (self.batch_count,) = ranks.summed_counts([count], self.device, self.group)
        if not self.batch_count:
            raise MaskError("batches: is empty, expected at least one. An iterator serves once.")


def check_data(batch_loss: object, batches: object) -> None:
    """Raise unless these are a function and something to call it on."""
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


class _Replacement(WeightTransform):
    temporary = True

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self.replace = replace

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        return self.replace(weight)


@contextmanager
def reading_as(readers: list[Owner], replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within the block, `readers` see `replace(weight)` for their weight."""
    transform = _Replacement(replace)
    add_transform(readers, transform)
    try:
        yield
    finally:
        remove_transform(readers, transform)


@contextmanager
def probing(refs: list[ParamRef]) -> Iterator[list[Tensor]]:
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
        for ref in refs:
            with torch.no_grad():
                weight = compute(*ref.readers[0])
            zero = torch.zeros((), dtype=weight.dtype, device=weight.device)
            probes.append(zero.expand(weight.shape).requires_grad_())
            stack.enter_context(reading_as(ref.readers, partial(add, probes[-1])))
        yield probes
