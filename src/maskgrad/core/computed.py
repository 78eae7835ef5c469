"""Making a module read a computed weight while its parameters and their names stay as they are.

The module gets a subclass of its class, with a property for each computed weight.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.attach import install_module_hooks
from maskgrad.core.distributed import is_sharded
from maskgrad.core.protocol import Owner, Stage
from maskgrad.core.read_only import ReadOnlyWeight, read_only, refused_write
from maskgrad.core.stages import STAGES, compute, helper_modules, stages_of, stored_parameter
from maskgrad.errors import MaskError

_BASE = "_maskgrad_base"


class _Call:
    """A forward pass under way, and the weights computed for it."""

    def __init__(self, module: nn.Module, outer: "_Call | None") -> None:
        self.module = module
        self.outer = outer
        self.weights: dict[str, tuple[Tensor, int]] = {}
        """Each with the number of stages that went into it."""
        self.context = None if torch.compiler.is_compiling() else _torch.autograd_context()


class _Calls:
    innermost: _Call | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        # One step removed, because Dynamo drops writes to a thread-local at a graph break.
        self.calls = _Calls()


_thread = _Thread()
_computing_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def all_readers(known: Sequence[Owner], stage: Stage) -> list[Owner]:
    """`known`, and the aliases of that tied weight which lie outside the user's target."""
    found = [
        (module, name)
        for module in list(_computing_modules)
        for name, stages in stages_of(module).items()
        if stage in stages
    ]
    return list(dict.fromkeys([*known, *found]))


def add_stage(readers: Sequence[Owner], stage: Stage, *, first: bool = False) -> None:
    install_module_hooks()
    for module, name in readers:
        earlier = stages_of(module).get(name, ())
        stages = (stage, *earlier) if first else (*earlier, stage)
        _set_stages(module, {**stages_of(module), name: stages})


def remove_stage(readers: Sequence[Owner], stage: Stage) -> None:
    if not stage.temporary:
        readers = all_readers(readers, stage)
    stage.release(readers)
    for module, name in readers:
        table = dict(stages_of(module))
        table[name] = tuple(other for other in table.get(name, ()) if other is not stage)
        _set_stages(module, {key: stages for key, stages in table.items() if stages})


def check_loads_early(model: nn.Module) -> None:
    """Have a `load_state_dict` that a stage under `model` refuses fail before it loads anything."""
    _torch.set_load_check(model, check_checkpoint)


def stop_checking_loads(model: nn.Module) -> None:
    for module in model.modules():
        _torch.set_load_check(module, None)


