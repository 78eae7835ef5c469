"""The cost of an AdamW step on a frozen or pruned Linear, and the memory that its masks keep."""

import argparse
import copy
import gc

import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import maskgrad as mg
from benchmarks.timing import adamw_step, median_seconds, print_table

SHAPES = [(768, 3072, 512), (1024, 1024, 256), (4096, 4096, 128)]


def tensor_bytes():
    """The size of all tensors that Python can reach."""
    gc.collect()
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, nn.Parameter)]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values())


def measure(inputs, outputs, batch, device):
    layer = nn.Linear(inputs, outputs, device=device)
    x = torch.randn(batch, inputs, device=device, requires_grad=True)
    mask, other = torch.rand(2, outputs, inputs, device=device) < 0.5
    maskers = {
        "unmasked": lambda m: m,
        "mg.freeze": lambda m: mg.freeze(m, mask),
        "mg.prune": lambda m: mg.prune(m, mask),
        "both": lambda m: mg.prune(mg.freeze(m, mask), other),
        "torch.nn.utils.prune": lambda m: torch_prune.custom_from_mask(m, "weight", ~mask),
    }
    steps, kept, models = {}, {}, {}
    adamw_step(layer, lambda: layer(x).sum())()
    for name, masker in maskers.items():
        before = tensor_bytes()
        model = models[name] = masker(copy.deepcopy(layer))
        steps[name] = adamw_step(model, lambda model=model: model(x).sum())
        steps[name]()
        kept[name] = tensor_bytes() - before
    if not x.is_cpu:
        wait = torch.accelerator.synchronize
        steps = {name: lambda step=step: (step(), wait()) for name, step in steps.items()}
    times = median_seconds(steps, seconds=12)
    assert torch.equal(models["mg.freeze"].weight[mask], layer.weight[mask])
    assert not models["mg.prune"].weight[mask].any()
    return [
        (
            f"{inputs}→{outputs}, batch {batch}",
            name,
            f"{times[name] / times['unmasked']:.2f}",
            f"{(kept[name] - kept['unmasked']) / mask.numel():.2f}",
        )
        for name in list(maskers)[1:]
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    header = ("Layer", "Masked by", "Step time / unmasked", "Extra bytes per element")
    print_table(header, [row for shape in SHAPES for row in measure(*shape, device)])
