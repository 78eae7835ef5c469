"""Keeping the weights that a resumed run needs, while the model still has the wrong masks.

A new schedule prunes by masks of its own, and gets the saved ones only from `load_state_dict`.
Weights that were loaded before then would be cut by the wrong masks, so a copy waits here.
"""

import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from maskgrad import _torch
from maskgrad.core.distributed import placed_like, whole
from maskgrad.core.masks import masks_on
from maskgrad.core.selection import Owner
from maskgrad.errors import MaskWarning, warn


class Spare:
    """A parameter's values before they were cut. Pickles name this class.

    It is a `load_state_dict` hook of one module. A copy of the model gets an idle one.
    """

    def __init__(self, owner: Owner | None = None, label: str = "") -> None:
        self.values: Tensor | None = None
        self._label = label
        self._alarm: RemovableHandle | None = None
        self._module: Callable[[], nn.Module | None] = lambda: None
        if owner is not None:
            self._module, self._name = weakref.ref(owner[0]), owner[1]
            self._key = f"maskgrad schedule {self._name}"
            hooks = _torch.load_hooks(owner[0])
            hooks[self._key] = self
            # Ahead of the hook that would cut the values and warn.
            hooks.move_to_end(self._key, last=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Spare, ()

    def __call__(self, state_dict: dict[str, object], prefix: str, *_: object) -> None:
        module = self._module()
        source = None if module is None else state_dict.get(prefix + self._name)
        if module is None or not isinstance(source, Tensor) or source.is_meta:
            return
        self.take()
        masks = masks_on(_torch.own_parameters(module).get(self._name))
        pruned = masks.mask("pruned") if masks and masks.shape == source.shape else None
        if pruned is None:
            return
        values = whole(source.detach())
        kept = values.masked_fill(pruned.to(values.device), 0)
        if kept.count_nonzero() != values.count_nonzero():
            self.values = values.clone()
            # Cut here, so that the warning can wait until it is clear that no schedule is loaded.
            state_dict[prefix + self._name] = placed_like(kept, source)
            if not _is_quiet():
                self._alarm = module.register_forward_pre_hook(alarm)

    def take(self) -> Tensor | None:
        """Hand the values over, since the right masks have come."""
        self._silence()
        values, self.values = self.values, None
        return values

    def drop(self) -> None:
        """Give the values up, since training goes on under the current masks."""
        self.values = None
        self.report()

    def report(self) -> None:
        """Warn, if values were cut and no schedule's state has come to claim them."""
        if self._alarm is not None:
            self._silence()
            warn(
                f"{self._label}: load_state_dict discarded non-zero values at pruned elements. To "
                "resume, load the schedule's state_dict too. To use these weights without it, "
                "load them into a model that has neither a schedule nor its masks."
            )

    def detach(self) -> None:
        """Stop being a hook."""
        self.values = None
        module = self._module()
        # A later schedule may have taken the place.
        hooks = {} if module is None else _torch.load_hooks(module)
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]

    def _silence(self) -> None:
        if self._alarm is not None:
            self._alarm.remove()
            self._alarm = None


def alarm(module: nn.Module, _: object) -> None:
    """Warn when the model runs on weights that were cut. Pickles name this function."""
    if torch.compiler.is_dynamo_compiling():
        _torch.run_before_compiled_calls(_report, module)
    else:
        _report(module)


def _report(module: nn.Module) -> None:
    for hook in _torch.load_hooks(module).values():
        if isinstance(hook, Spare):
            hook.report()


def _is_quiet() -> bool:
    """Whether the caller, such as `rewind`, has asked for no warning about this load."""
    for action, message, category, module, _ in warnings.filters:
        if message is None and module is None and issubclass(MaskWarning, category):
            return action == "ignore"
    return False
