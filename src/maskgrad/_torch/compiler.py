"""Living with `torch.compile`."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from maskgrad._torch.checks import checked_once
from maskgrad.errors import MaskError

if TYPE_CHECKING:
    from torch._dynamo.comptime import ComptimeContext
    from torch._dynamo.guards import GuardBuilder
    from torch._guards import Guard

Function = TypeVar("Function", bound=Callable[..., object])


def with_side_effects(function: Callable[..., object], *arguments: object) -> object:
    """Call `function`, whose effects the caller undoes, even in a checkpoint that Dynamo traces."""
    if torch.compiler.is_dynamo_compiling():
        allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return allowing(function, *arguments)
    return function(*arguments)


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing Dynamo for a program that does not."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return call  # type: ignore[return-value]


def without_compilation() -> AbstractContextManager[object]:
    """Run compiled code as plain Python, and do not import the compiler just to say so."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def raise_while_tracing(message: str) -> None:
    """Stop Dynamo with this error. An ordinary `raise` would only make it fall back to Python."""
    raise MaskError(message)


# As `torch.compiler.assume_constant_result`, which makes Dynamo call it, but would import Dynamo.
raise_while_tracing.__dict__["_dynamo_marked_constant"] = True


def make_compiled_code_notice_hooks(module: nn.Module) -> None:
    """Keep code that was compiled for a module without hooks from running on this one.

    Dynamo does not guard on an empty table of hooks, but it does guard on the type of the table
    of parameters. Only the graphs that use this module are compiled again.
    """
    if not isinstance(module._parameters, OrderedDict):
        module._parameters = OrderedDict(module._parameters)
    check_compiled_code()


def check_compiled_code() -> None:
    """Check the two tricks here, once something has been compiled."""
    if _has_compiled():
        _check_compiled_code()


def _has_compiled() -> bool:
    """Only then is there anything to check, and the compiler warm enough to check it quickly."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(getattr(frames, "FRAME_COUNTER", True))


@checked_once(
    "compiled code may miss masks that were set after its first call, and writes to pruned elements"
)
def _check_compiled_code() -> bool:
    module, calls = nn.Linear(1, 1, device="meta"), []

    def note(module: nn.Module) -> None:
        calls.append(module)

    def hook(module: nn.Module, arguments: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            run_before_compiled_calls(note, module)
        else:
            note(module)

    compiled = torch.compile(lambda x: module(x), backend="eager")
    x = torch.ones(1, device="meta")
    compiled(x)
    module.register_forward_pre_hook(hook)
    make_compiled_code_notice_hooks(module)
    compiled(x)
    calls.clear()
    compiled(x)
    return bool(calls)


def run_before_compiled_calls(function: Callable[[nn.Module], None], module: nn.Module) -> None:
    """While Dynamo traces: have `function(module)` run as plain Python before each compiled call.

    It becomes one of the graph's guards. Inside the graph it could neither warn nor install a
    hook, and its writes would invalidate a pending backward pass.
    """
    from torch._dynamo.comptime import comptime

    comptime(_install_call_as_guard)


def _install_call_as_guard(context: "ComptimeContext") -> None:
    from torch._dynamo.guards import install_guard

    function, module = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "module")
    )
    call = function.as_python_constant()

    def MASKGRAD_CALL(builder: "GuardBuilder", guard: "Guard") -> None:
        code = [f"call({builder.arg_ref(guard)}) is None"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={"call": call})

    assert module.source is not None
    install_guard(module.source.make_guard(MASKGRAD_CALL))
