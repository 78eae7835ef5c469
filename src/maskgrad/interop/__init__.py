"""What other tools need in order to work with gated, packed and sparse layers: a file for each.

No class of another library is changed. A file uses its tool's hooks and registries, and mixins on
single modules; where that is not enough, its docstring says what it does instead.
"""

from maskgrad.core import state
from maskgrad.core.computed import layer_mixins
from maskgrad.interop.averaged_model import watch_averages
from maskgrad.interop.distributed_checkpoint import is_placeholder
from maskgrad.interop.huggingface import (
    adapt_enclosing_models,
    adapt_pretrained,
    adapt_unfinished_models,
)
from maskgrad.interop.peft import guard_merge, watch_new_adapters
from maskgrad.interop.schedulefree import find_schedule_free
from maskgrad.interop.support import ToolSupport, install_tool_hooks
from maskgrad.interop.torch_transformer import adapt_transformer

__all__ = [
    "ToolSupport",
    "adapt_enclosing_models",
    "adapt_unfinished_models",
    "install_tool_hooks",
    "is_placeholder",
]

layer_mixins.append(ToolSupport)
state.parent_hooks.extend([adapt_transformer, adapt_pretrained, guard_merge])
state.first_use_hooks.extend([watch_new_adapters, watch_averages, find_schedule_free])
