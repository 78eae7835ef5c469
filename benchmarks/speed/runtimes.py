"""Times `mg.fuse` beside ONNX Runtime, in float32 and int8, with equal numbers of threads.

    python -m benchmarks.speed.runtimes --models resnet50 distilbert --sparsities 0.7 0.9

Each weight is pruned by magnitude, which measures speed alone: so pruned, a model loses much of its
accuracy. `--compressed KEPT DATA` adds the sparse models that `benchmarks.compression` has kept,
with the accuracy of their fused form. ResNet-18 needs timm.
"""

import argparse
import copy
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from torch import nn

import maskgrad as mg
from benchmarks.compression import tasks
from benchmarks.timing import THREADS, print_table

MODELS = {
    "resnet50": "microsoft/resnet-50",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "vit": "google/vit-base-patch16-224",
    "resnet18": "resnet18.a1_in1k",
}
COMPRESSED = {
    "distilbert": ("sst2-sparse", tasks.sst2),
    "resnet18": ("resnet-sparse", tasks.resnet18),
}
PAUSE_SECONDS = 0.25  # Idle threads of either runtime spin for a while, and would slow the other.
assert_same = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return logits(self.model(x))


def logits(output):
    return getattr(output, "logits", output)


def load(name):
    if name == "resnet18":
        import timm

        return timm.create_model(MODELS[name], pretrained=True)
    task = "Sequence" if name == "distilbert" else "Image"
    return getattr(transformers, f"AutoModelFor{task}Classification").from_pretrained(MODELS[name])


def make_input(name, batch):
    if name == "distilbert":
        return torch.randint(1000, 20000, (batch, 128))
    return torch.randn(batch, 3, 224, 224)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def export(name, model, x, folder):
    """Write the dense model in float32 and int8, for a fixed shape, unless the files exist.

    As ONNX Runtime advises, a convolutional model is quantized statically and a transformer
    dynamically.
    """
    plain, int8 = (folder / f"{name}-{len(x)}{ending}.onnx" for ending in ("", "-int8"))
    if not plain.exists():
        wrapped = Logits(model).eval()
        torch.onnx.export(
            wrapped, (x,), plain, input_names=["x"], external_data=False, verbose=False
        )
    if not int8.exists():
        graph = onnx.load(plain)
        del graph.graph.value_info[:]  # The quantizer infers shapes anew, and rejects the old ones.
        if name.startswith("resnet"):
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(graph, int8, Calibration(x), activation_type=unsigned)
        else:
            quantization.quantize_dynamic(graph, int8, op_types_to_quantize=["MatMul", "Gemm"])
    return plain, int8


def session(path, x, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runner = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(runner.run(None, {"x": x.numpy()})[0])


def count_macs(model, x):
    """Count the multiply-adds of the linear layers and convolutions with weights that are not 0."""
    counts = []

    def count(layer, _, y):
        counts.append(int(layer.weight.count_nonzero()) * y.numel() // len(layer.weight))

    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    model(x)
    for hook in hooks:
        hook.remove()
    return sum(counts)


def seconds_in_products(run):
    """Measure the time that one call spends in the fused products."""
    from maskgrad.kernels.cpu.fused import calls

    launch, spent = calls.launch, []

    def timed(*arguments):
        start = time.perf_counter()
        launch(*arguments)
        spent[-1] += time.perf_counter() - start

    calls.launch = timed
    for _ in range(3):
        spent.append(0)
        run()
    calls.launch = launch
    return statistics.median(spent)


def time_bursts(runs, rounds, seconds):
    """Return, for each contender, the median time of a call in each of its bursts."""
    medians = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(PAUSE_SECONDS)
            run()
            times = []
            while len(times) < 2 or sum(times) < seconds:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            medians[name].append(statistics.median(times))
    return medians


def spread(numbers, digits):
    middle, low, high = statistics.median(numbers), min(numbers), max(numbers)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def pruned_models(name, dense, example, arguments):
    """Yield a label, the packed model and the fused one."""
    if arguments.compressed and name in COMPRESSED:
        (row, task), (kept, data) = COMPRESSED[name], arguments.compressed
        mg.load(model := copy.deepcopy(dense), kept / f"{row}.safetensors")
        fast = mg.fuse(mg.pack(model), example)
        yield f"from compress, accuracy {task(data).quality(fast):.1f}%", model, fast
    for sparsity in arguments.sparsities:
        model = copy.deepcopy(dense)
        keep = mg.select(mg.scores.magnitude(model), sparsity, scope="layer")
        yield f"{sparsity:.0%}", mg.pack(mg.prune(model, keep=keep)), mg.fuse(model, example)


@torch.no_grad()
def prepare(name, arguments):
    """Yield each batch size with its contenders, and the multiply-adds of the fused ones."""
    dense, fused, macs = load(name).eval(), {}, {}
    example = make_input(name, 1)
    for label, packed, fast in pruned_models(name, dense, example, arguments):
        fused[label], macs[label] = fast, count_macs(packed, example)
        assert_same(logits(fast(example)), logits(packed(example)))
    for batch in arguments.batches:
        x = make_input(name, batch)
        files = zip(("float32", "int8"), export(name, dense, x, arguments.folder), strict=True)
        runs = {label: session(path, x, arguments.threads) for label, path in files}
        assert_same(runs["float32"](), logits(dense(x)))
        yield batch, runs | {label: partial(fast, x) for label, fast in fused.items()}, macs


def measure(name, batch, runs, macs, arguments):
    times = time_bursts(runs, arguments.rounds, arguments.seconds)
    for label, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times["float32"], own, strict=True)]
        title, rate = f"ONNX Runtime, {label}", ""
        if label in macs:
            per_second = macs[label] * batch / seconds_in_products(runs[label])
            title, rate = f"fused, {label}", f"{per_second / arguments.threads / 1e9:.1f}"
        yield name, batch, title, spread([1000 * t for t in own], 1), spread(ratios, 2), rate


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed.runtimes", description=__doc__
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    add("--sparsities", nargs="*", type=float, default=[0.5, 0.7, 0.8, 0.9])
    add("--compressed", nargs=2, type=Path, metavar=("KEPT", "DATA"))
    add("--batches", nargs="+", type=int, default=[1, 8])
    add("--threads", type=int, default=THREADS)
    add("--rounds", type=int, default=7, help="bursts for each contender")
    add("--seconds", type=float, default=0.3, help="of one burst")
    add("--folder", type=Path, default=Path("outputs/onnx"), help="keeps the exported models")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    header = ["Model", "Batch", "Run by", "ms", "Speed-up", "Products, GMAC/s a core"]
    rows = [
        row
        for name in arguments.models
        for prepared in prepare(name, arguments)
        for row in measure(name, *prepared, arguments)
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
