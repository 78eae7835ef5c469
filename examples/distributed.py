"""Freeze and prune under DDP and under FSDP2, then load each result into a plain model.

Run as `torchrun --nproc-per-node 2 examples/distributed.py`. It uses the CPU.
"""

import gc
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import maskgrad as mg

STEPS = 200


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def train(model):
    """Each rank draws its own data, and all arrive at the same masks."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    schedule = mg.schedules.Gradual(
        model, optimizer, sparsity=0.9, end=150, every=10, process_group=dist.group.WORLD
    )
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(STEPS):
        x = torch.randn(64, 32, generator=generator)
        loss = nn.functional.mse_loss(model(x), x[:, :4].abs())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return loss.item()


def report(name, loss, path):
    model = make_model()
    mg.load(model, path)
    masks, weight = mg.masks(model)["0.weight"], model[0].weight
    moved = int((weight != make_model()[0].weight)[masks.frozen].sum())
    revived = int(weight[masks.pruned].count_nonzero())
    print(f"\n{name} on {dist.get_world_size()} ranks: loss {loss:.4f}, saved as {path}")
    print(mg.summary(model))
    print(f"frozen elements moved: {moved}, pruned elements revived: {revived}")


def main():
    if "RANK" not in os.environ:
        # Started by plain `python`: hand over to torchrun.
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        os.execv(sys.executable, [*launcher, __file__])
    dist.init_process_group("gloo")
    Path("outputs").mkdir(exist_ok=True)
    for name, distribute in (("DDP", nn.parallel.DistributedDataParallel), ("FSDP2", shard)):
        model = distribute(mg.freeze(make_model(), {"0.weight": mg.at[:8]}))
        loss = train(model)
        path = Path("outputs", f"{name.lower()}.safetensors")
        mg.save(model, path)
        if dist.get_rank() == 0:
            report(name, loss, path)
    # Gloo can abort at exit if its threads still have work, or a model still holds the group.
    dist.barrier()
    del model
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
