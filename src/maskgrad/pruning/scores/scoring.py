"""What all scores share: choosing the weights, passing over the batches, naming the result."""

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from maskgrad.core.computed import (
    WeightTransform,
    add_transform,
    compute,
    evaluating,
    remove_transform,
)
from maskgrad.core.distributed import is_sharded, whole
from maskgrad.core.masks import mask_state
from maskgrad.core.running import copy_tensors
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
    """The model, the weights and the ranks of one call of a score."""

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
        """The number of batches in the last pass, over all ranks."""

    def weights(self) -> Iterator[Tensor]:
        """Each weight as its module reads it in `eval()`, in at least single precision."""
        helpers = helper_modules(self.model)
        for ref in self.refs:
            with torch.no_grad(), evaluating(helpers):
                weight = whole(compute(*ref.readers[0]).detach())
            yield weight.to(working_dtype(weight.dtype))

    def result(self, scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """Name the scores, and overwrite those of pruned elements with `-inf`."""
        named = {}
        for ref, score in zip(self.refs, scores, strict=True):
            module, name = ref.readers[0]
            entry = weight_type(type(module), name)
            score.masked_fill_(mask_state(ref).pruned, -math.inf)
            named[ref.name] = with_axes(score, entry.axes) if entry else score
        return named

    def shared_result(self, scores: Iterable[Tensor]) -> dict[str, Tensor]:
        """Like `result`, but every rank gets the first rank's scores."""
        return self.result(ranks.from_first_rank(score, self.group) for score in scores)

    def check_not_sharded(self) -> None:
        """Raise under FSDP2, for scores that need gradients."""
        for name, parameter in self.model.named_parameters():
            if is_sharded(parameter):
                raise MaskError(
                    f"{name}: is sharded, but this score needs the gradient of whole weights. "
                    "Score before fully_shard, with process_group= to share the batches."
                )

    def run(
        self, visit: Callable[[Batch], object], batches: Iterable[Batch], label: str | None
    ) -> None:
        """Call `visit` on a copy of each batch. A long pass shows a bar, if it has a `label`."""
        count = 0
        with progress_bar(label, operator.length_hint(batches) or None) as show:
            for batch in batches:
                visit(copy_tensors(batch))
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
