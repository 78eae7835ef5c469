"""Bytes that DDP moves in a step, with and without `pack`.

Run as `torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.ddp_traffic`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskgrad as mg
from benchmarks.timing import print_table


class Traffic(TorchDispatchMode):
    """Adds up the tensors handed to collectives of every kind, from Python or from C++."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            self.bytes += sum(x.nbytes for x in tree_leaves(arguments) if torch.is_tensor(x))
        return operator(*arguments, **(keywords or {}))


def masked_model(width, share, verb):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))
    return verb(model, {"*.weight": lambda weight: torch.rand(weight.shape) >= share})


def bytes_per_step(model, width):
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # DDP arranges its buckets in the first two steps.
    for _ in range(3):
        with Traffic() as traffic:
            optimizer.zero_grad()
            wrapped(torch.randn(4, width)).square().mean().backward()
            optimizer.step()
    return traffic.bytes


def main(width=1024):
    dist.init_process_group("gloo")
    rows = []
    for verb in (mg.freeze, mg.prune):
        for share in (0.1, 0.01, 0.001):
            model = masked_model(width, share, verb)
            trainable, unpacked = mg.summary(model).trainable, bytes_per_step(model, width)
            packed = bytes_per_step(mg.pack(masked_model(width, share, verb)), width)
            counts = (f"{count:,}" for count in (trainable, unpacked, packed))
            rows.append((verb.__name__, *counts, f"{packed / trainable:.2f}"))
    if dist.get_rank() == 0:
        header = ["held by", "trainable", "bytes unpacked", "bytes packed", "per trainable element"]
        print_table(header, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
