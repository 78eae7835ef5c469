"""ResNet-50 and distilbert, which are downloaded, at half their multiply-adds.

Torch-Pruning takes a fraction of the channels, so its ratios are set to give the same work.
"""

import ast
import copy
import inspect
import sys
import time
from functools import partial

import torch
import torch_pruning as tp
from transformers import AutoModel, AutoModelForImageClassification

import maskgrad as mg
from benchmarks.timing import THREADS, median_seconds, print_table


def resnet_by_maskgrad(model, example):
    units = mg.Units(model, example)
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), keep_macs=0.5, multiple=8))
    mg.shrink(model, example)


def resnet_by_torch_pruning(model, example):
    tp.pruner.BasePruner(
        model,
        example,
        tp.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.28,
        round_to=8,
        ignored_layers=[model.classifier],
        output_transform=lambda output: output.logits,
    ).step()


def distilbert_by_maskgrad(model, example):
    units = mg.Units(model, example)
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), keep_macs=0.5))
    mg.shrink(model, example)


def distilbert_by_torch_pruning(model, example):
    blocks = model.transformer.layer
    projections = [(b.attention.q_lin, b.attention.k_lin, b.attention.v_lin) for b in blocks]
    pruner = tp.pruner.BasePruner(
        model,
        example,
        tp.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.5,
        num_heads={layer: model.config.n_heads for layers in projections for layer in layers},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=0.5,
        ignored_layers=[layer for b in blocks for layer in (b.attention.out_lin, b.ffn.lin2)],
        output_transform=lambda output: output.last_hidden_state,
    )
    pruner.step()
    for block in blocks:
        block.attention.n_heads = pruner.num_heads[block.attention.q_lin]


def lines_of(function):
    (definition,) = ast.parse(inspect.getsource(function)).body
    return definition.end_lineno - definition.lineno


def compare(name, dense, example, recipes):
    models, facts = {"dense": dense}, {"dense": ("", "")}
    for tool, recipe in recipes.items():
        models[tool], start = copy.deepcopy(dense), time.perf_counter()
        recipe(models[tool], example)
        facts[tool] = lines_of(recipe), f"{time.perf_counter() - start:.1f} s"
    with torch.no_grad():
        times = median_seconds({k: partial(m, example) for k, m in models.items()}, seconds=6)
    for tool, model in models.items():
        summary = mg.summary(model, example)
        sizes = f"{summary.total / 1e6:.1f} M", f"{summary.macs / 1e9:.2f} G"
        latency = f"{1000 * times[tool]:.1f} ms ({times[tool] / times['dense']:.2f})"
        yield f"{name}, {tool}", *facts[tool], *sizes, latency


def resnet():
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    recipes = {"maskgrad": resnet_by_maskgrad, "Torch-Pruning": resnet_by_torch_pruning}
    return compare("ResNet-50", model, torch.randn(1, 3, 224, 224), recipes)


def distilbert():
    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    recipes = {"maskgrad": distilbert_by_maskgrad, "Torch-Pruning": distilbert_by_torch_pruning}
    return compare("distilbert", model, torch.randint(1000, 20_000, (1, 128)), recipes)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    cases = [case for case in (resnet, distilbert) if case.__name__ in sys.argv or not sys.argv[1:]]
    header = ["Model", "Lines", "Time to prune", "Parameters", "Multiply-adds", "Latency"]
    print_table(header, [row for case in cases for row in case()])


if __name__ == "__main__":
    main()
