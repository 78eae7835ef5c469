"""Masks and their schedule under Lightning's `Trainer`. Needs `maskgrad[lightning]`.

Lightning tells callbacks of a checkpoint only after it has loaded the weights, and not at all of
one that holds only weights. So the callback wraps two methods of the trainer's strategy object.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, cast

from torch import nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.masks import follow_masks
from maskgrad.diagnostics import summary
from maskgrad.errors import MaskError
from maskgrad.integrations.common import (
    MakeSchedule,
    Steppable,
    checked_maker,
    checked_scope,
    start_schedule,
    whole_if_shrunk,
    wrap_method,
)
from maskgrad.storage import Inventory, capture, load_contents, seal, unseal

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.strategies import Strategy
except ImportError as error:
    raise ImportError("This callback needs Lightning: pip install 'maskgrad[lightning]'") from error

__all__ = ["MaskCallback", "load_masks"]

_KEY = "maskgrad"


class MaskCallback(Callback):
    """Puts masks into checkpoints and restores them, logs "density", and steps a schedule.

    Masks and schedule lie under the checkpoint's key "maskgrad", and load with `weights_only=True`.
    The average of `WeightAveraging` follows the schedule, so it ends as sparse as the model.

    Args:
        schedule: A function of the module and its first optimizer that returns a schedule. It is
            called when training starts, also on a resumed run, and steps at most once in a batch.
        only: With "trainable", checkpoints leave out the frozen values, and resume on top of the
            same base. Pack the module, or the optimizer's state keeps its dense size.
            `WeightAveraging` is refused with it.

    Attributes:
        schedule: What that function returned, or None.

    >>> import lightning, maskgrad as mg
    >>> def gradual(module, optimizer):
    ...     return mg.schedules.Gradual(module, optimizer, sparsity=0.9, end=1000)
    >>> callback = MaskCallback(schedule=gradual)
    >>> trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[callback])
    """

    # For callbacks in older pickles.
    _scope = checked_scope(None)

    def __init__(
        self, schedule: MakeSchedule | None = None, only: Literal["trainable"] | None = None
    ) -> None:
        self._scope = checked_scope(only)
        self._make = checked_maker(schedule)
        self.schedule: Steppable | None = None
        self._saved: Mapping[str, object] | None = None
        self._last_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        wrap_method(trainer.strategy, "load_model_state_dict", _load_masks_first)
        wrap_method(trainer.strategy, "save_checkpoint", _save_with_masks)
        self._saved = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.schedule, self._saved = None, checkpoint.get(_KEY, {}).get("schedule")

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = {**_entry(pl_module, self._scope), "schedule": self._state()}
        if self._scope == "trainable":
            checkpoint["state_dict"], checkpoint[_KEY]["only"] = {}, self._scope

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._scope == "trainable" and _averages(pl_module):
            raise MaskError(
                'only: got "trainable", but weight averaging keeps whole models in its '
                "checkpoints. Leave out one of the two."
            )
        self._last_step = trainer.global_step
        # A second `fit` goes on counting steps, with new optimizers.
        saved = self._state() if trainer.global_step else self._saved
        self.schedule, self._saved = None, None
        optimizer = cast(Optimizer, next(iter(trainer.optimizers), None))
        self.schedule = start_schedule(self._make, pl_module, optimizer, saved, self._last_step)
        _update_averages(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if trainer.global_step == self._last_step:
            return  # Gradients are still accumulating.
        self._last_step = trainer.global_step
        if self.schedule is not None:
            self.schedule.step()
            _update_averages(pl_module)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.is_last_batch or (every and trainer.global_step % every == 0):
            pl_module.log("density", summary(pl_module).density)

    def _state(self) -> Mapping[str, object] | None:
        return self._saved if self.schedule is None else self.schedule.state_dict()


def load_masks(module: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Give `module` the masks in a loaded checkpoint: `load_from_checkpoint` runs no callback.

    A checkpoint made with `only="trainable"` brings its values too, so pass the base model.

    >>> import lightning, torch, maskgrad as mg
    >>> def build():
    ...     module = lightning.LightningModule()
    ...     module.layer = torch.nn.Linear(3, 1)
    ...     return module
    >>> pruned, checkpoint = mg.prune(build(), {"layer.weight": mg.at[:, 0]}), {}
    >>> MaskCallback().on_save_checkpoint(None, pruned, checkpoint)  # as a Trainer does
    >>> load_masks(fresh := build(), checkpoint)
    >>> mg.masks(fresh)["layer.weight"].pruned
    tensor([[ True, False, False]])
    """
    saved = checkpoint.get(_KEY) if isinstance(checkpoint, Mapping) else None
    if not (isinstance(saved, Mapping) and {"metadata", "tensors"} <= saved.keys()):
        raise MaskError(
            "checkpoint: has no masks, expected torch.load of a file that a Trainer with a "
            "MaskCallback saved."
        )
    tensors = {key: tensor.cpu() for key, tensor in saved["tensors"].items()}
    load_contents(module, lambda: unseal(saved["metadata"], tensors), "checkpoint", resuming=True)


def _averages(module: LightningModule) -> list[nn.Module]:
    return _torch.lightning_averages(module.trainer.callbacks)  # type: ignore[attr-defined]


def _update_averages(module: LightningModule) -> None:
    """Copy new masks to the averages now, since they are validated and saved between updates."""
    for average in _averages(module):
        follow_masks(average, module)


def _entry(module: nn.Module, scope: str) -> dict[str, object]:
    """Encode what `mg.save` would write, in a form that `weights_only=True` loads."""
    metadata, tensors = seal(capture(Inventory(module), whole_if_shrunk(module, scope)))
    return {"metadata": metadata, "tensors": tensors}


def _save_with_masks(
    strategy: Strategy,
    save: Callable[..., None],
    checkpoint: dict[str, Any],
    *arguments: object,
    **keywords: object,
) -> None:
    if _KEY not in checkpoint:
        checkpoint[_KEY] = _entry(cast(LightningModule, strategy.lightning_module), "masks")
    save(checkpoint, *arguments, **keywords)


def _load_masks_first(
    strategy: Strategy,
    load_weights: Callable[..., None],
    checkpoint: Mapping[str, Any],
    *arguments: object,
    **keywords: object,
) -> None:
    if _KEY in checkpoint:
        module = cast(LightningModule, strategy.lightning_module)
        load_masks(module, checkpoint)
        _update_averages(module)
    if "only" not in checkpoint.get(_KEY, ()):
        load_weights(checkpoint, *arguments, **keywords)
