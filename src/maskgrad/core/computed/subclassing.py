"""Making a module read a computed weight while its parameters and their names stay as they are.

The module gets a subclass of its class, with a property for each computed weight.
"""

import functools
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.computed.read_only import refused_write
from maskgrad.core.computed.reading import computing_forward, weight_property
from maskgrad.core.computed.sharding import (
    note_sharding,
    refuse_tensor_parallel,
    sharding_overrides,
)
from maskgrad.core.computed.transforms import (
    TRANSFORMS,
    WeightTransform,
    stored_parameter,
    transforms_of,
)
from maskgrad.core.computed.visitors import (
    Derived,
    buffer_overrides,
    refuse_parametrizing,
    tool_attribute,
)
from maskgrad.core.distributed import is_sharded
from maskgrad.core.masks import install_module_hooks
from maskgrad.core.selection import ComputedWeight, Owner, helper_modules
from maskgrad.errors import MaskError
from maskgrad.layer_types import WeightType, weight_type

_BASE = "_maskgrad_base"


def all_readers(known: Sequence[Owner], transform: WeightTransform) -> list[Owner]:
    """`known`, and the aliases of that tied weight which lie outside the user's target."""
    found = [
        (module, name)
        for module in list(state.users.get(transform, ()))
        for name, transforms in transforms_of(module).items()
        if transform in transforms
    ]
    return list(dict.fromkeys([*known, *found]))


def add_transform(
    readers: Sequence[Owner], transform: WeightTransform, *, first: bool = False
) -> None:
    """Have `readers` put their weight through `transform`, after or before their others."""
    install_module_hooks()
    for module, name in readers:
        earlier = transforms_of(module).get(name, ())
        transforms = (transform, *earlier) if first else (*earlier, transform)
        _set_transforms(module, {**transforms_of(module), name: transforms})
        _join(transform, (module, name))


def remove_transform(readers: Sequence[Owner], transform: WeightTransform) -> None:
    """Undo `add_transform`; unless it is temporary, for all aliases of the weight."""
    if not transform.temporary:
        readers = all_readers(readers, transform)
    transform.release(readers)
    for module, name in readers:
        table = dict(transforms_of(module))
        table[name] = tuple(other for other in table.get(name, ()) if other is not transform)
        _set_transforms(
            module, {key: transforms for key, transforms in table.items() if transforms}
        )


def check_loads_early(model: nn.Module) -> None:
    """Have a `load_state_dict` that a transform refuses fail before it loads anything."""
    _torch.set_load_check(model, check_checkpoint)


def stop_checking_loads(model: nn.Module) -> None:
    """Undo `check_loads_early`."""
    for module in model.modules():
        _torch.set_load_check(module, None)


