"""How the newest folder of `tests/data` was made, on its release. None is ever regenerated.

They stand for files that users have. If a test of them fails, the library has to change. A later
release adds a folder of its own.
"""

import copy
import inspect
import json
import os
import shutil
import tempfile
from pathlib import Path

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import maskgrad as mg
from maskgrad.integrations import lightning, transformers
from maskgrad.integrations.peft import mask_adapters
from tests.compatibility import models, results, trainers
from tests.compatibility.models import IDS, X, every, mix
from tests.compatibility.pickles import USES
from tests.compatibility.results import (
    flat,
    numbers,
    optimizer_for,
    snapshot,
    train,
    trained_on,
)
from tests.compatibility.test_pickles import load, paths_in

RELEASE = "0.2"
DATA = results.DATA / RELEASE
EXPECTED = {}


def started(model, x, make_schedule=None, steps=2):
    run = {"model": model, "x": x, "optimizer": optimizer_for(model.parameters())}
    if make_schedule:
        run["schedule"] = make_schedule(model, run["optimizer"])
    train(**run, steps=steps)
    return run


def store_pickle(name, thing):
    torch.save(thing, DATA / "pickles" / f"{name}.pt")
    EXPECTED[f"pickles/{name}"] = flat(USES[name](load(RELEASE, name)))


def store_run(name, run):
    """As a pickle and as state dicts. Both are held to the run that was never stopped."""
    store_pickle(name, run)
    states = {key: part.state_dict() for key, part in run.items() if key != "x"}
    torch.save(states, DATA / "state_dicts" / f"{name}.pt")
    if "schedule" not in run:
        mg.save(run["model"], DATA / "saved" / f"{name}.safetensors")
    EXPECTED[f"state_dicts/{name}"] = flat(trained_on(**run))
    EXPECTED[f"pickles/{name}"] |= EXPECTED[f"state_dicts/{name}"]


def store_models():
    for name, (build, x) in models.MODELS.items():
        store_run(name, started(build(), x))
    conv1d = nn.Sequential(Conv1D(3, 4), mix(Conv1D(2, 3)))
    mg.prune(conv1d, {"0.weight": every(5, 4, 3)})
    for name, (model, x) in {
        "conv1d": (conv1d, X),
        "embedding": (mg.prune(nn.Embedding(5, 3, padding_idx=1), every(2, 5, 3)), IDS),
        "convolution": (
            mix(nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)),
            numbers(1, 2, 3, 3),
        ),
        "lstm": (mix(nn.LSTM(4, 2), "weight_hh_l0"), X),
    }.items():
        store_pickle(f"packed_{name}", started(mg.pack(model), x))
    model = models.masked()
    with mg.masked(model, {"2.weight": numbers(2, 5)}):
        store_pickle("inside_masked", {"model": model, "x": X})


def store_schedules():
    for name, (build, make) in models.RUNS.items():
        # On other data at first, or RigL's next update would grow back just what it drops.
        run = started(build(), -X.flip(1), make, steps=4)
        store_run(name, {**run, "x": X})
    # One step before an update, when RigL's hooks are collecting.
    run = started(models.scheduled(), X, models.SCHEDULES["rigl"])
    store_pickle("rigl_model", {"model": run["model"], "x": X})
    # Between loading the weights and loading the schedule.
    run = started(models.mlp(), X, models.SCHEDULES["set"], steps=0)
    run["model"].load_state_dict(models.mlp().state_dict())
    store_pickle("resuming", {"model": run["model"], "x": X})


def public_callables(module, prefix=""):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from public_callables(thing, f"{name}.")
        elif callable(thing):
            yield prefix + name, thing


