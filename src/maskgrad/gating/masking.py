"""Multiplying weights by differentiable masks for the length of a block."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from maskgrad.core.computed import (
    WeightTransform,
    adapt_parents,
    add_transform,
    remove_transform,
    with_dense_gradient,
)
from maskgrad.core.distributed import is_sharded
from maskgrad.core.running import without_side_effects
from maskgrad.core.selection import (
    Match,
    Owner,
    ParamRef,
    Params,
    addresses_stored_values,
    as_tensor,
    broadcast,
    check_module,
    choose_params,
    disagreement,
    gather,
    match,
)
from maskgrad.errors import MaskError
from maskgrad.gating.blocks import Block


class _MaskTransform(WeightTransform):
    temporary = True

    def __init__(self, mask: Tensor, block: Block, ref: ParamRef, positions: Tensor | None) -> None:
        self.mask = mask
        self.block = block
        self.dense_shape = ref.shape
        self.positions = positions

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        self.block.note_read()
        mask = self.mask
        if self.positions is not None:
            # Indexing the mask as it is keeps its gradient from growing to the dense size.
            offsets = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
            mask = mask.take(gather(offsets.expand(self.dense_shape), self.positions))
        return multiply(owner[0], weight, mask)


def multiply(module: nn.Module, weight: Tensor, mask: Tensor) -> Tensor:
    """`weight * mask`, in the weight's dtype and on its device."""
    return weight * with_dense_gradient(module, mask.to(weight.device, weight.dtype), weight.shape)


@contextmanager
def masked(model: nn.Module, masks: Tensor | Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, weights read as `weight * mask`, and gradients reach both.

    Nested blocks multiply. `backward()` may come after the block, unless it recomputes a
    checkpoint.

    Args:
        model: The module whose weights are masked.
        masks: Tensors that broadcast to the weights, by name or pattern; or one tensor, for the
            module's own `weight`.

    >>> import torch, maskgrad as mg
    >>> layer, mask = torch.nn.Linear(2, 3), torch.tensor([1.0, 2.0], requires_grad=True)
    >>> x = torch.tensor([0.5, 0.3])
    >>> with mg.masked(layer, mask):
    ...     layer(x).sum().backward()
    >>> torch.allclose(mask.grad, layer.weight.sum(0) * x)
    True
    """
    check_module(model)
    block = Block("mg.masked")
    with block.opened_on(model), _masking(model, masks, block):
        yield


@contextmanager
def _masking(model: nn.Module, masks: object, block: Block) -> Iterator[None]:
    transforms = {}
    for ref, (first, *others) in match(model, masks).items():
        ref.check_computable()
        if is_sharded(ref.parameter):
            raise MaskError(
                f"{ref.name}: is sharded, but {block.call} needs the whole weight. Call it before "
                "fully_shard, or use DDP."
            )
        for other in others:
            if not _interchangeable(first, other, ref):
                raise disagreement(ref, first, other)
        mask = _as_factor(first.given, ref)
        shape, positions = ref.mask_shape, None
        if ref.sparse and not addresses_stored_values(ref, first.key, mask):
            shape, positions = ref.shape, ref.sparse.pattern.positions
        broadcast(mask, shape, ref.name, "mask")
        transforms[ref] = _MaskTransform(mask, block, ref, positions)
    with ExitStack() as undo:
        undo.callback(adapt_parents, model)
        for ref, transform in transforms.items():
            undo.callback(remove_transform, ref.readers, transform)
            add_transform(ref.readers, transform)
        adapt_parents(model)
        yield


def mask_grad(
    model: nn.Module,
    closure: Callable[[], Tensor],
    params: Params = None,
    create_graph: bool = False,
    *,
    exclude: Params = None,
) -> dict[str, Tensor]:
    """The gradient of a loss with respect to a mask of ones on each weight, by name.

    Frozen elements have one too. No `.grad`, `requires_grad` flag or buffer changes. Checkpoints
    with `use_reentrant=True` are refused, since they hide their weights from `autograd.grad`.

    Args:
        model: The module whose weights are masked.
        closure: Runs the model and returns a scalar loss, without calling `backward()`.
        params: Names or patterns; by default, the weights of linear, convolution, recurrent and
            attention layers.
        exclude: Names or patterns to leave out of those.
        create_graph: Make the results differentiable with respect to the weights and inputs.

    >>> import torch, maskgrad as mg
    >>> layer, x = torch.nn.Linear(2, 3), torch.tensor([0.5, 0.3])
    >>> gradients = mg.mask_grad(layer, lambda: layer(x).sum())
    >>> torch.allclose(gradients["weight"], layer.weight * x)
    True
    """
    check_module(model)
    if not callable(closure):
        raise MaskError(
            f"closure: got a {type(closure).__name__}, expected a function that returns the loss."
        )
    ones = {}
    for ref in choose_params(model, params, exclude):
        ones[ref.name] = ref.parameter.new_ones(()).expand(ref.mask_shape).requires_grad_()
    block = Block("mg.mask_grad")
    with (
        block.opened_on(model),
        torch.enable_grad(),
        without_side_effects(model, restore_rng=False),
        _masking(model, ones, block),
    ):
        loss = closure()
        block.refuse_reentrant()
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise MaskError(
                f"closure: returned {reprlib.repr(loss)}, expected a scalar loss that is attached "
                "to the graph. Run the model inside it, and do not call .item() or .detach()."
            )
        if not ones:
            return {}
        gradients = torch.autograd.grad(
            loss, list(ones.values()), create_graph=create_graph, materialize_grads=True
        )
    return dict(zip(ones, gradients, strict=True))


def _interchangeable(first: Match, second: Match, ref: ParamRef) -> bool:
    if first.given is second.given:
        return True
    one, other = _as_factor(first.given, ref), _as_factor(second.given, ref)
    # Of two equal masks that both want a gradient, one would go without.
    return not (one.requires_grad or other.requires_grad) and torch.equal(one, other)


def _as_factor(given: object, ref: ParamRef) -> Tensor:
    is_numbers = isinstance(given, list | np.ndarray | int | float)
    mask = as_tensor(given, ref.name) if is_numbers else given
    if not isinstance(mask, Tensor) or (mask.is_complex() and not ref.parameter.is_complex()):
        raise MaskError(
            f"{ref.name}: got {reprlib.repr(given)}, expected a tensor to multiply the "
            f"{ref.parameter.dtype} weight by. To switch elements off for good, use mg.prune."
        )
    return mask
