"""Masks and their schedule under the `Trainer` of transformers. Needs `maskgrad[transformers]`."""

import functools
import inspect
import sys
from pathlib import Path
from types import FrameType

import torch
from torch.optim import Optimizer

from maskgrad.diagnostics import summary
from maskgrad.errors import MaskError, warn
from maskgrad.integrations.common import (
    MakeSchedule,
    Steppable,
    checked_maker,
    run_before,
    start_schedule,
)
from maskgrad.storage import Inventory, capture, load, write_file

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
SCHEDULE_FILE = "maskgrad_schedule.pt"


class MaskCallback(TrainerCallback):
    """Puts masks into checkpoints and restores them, logs "density", and steps a schedule.

    Args:
        schedule: A function of the model and its optimizer that returns a schedule. It is called
            when training starts, also on a resumed run.

    Attributes:
        schedule: What that function returned, or None.
    """

    def __init__(self, schedule: MakeSchedule | None = None) -> None:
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
        run_before(trainer, "_load_from_checkpoint", self._restore)
        run_before(trainer, "_load_best_model", self._restore_best)
        run_before(trainer, "_save_checkpoint", self._save)
        run_before(trainer, "log", self._add_density)

    def _restore(self, resume_from_checkpoint: str, *_: object, **__: object) -> None:
        path = Path(resume_from_checkpoint, MASKS_FILE)
        if path.exists():
            load(self._model, path)
        elif path.parent.is_dir():
            warn(
                f"{path.parent}: has no masks, so the model keeps its own. To store them, train "
                "with a MaskCallback."
            )

    def _restore_best(self) -> None:
        self._restore(str(self._trainer.state.best_model_checkpoint))

    def _save(self, model: object, trial: object = None, *_: object, **__: object) -> None:
        trainer = self._trainer
        masks = capture(Inventory(self._model), "masks")
        schedule = None if self.schedule is None else self.schedule.state_dict()
        if trainer.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            folder = Path(trainer._get_output_dir(trial=trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            write_file(masks, folder / MASKS_FILE)
            if schedule is not None and not trainer.args.save_only_model:
                torch.save(schedule, folder / SCHEDULE_FILE)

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
