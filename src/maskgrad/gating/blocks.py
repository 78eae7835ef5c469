"""The checks of a `with` block that changes weights: against other threads, and checkpoints."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from maskgrad import _torch
from maskgrad.errors import MaskError

_open_blocks: "dict[Block, tuple[int, set[nn.Module]]]" = {}
"""For each open block: its thread, and the modules with parameters that it covers."""
_lock = threading.Lock()


class Block:
    """One `mg.masked`, `mg.mask_grad` or `mg.fixed_draw` block.

    An activation checkpoint runs its forward pass again in `backward()`. If the block is open
    for only one of the two runs, the gradients would be wrong, so that raises.
    """

    def __init__(self, call: str) -> None:
        self.call = call
        self.saw_reentrant = False
        self.is_open = True
        self._saw_checkpoint = False
        # A checkpoint around the whole block opens it again when it recomputes.
        self._enclosing = [holder for holder, _ in _torch.running_checkpoints()]
        self._opened_in_recomputation = _torch.in_recomputation()

    @contextmanager
    def opened_on(self, model: nn.Module) -> Iterator[None]:
        """Open the block. It affects all threads, so this raises if another has one on `model`."""
        own = threading.get_ident()
        modules = {module for module in model.modules() if _torch.own_parameters(module)}
        try:
            with _lock:
                for block, (thread, theirs) in _open_blocks.items():
                    # On an accelerator, autograd recomputes checkpoints on a thread of its own.
                    if thread != own and modules & theirs and not self._opened_in_recomputation:
                        raise MaskError(
                            f"{self.call}: another thread has an {block.call} block open on this "
                            "model, and each would see the masks of both. Let the threads take "
                            "turns, or give each a copy.deepcopy of the model."
                        )
                _open_blocks[self] = own, modules
            yield
        finally:
            with _lock:
                _open_blocks.pop(self, None)
            self.close()

    def close(self) -> None:
        """Note that the block has ended."""
        self.is_open = False
        self._enclosing = []

    def note_read(self) -> None:
        """Call this when the block changes a weight. It guards the checkpoints under way."""
        if torch.compiler.is_compiling():
            return
        if (
            not (self._saw_checkpoint or self._opened_in_recomputation)
            and _torch.in_recomputation()
        ):
            raise self._error("before")
        for holder, attribute in _torch.running_checkpoints():
            recompute = getattr(holder, attribute)
            blocks = getattr(recompute, "maskgrad_blocks", ())
            if self not in blocks and not any(holder is outer for outer in self._enclosing):
                self._saw_checkpoint = True
                self.saw_reentrant |= attribute == "run_function"
                guarded = self._only_while_open(recompute)
                guarded.__dict__["maskgrad_blocks"] = (*blocks, self)
                setattr(holder, attribute, guarded)

    def refuse_reentrant(self) -> None:
        """Raise if a reentrant checkpoint ran, behind which `autograd.grad` would give zeros."""
        if self.saw_reentrant:
            raise MaskError(
                f"{self.call}: the model ran a checkpoint with use_reentrant=True, which hides "
                "the weights inside it from torch.autograd.grad. Pass use_reentrant=False."
            )

    def _only_while_open(self, recompute: Callable[..., object]) -> Callable[..., object]:
        def guarded(*arguments: object) -> object:
            if not self.is_open:
                raise self._error("inside")
            return recompute(*arguments)

        return guarded

    def _error(self, side: str) -> MaskError:
        return MaskError(
            f"A checkpointed forward pass ran {side} an {self.call} block, and backward() would "
            "recompute it with other weights. Put the forward pass and backward() in one block."
        )
