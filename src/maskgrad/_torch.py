"""Every use of torch's private attributes, so that a new release is checked in one place."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])

# Torch numbers its hooks from zero in each process, so a number that came out of a pickle can be
# overwritten by a later hook. A string cannot.
_HOOK_KEY: Any = "maskgrad"


def _frames(module_name: str, function_name: str) -> Iterator[FrameType]:
    """The calls of one of torch's functions that are under way on this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function_name and frame.f_globals.get("__name__") == module_name:
            yield frame
        frame = frame.f_back


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters, in which an absent bias is None."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def set_module_hooks(module: nn.Module, **hooks: Callable[..., Any] | None) -> None:
    """Install the library's hook of each named kind, or remove it where None is given."""
    tables = {
        "before_forward": module._forward_pre_hooks,
        "before_state_dict": module._state_dict_pre_hooks,
        "before_load": module._load_state_dict_pre_hooks,
        "after_load": module._load_state_dict_post_hooks,
    }
    for kind, hook in hooks.items():
        if hook is None:
            tables[kind].pop(_HOOK_KEY, None)
        else:
            tables[kind][_HOOK_KEY] = hook


def set_load_check(module: nn.Module, check: Callable[..., None] | None) -> None:
    """Run `check(module, state_dict, prefix, ...)` before `module` or its children load."""
    key: Any = f"{_HOOK_KEY}.check"
    if check is None:
        module._load_state_dict_pre_hooks.pop(key, None)
    else:
        module._load_state_dict_pre_hooks[key] = nn.modules.module._WrappedHook(check, module)


def storage_overrides(
    base: Any, *, convert: Callable[..., None], save: Callable[..., None], load: Callable[..., Any]
) -> dict[str, Any]:
    """Methods for a subclass of `base` with state that is neither parameter nor buffer."""

    def _apply(module: nn.Module, function: Any, *arguments: Any, **keywords: Any) -> Any:
        convert(module, function)
        return base._apply(module, function, *arguments, **keywords)

    def _save_to_state_dict(module: nn.Module, state_dict: Any, prefix: str, *rest: Any) -> None:
        base._save_to_state_dict(module, state_dict, prefix, *rest)
        save(module, state_dict, prefix)

    def _load_from_state_dict(module: nn.Module, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing_keys, *_ = rest
        assign = metadata.get("assign_to_params_buffers", False)
        missing_keys.extend(load(module, state_dict, prefix, assign))
        base._load_from_state_dict(module, state_dict, prefix, *rest)

    return {f.__name__: f for f in (_apply, _save_to_state_dict, _load_from_state_dict)}


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put the caller's tensors into some module."""
    return any(_frames("torch.nn.utils.stateless", "_functional_call"))


def is_stock_attention_pass(frame: FrameType) -> bool:
    """Whether this is torch's attention or encoder, whose fast paths refuse tensor subclasses."""
    files = ("torch.nn.modules.activation", "torch.nn.modules.transformer")
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") in files


def recurrent_overrides() -> dict[str, Any]:
    """Class attributes that make an RNN read its weights in each call instead of caching them."""

    def flat_weights(module: nn.RNNBase) -> list[Any]:
        return [getattr(module, name, None) for name in module._flat_weights_names]

    def nothing(*_: Any) -> None:
        return None

    caching = ("_init_flat_weights", "_update_flat_weights", "flatten_parameters")
    return {"_flat_weights": property(flat_weights, nothing), **dict.fromkeys(caching, nothing)}


def refresh_cached_weights(module: nn.Module) -> None:
    """Point an RNN's cache at its stored parameters; other modules have none."""
    if isinstance(module, nn.RNNBase):
        stored = [module._parameters.get(name) for name in module._flat_weights_names]
        module.__dict__["_flat_weights"] = stored
        module._init_flat_weights()


# Tensors


def pass_as_parameter(tensor: Any) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for an instance of a tensor subclass."""
    tensor._is_param = True


def share_memory(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def outside_transforms() -> Any:
    """A context in which `torch.func` does not wrap the results of operations."""
    return torch._C._DisableFuncTorch()


def without_subclass_dispatch() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def write_stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes with every write that does not go through `.data` in place."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors of deferred initialisation and tracing."""
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor))


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched=True` has wrapped this tensor."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(
        tensor
    )


def set_gradient_hooks(
    tensor: Tensor, incoming: Callable[..., Any] | None, accumulated: Callable[..., Any] | None
) -> None:
    """Install or remove the library's two hooks, first in line, whatever `requires_grad` is."""
    for attribute, hook in (
        ("_backward_hooks", incoming),
        ("_post_accumulate_grad_hooks", accumulated),
    ):
        hooks = getattr(tensor, attribute) or OrderedDict()
        others = {key: other for key, other in hooks.items() if key != _HOOK_KEY}
        # Autograd goes by the order of insertion, and ignores `move_to_end`.
        hooks.clear()
        hooks.update({_HOOK_KEY: hook} if hook else {})
        hooks.update(others)
        # Assigning also reconnects a table that `swap_tensors` has cut off from autograd.
        setattr(tensor, attribute, hooks)


def only_accumulation_follows(hook: Callable[..., Any]) -> bool:
    """Inside a leaf's gradient hook: whether the gradient goes to `.grad` and nowhere else."""
    node: Any = torch._C._current_autograd_node()
    if not hasattr(node, "variable") or list(node.variable._backward_hooks.values()) != [hook]:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf whose gradient `autograd.grad` returns.
        return False


# Optimizers


def running_steps() -> list[Optimizer]:
    """The optimizer of each `step()` under way on this thread: twice under `super().step()`.

    The stack is the only count that stays right when a step raises, since no hook runs then.
    """
    return [frame.f_locals["self"] for frame in _frames("torch.optim.optimizer", "wrapper")]


def set_first_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Run `hook` after each step, before the optimizer's other hooks see the parameters."""
    hooks: Any = optimizer._optimizer_step_post_hooks
    if next(iter(hooks), None) != _HOOK_KEY:
        hooks[_HOOK_KEY] = hook
        hooks.move_to_end(_HOOK_KEY, last=False)


# Activation checkpointing


def autograd_context() -> tuple[bool, Any]:
    """Differs between the inside and the outside of either kind of checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return torch.is_grad_enabled(), hooks and hooks[0]


def running_checkpoints() -> list[tuple[Any, str]]:
    """For checkpoints now in their forward pass, where each keeps the function to run again."""
    found: list[tuple[Any, str]] = []
    grad_enabled, pack_hook = autograd_context()
    if getattr(pack_hook, "__qualname__", "").startswith("_checkpoint_hook."):
        cell = pack_hook.__closure__[pack_hook.__code__.co_freevars.index("frame")]
        found.append((cell.cell_contents, "recompute_fn"))
    if not grad_enabled:
        for frame in _frames("torch.utils.checkpoint", "forward"):
            found.append((frame.f_locals["ctx"], "run_function"))
    return found


def in_recomputation() -> bool:
    return torch._C._current_graph_task_id() != -1 and any(
        any(_frames("torch.utils.checkpoint", name)) for name in ("backward", "recompute_fn")
    )


# torch.compile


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
