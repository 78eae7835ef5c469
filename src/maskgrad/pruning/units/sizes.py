"""The attributes in which modules keep their sizes.

An attribute follows some units if its name is of the right kind and its value is their number.
A wrong guess does no harm, since the cut model is run and compared before anything changes.
"""

import functools
import inspect
import re

from torch import nn

OUTPUTS = re.compile(r"out_features|out_channels|nf|embedding_dim")
INPUTS = re.compile(r"in_features|in_channels|nx")
CHANNELS = re.compile(r"num_(features|parameters|channels)|normalized_shape")
GROUPS = re.compile(r"(num_)?groups")
HEADS = re.compile(r"(\w+_)?n?heads|(n|num)_?(\w+_)?head")
QUERIES_PER_KEY = re.compile(r"n(um)?_(key_value|kv)_groups|n_rep")
EXPERTS = re.compile(r"n(um)?_(\w+_)?experts")
INNER_WIDTHS = re.compile(r"all_head_size|split_size|(inner|attn|ffn)_dim|intermediate_(size|dim)")
# What a model tells of the input of its last layers, so that a new head can be built for it.
FEATURES = re.compile(r"num_features|head_hidden_size")
# These count only if the module's code reads them.
WIDTHS = re.compile(
    r"(?!.*(head_|window|kernel|patch|image|chunk|batch|block|group|pool))"
    r"(\w*(dim|size|channels|features|width|planes|chs)|d_\w+)"
)
_KINDS = (OUTPUTS, INPUTS, CHANNELS, GROUPS, HEADS, QUERIES_PER_KEY, EXPERTS, INNER_WIDTHS)
# Before the name of a size that a module reads from its `config`.
IN_CONFIG = "config:"


def is_size_name(key: str) -> bool:
    """Whether `shrink` may change an attribute of this name."""
    return any(kind.fullmatch(key.removeprefix(IN_CONFIG)) for kind in (*_KINDS, FEATURES, WIDTHS))


def size_of(module: nn.Module, key: str) -> int | None:
    """Read an attribute that is an int, or a shape with one axis."""
    if key.startswith(IN_CONFIG):
        value = getattr(vars(module).get("config"), key.removeprefix(IN_CONFIG), None)
    else:
        value = vars(module).get(key)
    if key == "normalized_shape" and isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    return value if type(value) is int else None


def sizes_of(module: nn.Module, kind: re.Pattern[str]) -> dict[str, int]:
    """The module's sizes that have such a name, with those that it reads from its config."""
    keys = [key for key in vars(module) if key[0] != "_" and kind.fullmatch(key)]
    layer: type = type(module)
    if kind is WIDTHS:
        keys = [key for key in keys if key in _names_in_code(layer)]
    if kind is HEADS and "config" in vars(module):
        read = sorted(key for key in _names_in_code(layer) if kind.fullmatch(key))
        keys += [IN_CONFIG + key for key in read if key not in vars(module)]
    return {key: size for key in keys if (size := size_of(module, key)) is not None}


@functools.lru_cache(maxsize=1024)
def _names_in_code(layer: type) -> frozenset[str]:
    """The attributes that the methods of a class mention, apart from its constructor."""
    methods = [
        inspect.unwrap(method)
        for base in layer.__mro__[: layer.__mro__.index(nn.Module)]
        for name, method in vars(base).items()
        if inspect.isfunction(method) and name not in ("__init__", "extra_repr")
    ]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    return frozenset(name for code in codes for name in code.co_names)
