"""Making a module read a computed weight while its parameters and their names stay as they are.

As under `torch.nn.utils.parametrize`, the module gets a subclass of its class, with a property for
each computed weight. A module around it may get a subclass too, with a mixin from `interop`.
"""

import functools
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskgrad import _torch
from maskgrad.core import state
from maskgrad.core.computed.assigning import checked_assignment, refuse_replacing_gate
from maskgrad.core.computed.read_only import refused_write
from maskgrad.core.computed.reading import call_with_stored, computing_forward, weight_property
from maskgrad.core.computed.transforms import TRANSFORMS, WeightTransform, transforms_of
from maskgrad.core.masks import install_module_hooks
from maskgrad.core.sparse import Owner, SparseModule, storages_of
from maskgrad.layer_types import WeightType, weight_type

layer_mixins: list[type[nn.Module]] = []
"""More base classes for every module with a computed weight. `interop` adds its own."""


class Subclassed(nn.Module):
    """A module whose class was made at run time, and is made again when it is unpickled."""

    _maskgrad_base: ClassVar[type[nn.Module]]
    _maskgrad_mixin: ClassVar[type[nn.Module] | None]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        _torch.refresh_cached_weights(self)
        attributes = dict(getattr(self._maskgrad_base, "__getstate__", vars)(self))
        lasting = {
            name: kept
            for name, transforms in attributes.pop(TRANSFORMS, {}).items()
            if (kept := tuple(transform for transform in transforms if not transform.temporary))
        }
        if lasting:
            attributes[TRANSFORMS] = lasting
        arguments = (self._maskgrad_base, tuple(sorted(lasting)), self._maskgrad_mixin)
        return new_module, arguments, attributes


class ComputedModule(Subclassed, SparseModule):
    """A module with at least one computed weight."""

    def __setstate__(self, attributes: dict[str, object]) -> None:
        install_module_hooks()
        # The base class may read its weights here, before their gates are fully unpickled.
        mixin, self.__class__ = self._maskgrad_mixin, self._maskgrad_base  # type: ignore[assignment]
        self.__setstate__(attributes)
        set_mixin(self, mixin)
        for name, transforms in transforms_of(self).items():
            for transform in transforms:
                _attach(transform, (self, name))

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if _torch.is_replica(self):
            _set_in_replica(self, name, value)
            return
        name, value = checked_assignment(self, name, value)
        if isinstance(value, nn.Parameter):
            # Torch reads the old attribute, which cannot be computed while FSDP2 swaps parameters.
            call_with_stored(self, functools.partial(super().__setattr__, name, value))
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in transforms_of(self):
            raise refused_write((self, name))
        refuse_replacing_gate(self, name)
        super().__delattr__(name)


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
        _attach(transform, (module, name))


def remove_transform(readers: Sequence[Owner], transform: WeightTransform) -> None:
    """Undo `add_transform`; unless it is temporary, for all aliases of the weight."""
    if not transform.temporary:
        readers = all_readers(readers, transform)
    transform.release(readers)
    for module, name in readers:
        table = dict(transforms_of(module))
        table[name] = tuple(other for other in table.get(name, ()) if other is not transform)
        _set_transforms(module, {key: each for key, each in table.items() if each})


def set_mixin(module: nn.Module, mixin: type[nn.Module] | None) -> None:
    """Give this one module the methods of `mixin`, or with None take them away again."""
    _set_class(module, tuple(sorted(transforms_of(module))), mixin)


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before it got transforms or a mixin."""
    return getattr(module, "_maskgrad_base", type(module))


def new_module(
    base: type[nn.Module], names: tuple[str, ...], mixin: type[nn.Module] | None = None
) -> nn.Module:
    """An empty module of the subclass that computes `names`. Pickles name this function."""
    return base.__new__(_class_for(base, names, mixin))


def _attach(transform: WeightTransform, owner: Owner) -> None:
    state.add_user(transform, owner[0])
    transform.attach(owner)


def _set_transforms(module: nn.Module, table: dict[str, tuple[WeightTransform, ...]]) -> None:
    mixin = vars(parametrize.type_before_parametrizations(module)).get("_maskgrad_mixin")
    _set_class(module, tuple(sorted(table)), mixin)
    if table:
        module.__dict__[TRANSFORMS] = table
    else:
        module.__dict__.pop(TRANSFORMS, None)
        if not storages_of(module):
            _torch.set_unfused(module, False)
    _torch.refresh_cached_weights(module)


def _set_class(module: nn.Module, names: tuple[str, ...], mixin: type[nn.Module] | None) -> None:
    # If another tool has subclassed ours, as FSDP2 does, ours stays and passes weights through.
    outer, inner = type(module), parametrize.type_before_parametrizations(module)
    wanted = _class_for(vars(inner).get("_maskgrad_base", inner), names, mixin)
    if wanted is not inner:
        # The class of `parametrize` stays outermost, where `remove_parametrizations` expects it.
        is_parametrized = outer is not inner
        module.__class__ = (
            type(outer.__name__, (wanted,), dict(vars(outer))) if is_parametrized else wanted
        )


def _class_for(
    base: type[nn.Module], names: tuple[str, ...], mixin: type[nn.Module] | None
) -> type[nn.Module]:
    mixin = None if mixin is None or issubclass(base, mixin) else mixin
    if not (names or mixin):
        return base
    # A `forward` that was overridden or replaced may do anything with the weight.
    known = tuple(
        (name, entry)
        for name in names
        if (entry := weight_type(base, name))
        and entry.layer.forward is base.forward
        and not _torch.is_patched(entry.layer, "forward")
    )
    return _make_class(base, names, known, mixin)  # type: ignore[arg-type]


# Cached so that compiled code, which guards on the class, is reused.
@functools.cache
def _make_class(
    base: type[nn.Module],
    names: tuple[str, ...],
    known: tuple[tuple[str, WeightType], ...],
    mixin: type[nn.Module] | None,
) -> type[nn.Module]:
    namespace: dict[str, object] = {
        "_maskgrad_base": base,
        "_maskgrad_mixin": mixin,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        **{name: weight_property(name) for name in names},
    }
    if names and base.forward is not nn.Module.forward:
        parent = mixin if mixin and "forward" in vars(mixin) else base
        namespace["forward"] = computing_forward(parent, dict(known))
    if names and issubclass(base, nn.RNNBase):
        namespace.update(_torch.uncached_recurrent_weights())
    added = [mixin, ComputedModule, *layer_mixins] if names else [mixin, Subclassed]
    parents = [each for each in added if each and not issubclass(base, each)]
    return type(base.__name__, (*parents, base), namespace)


def _set_in_replica(replica: nn.Module, name: str, value: Tensor | nn.Module) -> None:
    """DataParallel assigns its copies of parameters, buffers and children one by one."""
    replica.__dict__[TRANSFORMS] = {
        weight: tuple(transform.in_replica(name, value) for transform in transforms)
        for weight, transforms in transforms_of(replica).items()
    }
    if name not in transforms_of(replica):
        nn.Module.__setattr__(replica, name, value)
