"""Packed layers against a wholly frozen weight, and a packed distilbert against LoRA."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModel

import maskgrad as mg
from benchmarks.timing import adamw_step, median_seconds, print_table


def random_elements(fraction):
    return lambda weight: torch.rand(weight.shape) < fraction


def linear_row(inputs, outputs, batch, target):
    layer, x = nn.Linear(inputs, outputs), torch.randn(batch, inputs, requires_grad=True)
    frozen = mg.freeze(copy.deepcopy(layer), True)
    unpacked = mg.freeze(copy.deepcopy(layer), random_elements(0.99))
    packed = mg.pack(copy.deepcopy(unpacked))
    grad = torch.randn(batch, outputs)
    for model in (unpacked, packed):
        model(x).backward(grad)
    expected = unpacked.weight.grad[mg.trainable(unpacked.weight)]
    torch.testing.assert_close(packed.weight_values.grad, expected, atol=1e-3, rtol=1e-3)
    steps = {m: adamw_step(m, lambda m=m: m(x), gradient=grad) for m in (frozen, packed)}
    times = median_seconds(steps, seconds=5)
    return (
        f"Packed {inputs}→{outputs}, 1% trainable, AdamW step at batch {batch}",
        f"{times[packed] / times[frozen]:.2f} times a wholly frozen weight",
        target,
    )


def peak_megabytes(model, step):
    """The model, its optimizer state, and the most that tensors add during a step."""
    trainable = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    resident = sum(t.nbytes for t in model.state_dict().values()) + 2 * trainable
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    changes = torch.tensor([event.self_cpu_memory_usage for event in events])
    return (resident + int(changes.cumsum(0).max())) / 1e6


def distilbert_rows():
    base = AutoModel.from_pretrained("distilbert/distilbert-base-uncased").train()
    linears = {name: m for name, m in base.named_modules() if isinstance(m, nn.Linear)}
    chosen = {f"{name}.weight": random_elements(0.01) for name in linears}
    packed = mg.pack(mg.train_only(copy.deepcopy(base), chosen))
    values = sum(p.numel() for p in packed.parameters() if p.requires_grad)
    rank = round(values / sum(m.in_features + m.out_features for m in linears.values()))
    lora = get_peft_model(copy.deepcopy(base), LoraConfig(r=rank, target_modules=list(linears)))
    ids = torch.randint(1000, 20000, (4, 128))
    with torch.no_grad():
        for model in (packed, lora):
            torch.testing.assert_close(model.eval()(ids)[0], base.eval()(ids)[0], atol=1e-4, rtol=0)
    steps = {
        m: adamw_step(m.train(), lambda m=m: m(ids)[0].square().mean(), lr=1e-5)
        for m in (packed, lora)
    }
    times = median_seconds(steps, seconds=15)
    case = f"distilbert, {values:,} trainable values, 4 × 128 tokens"  # noqa: RUF001
    peaks = [peak_megabytes(model, step) for model, step in steps.items()]
    return [
        (case, f"{times[packed] / times[lora]:.2f} times the step of LoRA at rank {rank}", "1.00"),
        ("The same, peak tensor memory", f"{peaks[0]:.0f} MB; LoRA {peaks[1]:.0f} MB", "none"),
    ]


def rows():
    """`(case, measured, target)` for the page of benchmarks."""
    torch.manual_seed(0)
    linear = [linear_row(768, 3072, 512, "1.10"), linear_row(4096, 4096, 128, "none")]
    return linear + distilbert_rows()


if __name__ == "__main__":
    print_table(("Case", "Measured", "Target"), rows())
