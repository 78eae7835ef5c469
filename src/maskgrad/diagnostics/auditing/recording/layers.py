"""Watches the layers of a forward pass: their order, and what each normalisation is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from maskgrad.core.selection import ParamRef, helper_modules, param_refs

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Each channel is normalised by its own statistics, which these may keep from step to step.
CHANNEL_NORMS = (
    *_BATCH_NORMS,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
)
_NORMS = (*CHANNEL_NORMS, nn.GroupNorm, nn.LayerNorm)


class LayerCalls:
    """The first call of each module that has parameters or normalises.

    Attributes:
        refs: The model's parameters.
        inputs: What each normalisation was given.
        fresh: The batch norms whose statistics had seen at most one batch before the step.
    """

    def __init__(self, model: nn.Module) -> None:
        self.refs = [ref for ref in param_refs(model) if ref.is_maskable]
        self.inputs: dict[nn.Module, Tensor] = {}
        self._by_reader = {reader: ref for ref in self.refs for reader in ref.readers}
        self._norms: set[nn.Module] = {
            module for module in model.modules() if isinstance(module, _NORMS)
        }
        self._statistics = {norm: _statistics(norm) for norm in self._norms}
        self.fresh = {
            norm
            for norm in self._norms
            if isinstance(norm, _BATCH_NORMS) and int(norm.num_batches_tracked or 0) <= 1
        }
        self._layers = {module for module, _ in self._by_reader} - set(helper_modules(model))
        self._next: dict[nn.Module | None, nn.Module] = {}
        self._last: nn.Module | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the calls inside the block, and let go of their graph at its end."""
        with ExitStack() as hooks:
            hooks.callback(self.inputs.clear)
            for module in self._layers | self._norms:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._record))
            yield

    def ref(self, module: nn.Module, name: str) -> ParamRef | None:
        """Return the parameter that `module` reads as `name`, if there is one."""
        return self._by_reader.get((module, name))

    def norm_after(self, layer: nn.Module) -> nn.Module | None:
        """Return the normalisation that ran next, if no other layer came between."""
        return following if (following := self._next.get(layer)) in self.inputs else None

    def moved_statistics(self, norm: nn.Module) -> Tensor | None:
        """Find the channels whose running statistics have changed. None if it keeps none."""
        before, after = self._statistics[norm], _statistics(norm)
        return None if before is None or after is None else (before != after).any(0)

    def _record(self, module: nn.Module, arguments: tuple[object, ...]) -> None:
        self._next.setdefault(self._last, module)
        self._last = module
        if module in self._norms and arguments and isinstance(arguments[0], Tensor):
            self.inputs.setdefault(module, arguments[0])


def _statistics(norm: nn.Module) -> Tensor | None:
    if isinstance(norm, CHANNEL_NORMS) and not (
        norm.running_mean is None or norm.running_var is None
    ):
        return torch.stack([norm.running_mean, norm.running_var])
    return None
