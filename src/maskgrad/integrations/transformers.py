"""Masks and their schedule under the `Trainer` of transformers. Needs `maskgrad[transformers]`.

The Trainer's events do not suffice. None precedes the loading of a checkpoint or names its folder,
`on_save` follows the deletion of older checkpoints, and `on_log` reaches the reporters first. So
the callback wraps five methods of the one Trainer object that it was given to. No event passes
that object either, so `_calling_trainer` takes it from the call stack.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.optim import Optimizer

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
from maskgrad.storage import Inventory, capture, resume, write_file

try:
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
    from transformers import Trainer, TrainerCallback, TrainerState
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
except ImportError as error:
    raise ImportError(
        "This callback needs transformers and accelerate: pip install 'maskgrad[transformers]'"
    ) from error

__all__ = ["MaskCallback"]

MASKS_FILE = "maskgrad_masks.safetensors"
TRAINABLE_FILE = "maskgrad_trainable.safetensors"
MODEL_FILE = "maskgrad_model.safetensors"
SCHEDULE_FILE = "maskgrad_schedule.pt"
_FILES = {"trainable": TRAINABLE_FILE, "all": MODEL_FILE, "masks": MASKS_FILE}


class MaskCallback(TrainerCallback):
    """Puts masks into checkpoints and restores them, logs "density", and steps a schedule.

    To resume a run, pass it in `Trainer(callbacks=)`: `add_callback` is too late for that.
    `load_best_model_at_end` brings back the best checkpoint's own masks. `trainer.save_model`
    writes the weights alone. The checkpoints of a shrunk model have `maskgrad_model.safetensors`,
    with all weights, in place of the masks' file. Each of these files is one that `mg.load` reads.

    Args:
        schedule: A function of the model and its optimizer that returns a schedule. It is called
            when training starts, also on a resumed run.
        only: With "trainable", checkpoints leave out the frozen values, and resume on top of the
            same base. Pack the model, or the optimizer's state keeps its dense size.

    Attributes:
        schedule: What that function returned, or None.

    >>> import tempfile, torch, transformers, maskgrad as mg
    >>> def gradual(model, optimizer):
    ...     return mg.schedules.Gradual(model, optimizer, sparsity=0.9, end=1000)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     args = transformers.TrainingArguments(folder, use_cpu=True, report_to="none")
    ...     callbacks = [MaskCallback(schedule=gradual)]
    ...     trainer = transformers.Trainer(torch.nn.Linear(4, 4), args, callbacks=callbacks)
    """

    # For callbacks in older pickles.
    _scope = checked_scope(None)
    _resumed_from: Path | None = None
    _checkpoint_scope: str | None = None
    """What the callback's own file holds, while a checkpoint is being saved."""

    def __init__(
        self, schedule: MakeSchedule | None = None, only: Literal["trainable"] | None = None
    ) -> None:
        self._scope = checked_scope(only)
        self._make = checked_maker(schedule)
        self.schedule: Steppable | None = None

    def on_init_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        _wrap_trainer()

    def on_train_begin(
        self, args: object, state: TrainerState, control: object, **parts: Any
    ) -> None:
        _wrap_trainer()
        folder, self._resumed_from, self.schedule = self._resumed_from, None, None
        if state.global_step and folder is None:
            raise MaskError(
                f"MaskCallback: training resumes at step {state.global_step}, but the checkpoint "
                "was loaded without its masks. Pass the callback in Trainer(callbacks=), not to "
                "add_callback."
            )
        saved: Mapping[str, object] | None = None
        if self._make and folder and (folder / SCHEDULE_FILE).exists():
            saved = torch.load(folder / SCHEDULE_FILE, "cpu", weights_only=True)
        optimizer: Optimizer = parts["optimizer"]
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        model = parts["model"]
        self.schedule = start_schedule(self._make, model, optimizer, saved, state.global_step)

    def on_optimizer_step(
        self, args: object, state: TrainerState, control: object, **_: object
    ) -> None:
        if self.schedule is not None:
            self.schedule.step()


def _calling_trainer() -> Trainer:
    """Find the Trainer that sent the current event."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise MaskError("MaskCallback: was called by no Trainer. Pass it in Trainer(callbacks=).")


def _wrap_trainer() -> None:
    trainer = _calling_trainer()
    wrap_method(trainer, "_load_from_checkpoint", _load_from_checkpoint)
    wrap_method(trainer, "_load_best_model", _load_best_model)
    wrap_method(trainer, "_save_checkpoint", _save_checkpoint)
    wrap_method(trainer, "save_model", _save_model)
    wrap_method(trainer, "log", _log)


def _callback_of(trainer: Trainer) -> MaskCallback | None:
    """Look the callback up in each call, since the user may have removed it."""
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if isinstance(each, MaskCallback)), None)


def _load_masks(trainer: Trainer, folder: Path) -> bool:
    """Load a checkpoint's masks. Returns whether the weights came with them."""
    for scope, name in _FILES.items():
        if (folder / name).exists():
            resume(cast(nn.Module, trainer.model), folder / name)
            return scope != "masks"
    return False


def _load_from_checkpoint(
    trainer: Trainer,
    load: Callable[..., None],
    resume_from_checkpoint: str,
    *arguments: object,
    **keywords: object,
) -> None:
    callback, folder = _callback_of(trainer), Path(resume_from_checkpoint)
    if not (callback and _load_masks(trainer, folder)):
        load(resume_from_checkpoint, *arguments, **keywords)
    if callback:
        callback._resumed_from = folder


def _load_best_model(trainer: Trainer, load: Callable[[], None]) -> None:
    folder = Path(str(trainer.state.best_model_checkpoint))
    if not (_callback_of(trainer) and _load_masks(trainer, folder)):
        load()


def _save_checkpoint(
    trainer: Trainer,
    save: Callable[..., None],
    model: nn.Module,
    trial: object = None,
    **keywords: object,
) -> None:
    callback = _callback_of(trainer)
    if callback is None:
        return save(model, trial, **keywords)
    bare = cast(nn.Module, trainer.model)
    scope = whole_if_shrunk(bare, callback._scope)
    # Every rank takes part in gathering these.
    draft = capture(Inventory(bare), scope)
    schedule = None if callback.schedule is None else callback.schedule.state_dict()
    if trainer.args.should_save:
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        folder = Path(trainer._get_output_dir(trial=trial), name)
        folder.mkdir(parents=True, exist_ok=True)
        write_file(draft, folder / _FILES[scope])
        # An earlier run may have left these in the same folder.
        for other in {SCHEDULE_FILE, *_FILES.values()} - {_FILES[scope]}:
            (folder / other).unlink(missing_ok=True)
        if schedule is not None:
            torch.save(schedule, folder / SCHEDULE_FILE)
    callback._checkpoint_scope = scope
    try:
        return save(model, trial, **keywords)
    finally:
        callback._checkpoint_scope = None


def _save_model(
    trainer: Trainer, save: Callable[..., None], *arguments: object, **keywords: object
) -> None:
    callback = _callback_of(trainer)
    scope = callback._checkpoint_scope if callback else None
    if scope in (None, "masks"):
        save(*arguments, **keywords)
    elif scope == "all":
        # `save_pretrained` refuses sizes that no config describes. Resuming does not need it.
        with suppress(MaskError):
            save(*arguments, **keywords)


def _log(
    trainer: Trainer,
    log: Callable[..., None],
    logs: dict[str, float],
    *arguments: object,
    **keywords: object,
) -> None:
    if _callback_of(trainer) and "loss" in logs:
        logs["density"] = summary(cast(nn.Module, trainer.model)).density
    log(logs, *arguments, **keywords)
