"""Living with `torch.compile`."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])


def with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, whose effects the caller undoes, even in a checkpoint that Dynamo traces."""
    if torch.compiler.is_dynamo_compiling():
        allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return allowing(function, *arguments)
    return function(*arguments)


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing Dynamo for a program that does not."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return call  # type: ignore[return-value]


def without_compilation() -> AbstractContextManager[Any]:
    """Run compiled code as plain Python, and do not import the compiler just to say so."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def make_compiled_code_notice_hooks(module: nn.Module) -> None:
    """Keep code that was compiled for a module without hooks from running on this one.

    Dynamo does not guard on an empty table of hooks, but it does guard on the type of the table
    of parameters. Only the graphs that use this module are compiled again.
    """
    if not isinstance(module._parameters, OrderedDict):
        module._parameters = OrderedDict(module._parameters)


def run_before_compiled_calls(function: Callable[[nn.Module], None], module: nn.Module) -> None:
    """While Dynamo traces: have `function(module)` run as plain Python before each compiled call.

    It becomes one of the graph's guards. Inside the graph it could neither warn nor install a
    hook, and its writes would invalidate a pending backward pass.
    """
    from torch._dynamo.comptime import comptime

    comptime(_install_call_as_guard)


def _install_call_as_guard(context: Any) -> None:
    from torch._dynamo.guards import install_guard

    function, module = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "module")
    )
    call = function.get_function()

    def MASKGRAD_CALL(builder: Any, guard: Any) -> None:
        code = [f"call({builder.arg_ref(guard)}) is None"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars={"call": call})

    install_guard(module.source.make_guard(MASKGRAD_CALL))
