"""How many model families maskgrad and Torch-Pruning can cut to a quarter of their multiply-adds.

A family counts if the result runs on inputs of another shape, with outputs of the same shapes as
before. Torch-Pruning gets the hints of its README: the layers that make the outputs, the number of
heads of each projection, and head counts that are updated afterwards. The key-value cache is
off, and it may try several ratios.

Run it in the environment of `make zoo`, optionally with the names of some families. With `depth`,
it times `mg.Units` on ever deeper models instead.
"""

import signal
import sys
import time
import warnings
from functools import partial

import torch
import torch_pruning as tp
from torch import nn

import maskgrad as mg
from benchmarks.timing import print_table
from tests.units.zoo import ZOO, counted_macs, outputs

SECONDS = 30  # Of processor time, for one attempt.
RATIOS = (0.5, 0.75, 0.875)
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
WIDTHS = ("all_head_size", "attn_dim", "inner_dim", "split_size")
FUSED = ("qkv", "qkv_proj", "c_attn", "query_key_value")
QUERIES = ("q", "q_proj", "q_lin", "query", "query_proj", "to_q")
KEYS = ("k", "k_proj", "k_lin", "key", "key_proj", "to_k")
VALUES = ("v", "v_proj", "v_lin", "value", "value_proj", "to_v")


def by_maskgrad(family, example):
    model = family.build()
    keep = mg.Units(model, example).select(mg.scores.magnitude(model), keep_macs=0.25)
    return mg.shrink(mg.prune(model, keep=keep), example)


def by_torch_pruning(family, example, ratio):
    # The layers that make the outputs, which a user would know.
    alone = mg.Units(family.build(), example).left_alone
    last = {name for group in alone if "outputs of" in group.reason for name in group.weights}
    model = family.build()
    if hasattr(getattr(model, "config", None), "use_cache"):
        model.config.use_cache = False
    heads, attentions = head_hints(model)
    ends = {id(model.get_parameter(name)) for name in last}
    pruner = tp.pruner.BasePruner(
        model,
        example,
        tp.importance.GroupMagnitudeImportance(),
        pruning_ratio=ratio,
        ignored_layers=[
            module
            for module in model.modules()
            if id(getattr(module, "weight", None)) in ends and not isinstance(module, nn.Embedding)
        ],
        num_heads=heads,
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=ratio,
        forward_fn=outputs,
    )
    pruner.step()
    for module, (projection, before) in attentions.items():
        for name in (*HEAD_COUNTS, *WIDTHS):
            if type(size := vars(module).get(name)) is int:
                setattr(module, name, size * pruner.num_heads[projection] // before)
        if hasattr(module, "num_key_value_groups") and hasattr(module, "k_proj"):
            module.num_key_value_groups = projection.out_features // module.k_proj.out_features
    return model


def head_hints(model):
    """The number of heads of each projection, and each attention's queries with that number."""
    heads, attentions = {}, {}
    for module in model.modules():
        config = vars(module).get("config")
        counts = [vars(module).get(name) for name in HEAD_COUNTS]
        count = next(filter(None, counts), None) or getattr(config, "num_attention_heads", None)
        if isinstance(module, nn.MultiheadAttention):
            heads[module] = count
        for name, child in module.named_children() if isinstance(count, int) else ():
            if name in FUSED + QUERIES:
                heads[child], attentions[module] = count, (child, count)
            elif name in KEYS + VALUES:
                heads[child] = getattr(config, "num_key_value_heads", count)
    return heads, attentions


def give_up(*_):
    raise TimeoutError


def result(recipe, family):
    example, other, dense = family.draw(0), family.draw(1), family.build()
    macs, shapes = counted_macs(dense, example), [x.shape for x in outputs(dense, other)]
    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        model = recipe(family, example)
        if [x.shape for x in outputs(model, other)] != shapes:
            return "changes the outputs' shapes"
        share = counted_macs(model, example) / macs
    except Exception as error:
        return f"raises {type(error).__name__}"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return "yes" if share <= 0.2525 else f"keeps {share:.2f}"


def best_by_torch_pruning(family):
    results = []
    for ratio in RATIOS:
        results.append(result(partial(by_torch_pruning, ratio=ratio), family))
        if results[-1] in ("yes", "raises TimeoutError"):
            break
    return "yes" if "yes" in results else min(results, key=lambda text: ("keeps" not in text, text))


def time_by_depth():
    rows = []
    for depth in (100, 100, 300, 1000):  # The first run warms up.
        model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(16, 16), nn.ReLU())))
        start = time.process_time()
        mg.Units(model, torch.randn(1, 16))
        rows.append([str(depth), f"{time.process_time() - start:.2f} s"])
    print_table(["Layers", "Processor time of mg.Units"], rows[1:])


def main():
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["depth"]:
        return time_by_depth()
    rows = []
    for name in sys.argv[1:] or ZOO:
        rows.append([name, result(by_maskgrad, ZOO[name]), best_by_torch_pruning(ZOO[name])])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    totals = [f"{sum(row[column] == 'yes' for row in rows)} of {len(rows)}" for column in (1, 2)]
    return print_table(["Family", "maskgrad", "Torch-Pruning"], [*rows, ["All", *totals]])


if __name__ == "__main__":
    main()