def store_values():
    tensor = mg.prune(mg.freeze(nn.Parameter(numbers(2, 3)), mg.at[0, 1]), mg.at[1, 1])
    store_pickle("bare", (tensor, optimizer_for([tensor])))
    layer = mix(nn.Linear(4, 3))
    store_pickle("lone_parameter", layer.weight)
    optimizer = optimizer_for(layer.parameters())
    mg.pack(layer)
    store_pickle("stale_optimizer", optimizer)
    store_pickle("masks", mg.masks(models.masked()))
    store_pickle("indices", (mg.at, mg.at[1:, ::2], mg.at[..., -1], mg.at[[0, 2], IDS[:2]]))
    numbered = mg.Connections(inputs=[0, 3, 1], outputs=[2, 0, 0])
    store_pickle("connections", (models.connections(), numbered))
    model = models.mlp()
    store_pickle("gates", (model, mg.add_gates(model, mg.gates.TopK)))
    store_pickle("summary", mg.summary(nn.Sequential(models.gated(), models.packed_sparse())))
    store_pickle("errors", (mg.MaskError("refused"), mg.MaskWarning("discarded")))
    transposed = nn.ModuleList([Conv1D(8, 4), nn.ConvTranspose1d(4, 8, 1), nn.Linear(4, 8)])
    store_pickle("scores", mg.scores.magnitude(transposed, "*.weight"))
    store_pickle("pattern", mg.kernels.Pattern(torch.tensor([1, 3, 6]), (2, 4)))
    functions = {**dict(public_callables(mg)), **dict(public_callables(mg.kernels, "kernels."))}
    functions["integrations.lightning.load_masks"] = lightning.load_masks
    store_pickle("functions", functions)

    faulty = models.mlp()
    faulty[0].unused = nn.Linear(1, 1)

    def closure():
        output = faulty(X)
        return output.square().sum(), output, every(2, 5, 2)

    store_pickle("report", mg.audit(faulty, closure))

    model = models.mlp()
    store_pickle("units", (model, mg.Units(model, X)))
    base = mg.prune(models.mlp(), {"0.weight": every(3, 5, 4)})
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    adapted = mask_adapters(peft.inject_adapter_in_model(config, base))
    store_pickle("adapted", {"model": adapted, "x": X})


def store_tasks():
    """Files of the other two scopes, which need their base."""
    base = models.mlp()
    torch.save(base.state_dict(), DATA / "base.pt")
    task = mg.bound(mg.train_only(base, {"2.weight": mg.at[0]}), {"2.weight": mg.at[0]}, min=0)
    train(task, X, optimizer_for(task.parameters()))
    for only in ("trainable", "masks"):
        mg.save(task, DATA / f"{only}.safetensors", only=only)
    EXPECTED["task"] = snapshot(task, X)


def store_checkpoints():
    net = models.masked()
    whole = copy.deepcopy(net)
    trainers.fit_with_lightning(whole, lightning.MaskCallback(models.gradual))
    EXPECTED["lightning"] = snapshot(whole, X)
    trainer = trainers.fit_with_lightning(net, lightning.MaskCallback(models.gradual), steps=4)
    trainer.save_checkpoint(DATA / "lightning.ckpt")
    store_pickle("lightning_callback", lightning.MaskCallback(models.gradual))

    make = models.SCHEDULES["set"]
    EXPECTED["transformers"] = trainers.fit_with_transformers(
        "run", transformers.MaskCallback(make)
    )
    unneeded = shutil.ignore_patterns("rng_state.pth", "training_args.bin")
    shutil.copytree(Path("run", "checkpoint-4"), DATA / "transformers", ignore=unneeded)
    store_pickle("transformers_callback", transformers.MaskCallback(make))


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.net, self.packed = (
            models.sparse_embedding(),
            models.scheduled(),
            models.packed(),
        )
        self.image, self.bitmap = models.packed_image(), models.packed_bitmap()
        self.pattern = mg.kernels.Pattern(torch.tensor([1, 3, 6]), (2, 4))

    def forward(self, ids):
        x = self.table(ids).flatten(1)
        y = self.net(x) + self.packed(x) + self.bitmap(x)[:, :2]
        y = y + self.image(x.view(-1, 1, 2, 2).expand(-1, 2, 2, 2)).flatten(1)
        return torch.cat([y.flatten(), mg.kernels.sampled_product(x, y, self.pattern)])


def store_operators():
    model = Exported()
    # Exported just before an update, the graph has RigL's operator too.
    run = started(model.net, X, models.SCHEDULES["rigl"])
    program = torch.export.export(model, (IDS,))
    del run
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, DATA / "exported.pt2")
    EXPECTED["exported"] = flat(trained_on(torch.export.load(DATA / "exported.pt2").module(), IDS))
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas()]
    write_lines("operators.txt", (schema for schema in schemas if schema.startswith("maskgrad::")))


def write_lines(name, lines):
    (DATA / name).write_text("".join(f"{line}\n" for line in sorted(set(lines))))


def main():
    assert mg.__version__ == f"{RELEASE}.0"
    DATA.mkdir()
    for folder in ("pickles", "state_dicts", "saved"):
        (DATA / folder).mkdir()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store_models()
        store_schedules()
        store_values()
        store_tasks()
        store_checkpoints()
        store_operators()
    files = (DATA / "pickles").iterdir()
    write_lines("pickle_paths.txt", (path for file in files for path in paths_in(file)))
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in EXPECTED.items())
    (DATA / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
