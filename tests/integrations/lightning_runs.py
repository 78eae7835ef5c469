"""A small LightningModule and its training."""

import lightning
import torch
from torch import nn

import maskgrad as mg
from maskgrad.integrations.lightning import MaskCallback
from tests.integrations.runs import mask_at_random, schedule_maker


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.net(batch[:, :8]), batch[:, 8:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, weight_decay=0.1)


def build(kind, seed=0):
    module = Regressor()
    if kind == "sparse":
        keep = torch.randperm(128, generator=torch.Generator().manual_seed(seed)).view(16, 8) < 40
        module.net[0] = mg.SparseLinear.from_dense(module.net[0], keep)
    if kind in ("masked", "packed", "gated"):
        mask_at_random(module, "net.0.weight", seed if kind == "masked" else 0)
    if kind == "gated":
        mg.add_gates(module, mg.gates.TopK)
    return mg.pack(module) if kind == "packed" else module


def rewiring(model, optimizer):
    return mg.schedules.SET(model, optimizer, every=4, params="net.0.weight")


def make_trainer(kind, epochs, process_group=None, **options):
    """Three optimizer steps make an epoch."""
    make = rewiring if kind == "sparse" else schedule_maker(kind, process_group=process_group)
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
    options = {**quiet, "callbacks": [MaskCallback(make)], "enable_model_summary": False, **options}
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        **options,
    )


def batches(size=4):
    rows = torch.randn(24, 10, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(rows, batch_size=size)
