"""Keeping the config of a transformers model true to its shrunk layers."""

import copy
import itertools
import sys
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from maskgrad.core.selection import Shape

# The keys in one row shrink by one factor.
_KEYS = (
    ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", "d_ff"),
    ("num_attention_heads", "num_key_value_heads"),
    ("hidden_sizes", "embedding_size"),
)


def matching_configs(
    model: nn.Module, shapes: dict[str, Shape]
) -> tuple[dict[str, object], list[str]]:
    """Configs that build these new shapes, by attribute, and the models for which none does.

    They are copies, since other models may have been built from the same config.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    attributes: dict[str, object] = {}
    failed: list[str] = []
    covered: set[nn.Module] = set()
    for path, module in model.named_modules():
        if not isinstance(module, base) or module in covered:
            continue
        covered.update(module.modules())
        prefix = f"{path}." if path else ""
        if not any(name.startswith(prefix) for name in shapes):
            continue
        wanted = {n: shapes.get(prefix + n, tuple(p.shape)) for n, p in module.named_parameters()}
        config = _config_for(module, wanted)
        if config is None:
            failed.append(type(module).__name__)
            continue
        for name, part in module.named_modules(prefix=path):
            if vars(part).get("config") is module.config:
                attributes[f"{name}.config".removeprefix(".")] = config
    return attributes, failed


def _config_for(model: Any, wanted: dict[str, Shape]) -> object:
    built = _shapes_built_from(model, model.config)
    wanted = {name: shape for name, shape in wanted.items() if name in built}
    factors = {Fraction(1)} | {
        Fraction(new, old)
        for name, shape in wanted.items()
        for new, old in zip(shape, built[name], strict=False)
        if old
    }
    if not wanted or len(factors) > len(_KEYS) + 1:
        return None
    # The largest first, so that a key which shapes do not show, as BERT's heads, stays as it is.
    for config in _candidates(model.config, sorted(factors, reverse=True)):
        if wanted.items() <= _shapes_built_from(model, config).items():
            return config
    return None


def _candidates(config: Any, factors: list[Fraction]) -> Iterator[object]:
    values = {key: getattr(config, key) for row in _KEYS for key in row if hasattr(config, key)}
    if values.get("n_inner", 0) is None:
        values["n_inner"] = 4 * config.hidden_size
    rows = [
        [key for key in row if isinstance(values.get(key), int | list | tuple)] for row in _KEYS
    ]
    rows = [row for row in rows if row]
    for chosen in itertools.product(factors, repeat=len(rows)):
        if {1, *chosen} != {*factors}:
            continue
        candidate = copy.deepcopy(config)
        try:
            for row, factor in zip(rows, chosen, strict=True):
                for key in row if factor != 1 else ():
                    old = values[key]
                    new = (
                        int(old * factor)
                        if isinstance(old, int)
                        else [int(n * factor) for n in old]
                    )
                    setattr(candidate, key, new)
                    if key == "num_attention_heads" and not getattr(config, "head_dim", None):
                        candidate.head_dim = config.hidden_size // old
        except Exception:  # The config checks its own values, and raises what it likes.
            continue
        yield candidate


def _shapes_built_from(model: nn.Module, config: Any) -> dict[str, Shape]:
    """Those of a model that is built as `from_pretrained` would, or none if that fails."""
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin = type(model)(type(config).from_dict(config.to_dict()))
    except Exception:
        return {}
    return {name: tuple(parameter.shape) for name, parameter in twin.named_parameters()}
