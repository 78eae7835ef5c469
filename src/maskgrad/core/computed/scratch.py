"""Running a model to learn something about it, and leaving it as it was."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.selection import storage_buffers


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put exactly these modules in evaluation mode for a while."""
    modes = {module: module.training for module in modules}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Let the model update copies of its buffers; writing old values back would spoil a graph."""
    copies: dict[int, Tensor] = {}
    with ExitStack() as undo:
        for module in model.modules():
            buffers, constant = _torch.own_buffers(module), storage_buffers(module)
            for name, buffer in list(buffers.items()):
                if buffer is not None and not buffer.requires_grad:
                    undo.callback(buffers.__setitem__, name, buffer)  # TorchScript's is no dict.
                    if name not in constant:
                        buffers[name] = copies.setdefault(id(buffer), buffer.clone())
        yield
