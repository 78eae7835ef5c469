"""Masks and their schedule under the `Trainer` of transformers. Needs `maskgrad[transformers]`."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Literal

import torch
from torch.optim import Optimizer

from maskgrad.diagnostics import summary
from maskgrad.errors import MaskError, warn
from maskgrad.integrations.common import (
    MakeSchedule,
    Steppable,
    checked_maker,
    checked_scope,
    run_around,
    start_schedule,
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
SCHEDULE_FILE = "maskgrad_schedule.pt"


class MaskCallback(TrainerCallback):
    """Puts masks into checkpoints and restores them, logs "density", and steps a schedule.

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

    # For callbacks that 0.1.0 pickled. A Trainer pickled with one also calls `_restore`,
    # `_restore_best`, `_save` and `_add_density`, with the arguments of its own methods.
    _scope = checked_scope(None)
    _omits_weights = False

    def __init__(
        self, schedule: MakeSchedule | None = None, only: Literal["trainable"] | None = None
    ) -> None:
        self._scope = checked_scope(only)
        self._make = checked_maker(schedule)
        self.schedule: Steppable | None = None
        self._trainer: Trainer

    def on_init_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        self._join(_running_trainer()[0])

    def on_train_begin(
        self, args: object, state: TrainerState, control: object, **parts: Optimizer
    ) -> None:
        trainer, resumed = _running_trainer()
        if trainer is not getattr(self, "_trainer", None):
            # Added by `add_callback`, too late to have seen the checkpoint load.
            self._join(trainer)
            if resumed:
                trainer._load_from_checkpoint(resumed)
        saved = None
        if self._make and resumed and Path(resumed, SCHEDULE_FILE).exists():
            saved = torch.load(Path(resumed, SCHEDULE_FILE), "cpu", weights_only=True)
        optimizer = parts["optimizer"]
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        self.schedule = None
        self.schedule = start_schedule(self._make, self._model, optimizer, saved, state.global_step)

    def on_optimizer_step(
        self, args: object, state: TrainerState, control: object, **_: object
    ) -> None:
        if self.schedule is not None:
            self.schedule.step()

    @property
    def _model(self) -> torch.nn.Module:
        assert self._trainer.model is not None
        return self._trainer.model

    def _join(self, trainer: Trainer) -> None:
        """Act where the events come too late.

        None precedes a load, whose weights other masks would cut. `on_save` follows the deletion
        of older checkpoints, and `on_log` reaches the reporters first.
        """
        self._trainer = trainer
        actions: dict[str, Callable[..., None]] = {
            "_load_from_checkpoint": self._load,
            "_load_best_model": self._load_best,
            "_save_checkpoint": self._save_checkpoint,
            "save_model": self._save_model,
            "log": self._log,
        }
        for name, action in actions.items():
            run_around(trainer, name, functools.partial(self._unless_removed, action))

    def _unless_removed(
        self,
        action: Callable[..., None],
        method: Callable[..., None],
        /,
        *arguments: object,
        **keywords: object,
    ) -> None:
        if self in self._trainer.callback_handler.callbacks:
            action(method, *arguments, **keywords)
        else:
            method(*arguments, **keywords)

    def _load(
        self, load: Callable[..., None], resume_from_checkpoint: str, *rest: object, **more: object
    ) -> None:
        if not self._restore(resume_from_checkpoint):
            load(resume_from_checkpoint, *rest, **more)

    def _load_best(self, load: Callable[[], None]) -> None:
        if not self._restore_best():
            load()

    def _restore_best(self) -> bool:
        return self._restore(str(self._trainer.state.best_model_checkpoint))

    def _restore(self, resume_from_checkpoint: str, *_: object, **__: object) -> bool:
        """Load a checkpoint's masks. Returns whether the weights came with them."""
        folder = Path(resume_from_checkpoint)
        for name in (TRAINABLE_FILE, MASKS_FILE):
            if (folder / name).exists():
                resume(self._model, folder / name)
                return name == TRAINABLE_FILE
        if folder.is_dir():
            warn(
                f"{folder}: has no masks, so the model keeps its own. To store them, train with a "
                "MaskCallback."
            )
        return False

    def _save_model(self, save: Callable[..., None], *rest: object, **more: object) -> None:
        if not self._omits_weights:
            save(*rest, **more)

    def _save_checkpoint(
        self, save: Callable[..., None], model: object, trial: object = None, **more: object
    ) -> None:
        self._save(model, trial)
        self._omits_weights = self._scope == "trainable"
        try:
            save(model, trial, **more)
        finally:
            self._omits_weights = False

    def _save(self, model: object, trial: object = None, *_: object, **__: object) -> None:
        trainer = self._trainer
        draft = capture(Inventory(self._model), self._scope)
        schedule = None if self.schedule is None else self.schedule.state_dict()
        if trainer.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            folder = Path(trainer._get_output_dir(trial=trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            write_file(draft, folder / (MASKS_FILE if self._scope == "masks" else TRAINABLE_FILE))
            if self._scope == "masks":
                # An earlier run's file in the same folder would win over the new weights.
                (folder / TRAINABLE_FILE).unlink(missing_ok=True)
            if schedule is not None and not trainer.args.save_only_model:
                torch.save(schedule, folder / SCHEDULE_FILE)

    def _log(
        self, log: Callable[..., None], logs: dict[str, float], *rest: object, **more: object
    ) -> None:
        self._add_density(logs)
        log(logs, *rest, **more)

    def _add_density(self, logs: dict[str, float], *_: object, **__: object) -> None:
        if "loss" in logs:
            logs["density"] = summary(self._model).density


def _running_trainer() -> tuple[Trainer, str | None]:
    """The trainer that sent this event and the checkpoint it resumes from, which events omit."""
    _check_train_signature()
    trainer = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        variables = frame.f_locals
        if isinstance(variables.get("self"), Trainer):
            trainer = trainer or variables["self"]
            if variables["self"] is trainer and "resume_from_checkpoint" in variables:
                return trainer, variables["resume_from_checkpoint"]
        frame = frame.f_back
    if trainer is None:
        raise MaskError("MaskCallback: was called by no Trainer. Pass it in Trainer(callbacks=).")
    return trainer, None


@functools.cache
def _check_train_signature() -> None:
    if "resume_from_checkpoint" not in inspect.signature(Trainer.train).parameters:
        warn(
            "MaskCallback cannot tell whether this version of transformers resumes, so a resumed "
            "schedule starts again. Upgrade maskgrad, or use an earlier transformers."
        )