def check_checkpoint(
    model: nn.Module, state_dict: dict[str, object], prefix: str, *_: object
) -> None:
    """Refuse another pattern before anything is loaded. Pickles name this function."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, transforms in transforms_of(module).items():
            transforms[0].check_load(
                state_dict, f"{prefix}{path}.{name}" if path else prefix + name
            )


def _join(transform: WeightTransform, owner: Owner) -> None:
    state.add_user(transform, owner[0])
    transform.attach(owner)


def _set_transforms(module: nn.Module, table: dict[str, tuple[WeightTransform, ...]]) -> None:
    # Under a class that another tool has derived from ours, ours stays and passes weights through.
    outer, inner = type(module), parametrize.type_before_parametrizations(module)
    computing = _computing_class(inner.__dict__.get(_BASE, inner), tuple(sorted(table)))
    if computing is not inner:
        # The class of `parametrize` stays outermost, where `remove_parametrizations` expects it.
        is_parametrized = outer is not inner
        module.__class__ = (
            type(outer.__name__, (computing,), dict(vars(outer))) if is_parametrized else computing
        )
    if table:
        module.__dict__[TRANSFORMS] = table
    else:
        module.__dict__.pop(TRANSFORMS, None)
    _torch.refresh_cached_weights(module)


def new_module(base: type[nn.Module], names: tuple[str, ...]) -> nn.Module:
    """An empty module of the subclass that computes `names`. Pickles name this function."""
    return base.__new__(_computing_class(base, names))


def _computing_class(base: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    # A subclass with a `forward` of its own may do anything with the weight.
    entries = [(name, weight_type(base, name)) for name in names]
    known = tuple((name, e) for name, e in entries if e and e.layer.forward is base.forward)
    return _subclass(base, names, known) if names else base  # type: ignore[arg-type]


# Cached so that compiled code, which guards on the class, serves again.
@functools.cache
def _subclass(
    base: type[nn.Module], names: tuple[str, ...], known: tuple[tuple[str, WeightType], ...]
) -> type[nn.Module]:
    def __reduce_ex__(module: nn.Module, protocol: int) -> tuple[object, ...]:
        _torch.refresh_cached_weights(module)
        attributes = dict(getattr(base, "__getstate__", vars)(module))
        lasting = {
            name: kept
            for name, transforms in attributes.pop(TRANSFORMS, {}).items()
            if (kept := tuple(transform for transform in transforms if not transform.temporary))
        }
        if lasting:
            attributes[TRANSFORMS] = lasting
        return new_module, (base, tuple(sorted(lasting))), attributes

    def __setstate__(module: nn.Module, attributes: dict[str, object]) -> None:
        install_module_hooks()
        # As the base class, which may read its weights here before the gates are whole.
        computing, module.__class__ = type(module), base
        module.__setstate__(attributes)
        module.__class__ = computing
        for name, transforms in transforms_of(module).items():
            for transform in transforms:
                _join(transform, (module, name))

    def __setattr__(module: nn.Module, name: str, value: Tensor | nn.Module) -> None:
        if _torch.is_replica(module):
            _set_in_replica(module, name, value)
        else:
            base.__setattr__(module, *_checked_assignment(module, name, value))

    def __delattr__(module: nn.Module, name: str) -> None:
        if name in transforms_of(module):
            raise refused_write((module, name))
        _refuse_replacing_helper(module, name)
        base.__delattr__(module, name)

    namespace: dict[str, object] = {
        _BASE: base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__setattr__": __setattr__,
        "__delattr__": __delattr__,
        "parametrizations": Derived(refuse_parametrizing),
        _torch.DISTRIBUTED_FLAG: Derived(refuse_tensor_parallel),
        **_torch.storage_overrides(base, moved=_follow_move, save=_save, load=_load),
        **buffer_overrides(base),
        **sharding_overrides(base),
        **{name: weight_property(name) for name in names},
        **{
            name + ending: Derived(functools.partial(_state_entry, name, ending))
            for name in names
            for ending in ("_positions", "_rewired")
        },
    }
    if base.forward is not nn.Module.forward:
        namespace["forward"] = computing_forward(base.forward, dict(known))
    if issubclass(base, nn.RNNBase):
        namespace.update(_torch.recurrent_overrides())
    return type(base.__name__, (base,), namespace)


def _state_entry(name: str, ending: str, module: nn.Module) -> Tensor | None:
    """`get_model_state_dict` expects each key of a `state_dict` to be an attribute."""
    transforms = transforms_of(module).get(name)
    return transforms[0].state_entry(ending) if transforms else None


def _set_in_replica(replica: nn.Module, name: str, value: Tensor | nn.Module) -> None:
    """DataParallel assigns its copies of parameters, buffers and children one by one."""
    replica.__dict__[TRANSFORMS] = {
        weight: tuple(transform.in_replica(name, value) for transform in transforms)
        for weight, transforms in transforms_of(replica).items()
    }
    if name not in transforms_of(replica):
        nn.Module.__setattr__(replica, name, value)


def _checked_assignment(
    module: nn.Module, name: str, value: Tensor | nn.Module
) -> tuple[str, Tensor | nn.Module]:
    """What `module.name = value` should assign. Raises if it would be lost."""
    if transforms := transforms_of(module).get(name):
        if isinstance(value, ComputedWeight) and value.is_whole:
            # Tying again, as transformers does after a load.
            source, source_name = value.owner
            if transforms_of(source).get(source_name) != transforms:
                raise refused_write((module, name))
            name, value = transforms[0].stored_name(name), stored_parameter(source, source_name)
        if not (isinstance(value, nn.Parameter) and name in _torch.own_parameters(module)):
            raise refused_write((module, name))
        if type(value) is not type(_torch.own_parameters(module)[name]):
            _refuse_converted(module, name, value)
    note_sharding(module, name, value)
    _refuse_replacing_helper(module, name)
    return name, cast(Tensor, tool_attribute(module, name, value))


def _refuse_converted(module: nn.Module, name: str, value: Tensor) -> None:
    """A quantizer converts the weight as it reads, which would then go through the gate again."""
    is_plain = issubclass(type(value), nn.Parameter) or type(value) is Tensor
    if not (is_plain or is_sharded(value) or not _torch.has_values(value)):
        raise MaskError(
            f"{type(module).__name__}.{name}: is gated or inside mg.masked, and got a "
            f"{type(value).__name__}, expected a plain parameter. Call mg.bake before quantizing."
        )


def _refuse_replacing_helper(module: nn.Module, name: str) -> None:
    child = _torch.own_children(module).get(name) if transforms_of(module) else None
    if child is not None and child in helper_modules(module):
        raise MaskError(
            f"{type(module).__name__}.{name}: is a gate, and its weight would go on using it. "
            "Call mg.remove_gates, and mg.add_gates for another."
        )


def _follow_move(module: nn.Module) -> None:
    for name, transforms in transforms_of(module).items():
        transforms[0].follow_move((module, name))


def _save(module: nn.Module, state_dict: dict[str, object], prefix: str) -> None:
    for name, transforms in transforms_of(module).items():
        transforms[0].save((module, name), state_dict, prefix + name)


def _load(module: nn.Module, state_dict: dict[str, object], prefix: str, assign: bool) -> list[str]:
    return [
        missing
        for name, transforms in transforms_of(module).items()
        for missing in transforms[0].load((module, name), state_dict, prefix + name, assign=assign)
    ]
