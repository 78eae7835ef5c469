"""Collects the gradient that absent and pruned weights would get, for one training step."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.selection import ParamRef
from maskgrad.kernels import working_dtype
from maskgrad.layers import PackedWeight
from maskgrad.pruning import ranks
from maskgrad.pruning.ranks import Group

# A tile has about as many elements as the layer has connections, within these bounds.
_SMALLEST_TILE, _LARGEST_TILE = 2**14, 2**22


class Collector:
    """Records one weight's dense gradient over the backward passes between `start` and `stop`."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def start(self, ref: ParamRef) -> None:
        """Collect from the next backward pass on."""
        raise NotImplementedError

    def stop(self) -> None:
        """Stop collecting, and drop what was collected."""
        self.tensors = []

    def close(self) -> None:
        """Stop, and remove all hooks. `start` may still follow."""
        self.stop()

    def tiles(self, ref: ParamRef, group: Group) -> Iterator[Tensor]:
        """Yield consecutive flat pieces of the gradient, summed over the passes and the ranks."""
        raise NotImplementedError

    def is_finite(self) -> bool:
        """Whether all that was collected is finite."""
        return all(bool(tensor.isfinite().all()) for tensor in self.tensors)


class MaskedCollector(Collector):
    """For a dense parameter: sums its gradients before they are masked."""

    # Silences torch's warning that a tensor's hooks are not pickled.
    __torch_unserializable__ = True
    _handle: RemovableHandle | None = None

    def start(self, ref: ParamRef) -> None:
        if ref.parameter.requires_grad:
            self._handle = _torch.register_first_gradient_hook(ref.parameter, self)

    def stop(self) -> None:
        super().stop()
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    @_torch.never_compiled
    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            if not self.tensors:
                self.tensors = [_zeros(gradient.shape, gradient)]
            self.tensors[0] += gradient.detach()

    def tiles(self, ref: ParamRef, group: Group) -> Iterator[Tensor]:
        total = self.tensors[0] if self.tensors else _zeros(ref.shape, ref.parameter)
        yield ranks.summed(total, group).flatten()


class PackedCollector(MaskedCollector):
    """For a packed weight: has its modules form the dense weight, and sums that one's gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.key = next(_keys)
        state.collectors[self.key] = self
        self._packed: PackedWeight | None = None

    def start(self, ref: ParamRef) -> None:
        if ref.parameter.requires_grad and isinstance(ref.storage, PackedWeight):
            self._packed, ref.storage.observer = ref.storage, _Tap(self.key)

    def stop(self) -> None:
        super().stop()
        # A newer schedule may have replaced the observer.
        if self._packed and getattr(self._packed.observer, "key", None) == self.key:
            self._packed.observer = None
        self._packed = None


class _Tap:
    """Returns a copy of a weight, whose gradient also goes to the collector with this key."""

    def __init__(self, key: int) -> None:
        self.key = key

    def __call__(self, weight: Tensor) -> Tensor:
        return torch.ops.maskgrad.tap(weight, weight.new_empty(0), self.key)


class SparseCollector(Collector):
    """For a `SparseLinear`: keeps its inputs and output gradients, whose product is the gradient.

    It is a forward hook that stays between updates, because compiled code does not notice a new
    one. Pickles name this class, and a copy of the model gets an idle one.
    """

    def __init__(self, layer: nn.Module | None = None) -> None:
        super().__init__()
        self.is_on = False
        self.key = next(_keys)
        state.collectors[self.key] = self
        self._handle: RemovableHandle | None = None
        if layer is not None:
            self._attach(layer)

    def __reduce__(self) -> tuple[object, ...]:
        return SparseCollector, ()

    def start(self, ref: ParamRef) -> None:
        if self._handle is None:
            self._attach(ref.owners[0][0])
        self.is_on = True

    def stop(self) -> None:
        super().stop()
        self.is_on = False

    def close(self) -> None:
        super().close()
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def __call__(
        self,
        _: nn.Module,
        arguments: tuple[Tensor, ...],
        keywords: dict[str, Tensor],
        output: Tensor,
    ) -> Tensor | None:
        if self.is_on and output.requires_grad:
            inputs = arguments[0] if arguments else keywords["input"]
            return torch.ops.maskgrad.tap(output, inputs.detach(), self.key)
        return None

    def tiles(self, ref: ParamRef, group: Group) -> Iterator[Tensor]:
        rows, columns = ref.shape
        dtype = working_dtype(ref.parameter.dtype)
        inputs = [x.reshape(-1, columns).to(dtype).conj() for x in self.tensors[::2]]
        gradients = [g.reshape(-1, rows).to(dtype) for g in self.tensors[1::2]]
        area = min(max(ref.parameter.numel(), _SMALLEST_TILE), _LARGEST_TILE)
        height = max(area // columns, 1)
        for top in range(0, rows, height):
            tile = _zeros((min(height, rows - top), columns), ref.parameter)
            for x, gradient in zip(inputs, gradients, strict=True):
                tile.addmm_(gradient[:, top : top + height].T, x)
            yield ranks.summed(tile, group).flatten()

    def _attach(self, layer: nn.Module) -> None:
        _torch.make_compiled_code_notice_hooks(layer)
        self._handle = layer.register_forward_hook(self, prepend=True, with_kwargs=True)


def collector_for(ref: ParamRef) -> Collector:
    """Make a collector of the kind that the weight's storage needs."""
    if ref.sparse:
        return SparseCollector(ref.owners[0][0])
    return PackedCollector() if ref.storage else MaskedCollector()


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.zeros(shape, dtype=working_dtype(like.dtype), device=like.device)


_keys = itertools.count()


def _collect(gradient: Tensor, inputs: Tensor, key: int) -> Tensor:
    collector = state.collectors.get(key)
    if isinstance(collector, SparseCollector) and collector.is_on:
        # Copies, since a compiled graph reuses its buffers and a loader may reuse the batch's.
        collector.tensors += [inputs.detach().clone(), gradient.detach().clone()]
    elif isinstance(collector, PackedCollector):
        collector(gradient)
    return gradient.clone()


class _Saved(Protocol):
    key: int
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def _save(ctx: _Saved, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.key = inputs[2]


def _backward(ctx: _Saved, gradient: Tensor) -> tuple[Tensor, None, None]:
    (inputs,) = ctx.saved_tensors
    # A backward pass that builds a graph computes a gradient penalty, which is part of the loss.
    if not torch.is_grad_enabled():
        gradient = torch.ops.maskgrad.collect_gradient(gradient, inputs, ctx.key)
    return gradient, None, None


def _copy(tensor: Tensor, inputs: Tensor, key: int) -> Tensor:
    return tensor.clone()


# `tap` passes a layer's output on, and its gradient back through `collect_gradient`. They are
# operators because that is the one way to have a side effect in a compiled backward pass.
_library = torch.library.Library("maskgrad", "FRAGMENT")
for _name, _function in (("tap", _copy), ("collect_gradient", _collect)):
    _library.define(f"{_name}(Tensor tensor, Tensor inputs, SymInt key) -> Tensor")
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    _library.impl(_name, _copy, "Meta")
torch.library.register_autograd("maskgrad::tap", _backward, setup_context=_save, lib=_library)