def check_checkpoint(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Refuse another pattern before anything is loaded. Pickles name this function."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, stages in stages_of(module).items():
            stages[0].check_load(state_dict, f"{prefix}{path}.{name}" if path else prefix + name)


def _set_stages(module: nn.Module, table: dict[str, tuple[Stage, ...]]) -> None:
    # Under a class that another tool has derived from ours, ours stays and passes weights through.
    base = type(module).__dict__.get(_BASE, type(module))
    module.__class__ = _computing_class(base, tuple(sorted(table)))
    if table:
        module.__dict__[STAGES] = table
        _computing_modules.add(module)
    else:
        module.__dict__.pop(STAGES, None)
    _torch.refresh_cached_weights(module)


def new_module(base: Any, names: tuple[str, ...]) -> nn.Module:
    """Pickles name this function."""
    return base.__new__(_computing_class(base, names))


# Cached so that compiled code, which guards on the class, serves again.
@functools.cache
def _computing_class(base: type[nn.Module], names: tuple[str, ...]) -> Any:
    if not names:
        return base

    def __reduce_ex__(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        _torch.refresh_cached_weights(module)
        state = dict(getattr(base, "__getstate__", vars)(module))
        lasting = {
            name: kept
            for name, stages in state.pop(STAGES, {}).items()
            if (kept := tuple(stage for stage in stages if not stage.temporary))
        }
        if lasting:
            state[STAGES] = lasting
        return new_module, (base, tuple(sorted(lasting))), state

    def __setstate__(module: nn.Module, state: dict[str, Any]) -> None:
        install_module_hooks()
        # As the base class, which may read its weights here before the gates are whole.
        computing, module.__class__ = type(module), base
        module.__setstate__(state)
        module.__class__ = computing
        _computing_modules.add(module)

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        if name in stages_of(module):
            if isinstance(value, ReadOnlyWeight) and value.is_whole:
                # Tying again, as transformers does after a load.
                source, source_name = value.owner
                if stages_of(source).get(source_name) != stages_of(module)[name]:
                    raise refused_write((module, name))
                name, value = (
                    stages_of(module)[name][0].stored_name(name),
                    stored_parameter(source, source_name),
                )
            if not (isinstance(value, nn.Parameter) and name in _torch.own_parameters(module)):
                raise refused_write((module, name))
        elif isinstance(value, Tensor) and is_sharded(value):
            _refuse_sharding_packed(module, name)
        _refuse_replacing_helper(module, name)
        base.__setattr__(module, name, value)

    def __delattr__(module: nn.Module, name: str) -> None:
        if name in stages_of(module):
            raise refused_write((module, name))
        _refuse_replacing_helper(module, name)
        base.__delattr__(module, name)

    namespace = {
        _BASE: base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__setattr__": __setattr__,
        "__delattr__": __delattr__,
        **_torch.storage_overrides(base, convert=_convert, save=_save, load=_load),
        **{name: _weight_property(name) for name in names},
    }
    if base.forward is not nn.Module.forward:
        namespace["forward"] = _computing_forward(base.forward)
    if issubclass(base, nn.RNNBase):
        namespace.update(_torch.recurrent_overrides())
    return type(base.__name__, (base,), namespace)


def _refuse_replacing_helper(module: nn.Module, name: str) -> None:
    child = _torch.own_children(module).get(name) if stages_of(module) else None
    if child is not None and child in helper_modules(module):
        raise MaskError(
            f"{type(module).__name__}.{name}: is a gate, and its weight would go on using it. "
            "Call mg.remove_gates, and mg.add_gates for another."
        )


def _refuse_sharding_packed(module: nn.Module, parameter: str) -> None:
    for name, stages in stages_of(module).items():
        if stages[0].stored_name(name) == parameter:
            raise MaskError(
                f"{type(module).__name__}.{name}: is packed, and FSDP2 cannot shard a packed "
                "weight. Build the model again and leave out mg.pack, or use DDP."
            )


def _convert(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    for stages in stages_of(module).values():
        stages[0].convert(function)


def _save(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    for name, stages in stages_of(module).items():
        stages[0].save((module, name), state_dict, prefix + name)


def _load(module: nn.Module, state_dict: dict[str, Any], prefix: str, assign: bool) -> list[str]:
    return [
        missing
        for name, stages in stages_of(module).items()
        for missing in stages[0].load(state_dict, prefix + name, assign=assign)
    ]


def _computing_forward(plain_forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain_forward)
    def forward(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        call = _Call(module, _thread.calls.innermost)
        run = plain_forward
        for name, stages in stages_of(module).items():
            shortcut = stages[0].shortcut(plain_forward, name) if len(stages) == 1 else None
            if shortcut is None:
                call.weights[name] = compute(module, name), len(stages)
            else:
                run = shortcut
        _torch.with_side_effects(_enter, call)
        try:
            return run(module, *arguments, **keywords)
        finally:
            _torch.with_side_effects(_enter, call.outer)

    return forward


def _enter(call: _Call | None) -> None:
    _thread.calls.innermost = call


def _weight_property(name: str) -> property:
    def read(module: nn.Module) -> Tensor:
        if name not in stages_of(module):
            return _torch.own_parameters(module)[name]
        call = _thread.calls.innermost
        while call is not None and call.module is not module:
            call = call.outer
        compiling = torch.compiler.is_compiling()
        # A checkpoint that began inside this call is recomputed without it, so it draws its own.
        if (
            call
            and name in call.weights
            and (compiling or call.context == _torch.autograd_context())
        ):
            weight, applied = call.weights[name]
            for stage in stages_of(module)[name][applied:]:
                weight = stage(module, weight)
            return weight
        if compiling or _torch.is_stock_attention_pass(sys._getframe(1)):
            return compute(module, name)
        try:
            return read_only(compute(module, name), (module, name))
        except AttributeError as error:
            # Python would pass this to Module.__getattr__, which returns the stored parameter.
            raise RuntimeError(f"Computing {type(module).__name__}.{name} failed.") from error

    return property(read)
