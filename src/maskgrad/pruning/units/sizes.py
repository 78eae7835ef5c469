"""The names under which modules keep their sizes. One is updated if its value fits, too."""

import re

OUTPUTS = re.compile(r"out_features|out_channels|nf")
INPUTS = re.compile(r"in_features|in_channels|nx")
CHANNELS = re.compile(r"num_features|num_parameters")
GROUPS = re.compile(r"groups")
HEADS = re.compile(r"(\w+_)?n?heads|(n|num)_?(\w+_)?head")
WIDTHS = re.compile(r"all_head_size|split_size|inner_dim|attn_dim|intermediate_size|ffn_dim")


def is_size_name(name: str) -> bool:
    """Whether `shrink` may change an attribute of this name."""
    return any(kind.fullmatch(name) for kind in (OUTPUTS, INPUTS, CHANNELS, GROUPS, HEADS, WIDTHS))


def sizes_of(module: object, kind: re.Pattern[str]) -> dict[str, int]:
    """The module's own int attributes that have such a name."""
    return {k: v for k, v in vars(module).items() if type(v) is int and kind.fullmatch(k)}
