"""`mg.ops` beside hand-written `masked_fill` code and `torch.masked`, forward plus backward.

Target: at most 1.3 times the hand-written version that gives the same values. The bare one fills
once and stops there, so it gives NaN or an infinity for a slice that keeps nothing.

On a busy machine, pass --cpu-time to count the processor time of one thread.
"""

import statistics
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import inf, nn

import maskgrad as mg
from benchmarks.timing import median_seconds, print_table

TARGET = 1.3


def mean(x, dim, keep):
    return x.masked_fill(~keep, 0).sum(dim) / keep.sum(dim).clamp(min=1)


def var(x, dim, keep):
    centred = (x - mean(x, dim, keep).unsqueeze(dim)).masked_fill(~keep, 0)
    return centred.square().sum(dim) / (keep.sum(dim) - 1).clamp(min=1)


BARE = {
    "softmax": lambda x, dim, keep: x.masked_fill(~keep, -inf).softmax(dim),
    "log_softmax": lambda x, dim, keep: x.masked_fill(~keep, -inf).log_softmax(dim),
    "amax": lambda x, dim, keep: x.masked_fill(~keep, -inf).amax(dim),
    "amin": lambda x, dim, keep: x.masked_fill(~keep, inf).amin(dim),
}
BY_HAND = {
    "softmax": lambda x, dim, keep: BARE["softmax"](x, dim, keep).masked_fill(~keep, 0),
    "log_softmax": lambda x, dim, keep: BARE["log_softmax"](x, dim, keep).masked_fill(~keep, -inf),
    "logsumexp": lambda x, dim, keep: x.masked_fill(~keep, -inf).logsumexp(dim),
    "sum": lambda x, dim, keep: x.masked_fill(~keep, 0).sum(dim),
    "mean": mean,
    "var": var,
    "amax": lambda x, dim, keep: BARE["amax"](x, dim, keep).masked_fill(~keep.any(dim), 0),
    "amin": lambda x, dim, keep: BARE["amin"](x, dim, keep).masked_fill(~keep.any(dim), 0),
}


def batch_norm(norm, x, keep):
    dropped, axes, count = ~keep[:, None], (0, 2, 3), keep.sum()
    mean = x.masked_fill(dropped, 0).sum(axes, keepdim=True) / count
    centred = (x - mean).masked_fill(dropped, 0)
    var = centred.square().sum(axes, keepdim=True) / count
    norm.running_mean.lerp_(mean.detach().flatten(), norm.momentum)
    norm.running_var.lerp_(var.detach().flatten() * count / (count - 1), norm.momentum)
    scale = norm.weight[:, None, None] * (var + norm.eps).rsqrt()
    return (centred * scale + norm.bias[:, None, None]).masked_fill(dropped, 0)


def dice(p, labels, keep):
    dropped, axes = ~keep[:, None], (0, 2, 3)
    target = F.one_hot(labels.masked_fill(~keep, 0), p.shape[1]).movedim(-1, 1).to(p.dtype)
    p, target = p.masked_fill(dropped, 0), target.masked_fill(dropped, 0)
    return 2 * (p * target).sum(axes) / (p.sum(axes) + target.sum(axes))


def along_an_axis(name, shape, dim, keep):
    x = torch.randn(shape, requires_grad=True)
    calls = {
        "ours": lambda: getattr(mg.ops, name)(x, dim, keep=keep),
        "by hand": lambda: BY_HAND[name](x, dim, keep),
        "torch.masked": lambda: getattr(torch.masked, name)(x, dim, mask=keep),
    }
    if name in BARE:
        calls["bare"] = lambda: BARE[name](x, dim, keep)
    return x, calls


def on_images(name, keep):
    x = torch.rand(len(keep), 16, *keep.shape[1:], requires_grad=True)
    operands = (x, torch.randint(16, keep.shape)) if name == "dice" else (nn.BatchNorm2d(16), x)
    return x, {
        "ours": lambda: getattr(mg.ops, name)(*operands, keep=keep),
        "by hand": lambda: {"dice": dice, "batch_norm": batch_norm}[name](*operands, keep),
    }


def cases(name):
    """With a padding mask, and with a random one."""

    def padding(count, length):
        return torch.arange(length) < torch.randint(length // 4, length, (count, 1))

    if name not in BY_HAND:
        yield on_images(name, padding(8, 96)[:, None].expand(8, 96, 96).contiguous())
        yield on_images(name, torch.rand(8, 96, 96) < 0.5)
        return
    if "softmax" in name:
        yield along_an_axis(name, (8, 8, 128, 128), -1, padding(8, 128)[:, None, None])
    else:
        yield along_an_axis(name, (32, 128, 256), 1, padding(32, 128)[..., None])
    yield along_an_axis(name, (1024, 1024), -1, torch.rand(1024, 1024) < 0.5)


def median_cpu_seconds(steps, rounds=15):
    torch.set_num_threads(1)
    samples = {label: [] for label in steps}
    for label in [*steps] * rounds:
        start = time.process_time()
        steps[label]()
        samples[label].append(time.process_time() - start)
    return {label: statistics.median(times) for label, times in samples.items()}


def time_both_passes(x, calls):
    result = calls["ours"]()
    torch.testing.assert_close(result, calls["by hand"](), rtol=1e-4, atol=1e-4)
    gradient = torch.randn_like(result)
    steps = {
        label: lambda call=call: torch.autograd.grad(call(), x, gradient)
        for label, call in calls.items()
    }
    if "--cpu-time" in sys.argv:
        return median_cpu_seconds(steps)
    return median_seconds(steps, seconds=0.6, min_rounds=11, warm_up=1)


def main():
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", module="torch.masked")
    rows, worst, peers = [], 0, ["by hand", "bare", "torch.masked"]
    for name in [*BY_HAND, "batch_norm", "dice"]:
        times = [time_both_passes(*case) for case in cases(name)]
        worst = max(worst, *(seconds["ours"] / seconds["by hand"] for seconds in times))
        ratios = [
            ", ".join(
                f"{seconds['ours'] / seconds[peer]:.2f}" for seconds in times if peer in seconds
            )
            for peer in peers
        ]
        own = ", ".join(f"{1e3 * seconds['ours']:.1f}" for seconds in times)
        rows.append([f"`{name}`", own, *ratios])
    print("Each pair is for a padding mask and a random one.")
    print_table(["Operation", "ms", "To by hand", "To one bare fill", "To `torch.masked`"], rows)
    if worst > TARGET:
        sys.exit(f"Missed the target of {TARGET}.")


if __name__ == "__main__":
    main()
