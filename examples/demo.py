"""Prune, adapt a few weights and train a sparse CNN on digits, then compress a real model."""

import copy
import statistics
import sys
import time

import compress_embeddings
import digits
import rigl_cnn
import torch
from rich import print
from rich.table import Table
from torch import nn

import maskgrad as mg


def adamw(model, lr=1e-3):
    return torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.05)


def with_gradient_hooks(model, held):
    """The usual advice: zero the gradient of the elements that should stay."""
    for name, mask in held.items():
        model.get_parameter(name).register_hook(lambda grad, mask=mask: grad.masked_fill(mask, 0))
    return model


def moved(model, start, held):
    count = sum(int((model.get_parameter(n) != start[n])[mask].sum()) for n, mask in held.items())
    return f"{count:,} of {sum(int(mask.sum()) for mask in held.values()):,}"


def step_times(models, data):
    """The median milliseconds of an AdamW step at batch 100, taking turns between the models."""
    runs = [(model, adamw(model), []) for model in map(copy.deepcopy, models)]
    for images, labels in [*digits.batches(data)] * 5:
        for model, optimizer, times in runs:
            start = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
    return [f"{1000 * statistics.median(times):.2f} ms" for _, _, times in runs]


def inverted_top(data):
    """A new task: the same digits with the top ten rows of pixels in negative."""
    images, labels = data
    return torch.cat([images.max() + images.min() - images[:, :280], images[:, 280:]], 1), labels


def main(dense_epochs=15, epochs=10, width=128):
    torch.manual_seed(0)
    train, held_out = digits.load()
    dense = digits.lenet()
    optimizer = adamw(dense)
    digits.train(dense, optimizer, train, dense_epochs, "Train dense")

    # Both copies go on with the optimizer that they had, momentum included.
    (pruned, optimizer), (hooked, hooked_optimizer) = (
        copy.deepcopy((dense, optimizer)) for _ in range(2)
    )
    mg.prune(pruned, keep=mg.select(mg.scores.magnitude(pruned), sparsity=0.9))
    removed = {name: masks.pruned for name, masks in mg.masks(pruned).items()}
    zeroed = copy.deepcopy(pruned.state_dict())
    with_gradient_hooks(hooked, removed).load_state_dict(zeroed)
    digits.train(pruned, optimizer, train, epochs, "Prune 90% and fine-tune")
    digits.train(hooked, hooked_optimizer, train, epochs, "  the same with a gradient hook")

    sparse = nn.Sequential(
        *(mg.SparseLinear.from_dense(m) if isinstance(m, nn.Linear) else m for m in pruned)
    )

    # Only the weights that read the changed pixels train.
    new_train, new_held_out = inverted_top(train), inverted_top(held_out)
    adapted = mg.train_only(copy.deepcopy(dense), {"0.weight": mg.at[:, :280]})
    frozen = {name: masks.frozen for name, masks in mg.masks(adapted).items()}
    rival = with_gradient_hooks(copy.deepcopy(dense), frozen)
    digits.train(adapted, adamw(adapted), new_train, epochs, "Adapt chosen weights")
    digits.train(rival, adamw(rival), new_train, epochs, "  the same with a gradient hook")

    print("Timing steps; the first sparse one compiles the kernels, once per machine.")
    rows = [
        ("Dense", dense, held_out, ""),
        ("90% pruned, mg.prune", pruned, held_out, moved(pruned, zeroed, removed)),
        ("90% pruned, gradient hook", hooked, held_out, moved(hooked, zeroed, removed)),
        ("90% pruned, mg.SparseLinear", sparse, held_out, ""),
        ("New task, before adapting", dense, new_held_out, ""),
        (
            "New task, mg.train_only",
            adapted,
            new_held_out,
            moved(adapted, dense.state_dict(), frozen),
        ),
        ("New task, gradient hook", rival, new_held_out, moved(rival, dense.state_dict(), frozen)),
    ]
    timed = [dense, pruned, sparse, adapted]
    times = dict(zip(timed, step_times(timed, train), strict=True))
    table = Table("Model", "Held-out", "Step", "Held elements moved")
    for title, model, data, count in rows:
        table.add_row(title, f"{digits.accuracy(model, data):.1f}%", times.get(model, ""), count)
    print(table)
    tuned = "maskgrad.kernels.cpu.tiled" in sys.modules
    print(f"The sparse layers ran on {'the tuned kernels' if tuned else 'stock torch'}.")

    print("\nA whole model: one epoch dense, and one with 10% of its convolutions' weights.")
    rigl_cnn.race(train, held_out, epochs=1, width=width)
    return {title: (digits.accuracy(model, data), count) for title, model, data, count in rows}


if __name__ == "__main__":
    main()
    print("\nOne call: a pretrained sentence encoder, made 1.5 times as fast. It downloads 90 MB.")
    compress_embeddings.main()
