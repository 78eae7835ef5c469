"""The tools' mixins and hooks, put together."""

from maskgrad.interop.distributed_checkpoint import CheckpointSupport, list_added_keys
from maskgrad.interop.fsdp import FsdpSupport
from maskgrad.interop.opacus import watch_opacus
from maskgrad.interop.quantization import QuantizationRefusal
from maskgrad.interop.tensor_parallel import TensorParallelRefusal


class ToolSupport(CheckpointSupport, FsdpSupport, QuantizationRefusal, TensorParallelRefusal):
    """A base class of every gated, packed or sparse layer."""


def install_tool_hooks() -> None:
    """Call this whenever such a layer is made or unpickled."""
    watch_opacus()
    list_added_keys()
