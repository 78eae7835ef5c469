"""Runs of eight steps under each trainer. Every batch is all the data, so its order is moot."""

import lightning
import transformers
from torch import nn
from torch.utils.data import DataLoader

import maskgrad as mg
from tests.compatibility import models
from tests.compatibility.results import numbers, optimizer_for, snapshot

TARGETS = numbers(5, 2)


class Regressor(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self(batch), TARGETS)

    def configure_optimizers(self):
        return optimizer_for(self.parameters())


def fit_with_lightning(net, callback, checkpoint=None, steps=8):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=steps,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = DataLoader(models.X, batch_size=len(TARGETS))
    trainer.fit(Regressor(net), batches, ckpt_path=checkpoint, weights_only=True)
    return trainer


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}


def fit_with_transformers(folder, callback, checkpoint=None):
    net = models.scheduled()
    if checkpoint is None:
        # A resumed run has to get this mask from the checkpoint.
        mg.freeze(net, {"2.bias": mg.at[0]})
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=8,
        save_steps=4,
        per_device_train_batch_size=len(TARGETS),
        lr_scheduler_type="constant",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        WithLoss(net),
        arguments,
        train_dataset=[{"x": x, "labels": y} for x, y in zip(models.X, TARGETS, strict=True)],
        optimizers=(optimizer_for(net.parameters()), None),
        callbacks=[callback],
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return snapshot(net, models.X)
