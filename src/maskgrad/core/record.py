"""A module's record of its holds, which follows its parameters when torch replaces them."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core import bits
from maskgrad.core.anchor import anchor, hold_of
from maskgrad.core.distributed import check_replicas, is_sharded, local
from maskgrad.core.hold import Hold, count_stopped, warn_of_discarded
from maskgrad.errors import MaskError

_RECORD = "_maskgrad_record"
_live_records: "weakref.WeakSet[Record]" = weakref.WeakSet()


class Record:
    """The holds of one module's parameters, by name.

    A parameter's own hold is the truth. The record is for when it has lost it: after a copy, a
    cast that swaps tensors, `assign=True` or `fully_shard`.
    """

    def __init__(self, parameters: dict[str, Any]) -> None:
        # The module's table and not the module, which would be a reference cycle.
        self.parameters = parameters
        self.holds: dict[str, Hold] = {}
        self.module_is_called = False
        _live_records.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.reconnect()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling is a first use. The import is late because those hooks need this file.
        from maskgrad.core.attach import install_global_hooks

        install_global_hooks()
        self.__dict__.update(state)
        _live_records.add(self)
        self.reconnect()

    def reconnect(self) -> list[tuple[Tensor, Hold]]:
        """Give each current parameter its hold, and return the pairs."""
        pairs: list[tuple[Tensor, Hold]] = []
        for name, hold in list(self.holds.items()):
            parameter = self.parameters.get(name)
            if not isinstance(parameter, nn.Parameter):
                continue
            current = hold_of(parameter)
            if current is not hold:
                if _torch.in_functional_call():
                    continue
                current = self.holds[name] = current or hand_over(hold, parameter)
            pairs.append((parameter, current))
        return pairs

    def sweep(self) -> None:
        with _torch.outside_transforms():
            for parameter, hold in self.reconnect():
                check_replicas(parameter, hold.name, list(hold.sieves.values()))
                shard = _torch.shard_behind(parameter)
                if shard is None:
                    hold.sweep(parameter, thorough=True)
                else:
                    (hold_of(shard) or hold).sweep_gathered(parameter, shard)

    def before_load(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Cut pruned elements from a copy, since `assign=True` keeps the caller's memory."""
        self.reconnect()
        for name, hold in self.holds.items():
            source = state_dict.get(prefix + name)
            if "pruned" not in hold.sieves or not isinstance(source, Tensor):
                continue
            if source.shape != hold.shape or not _torch.has_values(local(source)):
                continue
            if is_sharded(source):
                sieve = hold.sieve_for("pruned", source)
            else:
                sieve = hold.sieves["pruned"].to(source.device)
            if count := count_stopped(local(source), sieve):
                warn_of_discarded(prefix + name, count)
                source = state_dict[prefix + name] = source.detach().clone()
                bits.sift_(local(source), sieve)


def hand_over(hold: Hold, parameter: Tensor) -> Hold:
    """Anchor the masks of `hold` to the parameter that has replaced its own."""
    # FSDP2 alternates between two tensors that stand for one parameter, so those share a hold.
    if not (hold.sharded or is_sharded(parameter)):
        hold = copy.copy(hold)
    anchor(parameter, hold)
    return hold


def record_of(module: nn.Module) -> Record | None:
    return module.__dict__.get(_RECORD)


def reconnect_all() -> None:
    for record in list(_live_records):
        record.reconnect()


def remember(module: nn.Module, name: str, hold: Hold) -> None:
    record = record_of(module)
    if record is None:
        _torch.make_compiled_code_notice_hooks(module)
        record = module.__dict__[_RECORD] = Record(_torch.own_parameters(module))
        _torch.set_module_hooks(
            module,
            before_forward=before_forward,
            before_state_dict=sweep_module,
            before_load=record.before_load,
            after_load=sweep_module,
        )
    record.holds[name] = hold


def forget(module: nn.Module, name: str) -> None:
    record = record_of(module)
    if record is None:
        return
    record.holds.pop(name, None)
    if not record.holds:
        del module.__dict__[_RECORD]
        _torch.set_module_hooks(
            module, before_forward=None, before_state_dict=None, before_load=None, after_load=None
        )


def watch_children(root: nn.Module) -> None:
    """Hook each module under `root` that may read a masked child's weight without calling it."""
    for module in root.modules():
        if record_of(module) is None and _torch.has_forward(module):
            calls_all = type(module).forward is nn.Sequential.forward
            needed = not calls_all and any(_records_of_children(module))
            _torch.set_module_hooks(module, before_forward=before_forward if needed else None)


def before_forward(module: nn.Module, arguments: Any) -> None:
    """Pickles name this function."""
    if torch.compiler.is_dynamo_compiling():
        _torch.run_before_compiled_calls(_prepare, module)
    elif not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        _prepare(module)


def sweep_module(module: nn.Module, *_: Any) -> None:
    """Pickles name this function."""
    if record := record_of(module):
        record.sweep()


def _prepare(module: nn.Module) -> None:
    if record := record_of(module):
        record.module_is_called = True
        for name in [name for name in record.holds if record.parameters.get(name) is None]:
            _drop_departed(module, name, record.holds[name])
        record.sweep()
    for child_record in _records_of_children(module):
        if not child_record.module_is_called:
            child_record.sweep()


def _records_of_children(module: nn.Module) -> Iterator[Record]:
    for child in _torch.own_children(module).values():
        if child is not None:
            if record := record_of(child):
                yield record
            if not _torch.has_forward(child):
                yield from _records_of_children(child)


def _drop_departed(module: nn.Module, name: str, hold: Hold) -> None:
    """Forget a parameter that was removed or renamed; refuse one that is computed from others."""
    renamed = any(hold_of(parameter) is hold for parameter in module.parameters())
    if hold.sieves and not renamed and getattr(module, name, None) is not None:
        raise MaskError(
            f"{hold.name}: is masked, but is now computed from other parameters, which the masks "
            "cannot follow. Drop them with mg.bake(module) and mask those parameters."
        )
    forget(module, name)
