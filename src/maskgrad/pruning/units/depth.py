"""Residual branches that have no unit left, and blocks that have no branch left."""

from collections.abc import Iterable

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.pruning.units.graph import Connection, UnitGraph, parents_of
from maskgrad.pruning.units.replacements import RemovedBranch
from maskgrad.pruning.units.resizing import Resize, place_of


def empty_blocks(graph: UnitGraph, kept: Tensor) -> list[str]:
    """The names of the blocks in which no layer adds anything but a bias to the residual stream."""
    writers: dict[str, list[Connection]] = {p: [] for p, c in graph.calls.items() if c.is_block}
    for name, connection in graph.connections.items():
        for path in filter(writers.__contains__, parents_of(name)):
            if connection.outputs[0, 0] in graph.calls[path].labels:
                writers[path].append(connection)
    return [
        path
        for path, found in writers.items()
        if found and not any(kept[connection.inputs].any() for connection in found)
    ]


def removable_modules(model: nn.Module, graph: UnitGraph, live: Tensor) -> list[str]:
    """The names of the modules that can go whole, given the units that reach an output.

    These are blocks that return their input, parts of a branch that add a constant to the residual
    stream, and modules that only those read. One comes before the modules inside it.
    """
    emptied = {
        path
        for axis in graph.axes.values()
        if not live[axis.labels].any()
        for path in parents_of(axis.name)
    }
    blocks = {path for path in empty_blocks(graph, live) if graph.calls[path].is_identity}
    is_summed, constant, unread = graph.among(graph.summed), set(), set()
    for path in emptied.intersection(graph.calls):
        call = graph.calls[path]
        if not live[call.labels].any():
            unread.add(path)
        elif is_summed[call.labels].all() and not call.constants[live[call.labels]].isnan().any():
            constant.add(path)
    found = blocks | constant | unread if blocks or constant else set()
    return [path for path, _ in model.named_modules() if path in found]


def outermost(paths: Iterable[str]) -> list[str]:
    """Drop the names of modules that lie inside another one of `paths`."""
    known = dict.fromkeys(paths)
    return [path for path in known if not known.keys() & parents_of(path)]


def is_inside(name: str, paths: set[str]) -> bool:
    """Whether a tensor or attribute belongs to one of these modules."""
    return not paths.isdisjoint(parents_of(name))


def remove(
    model: nn.Module, graph: UnitGraph, kept: Tensor, paths: list[str], change: Resize
) -> None:
    """Add to the change that these modules go. Raises `ValueError` if a list would be empty."""
    gone: dict[nn.Module, set[str]] = {}
    for path in paths:
        parent, key = place_of(model, path)
        if graph.calls[path].is_identity:
            gone.setdefault(parent, set()).add(key)
        else:
            change.set_child(parent, key, _stand_in(model, graph, kept, path))
    for blocks, keys in gone.items():
        places = [n for n, key in enumerate(_torch.own_children(blocks)) if key not in keys]
        if not places:
            raise ValueError("Code that has a list of blocks often reads its first one.")
        change.keep_blocks(blocks, places)
    removed = {module for path in paths for module in model.get_submodule(path).modules()}
    change.tensors = {place: t for place, t in change.tensors.items() if place[0] not in removed}
    change.attributes = {
        place: v for place, v in change.attributes.items() if place[0] not in removed
    }
    change.sizes = [place for place in change.sizes if place[0] not in removed]


def _stand_in(model: nn.Module, graph: UnitGraph, kept: Tensor, path: str) -> RemovedBranch:
    call, module = graph.calls[path], model.get_submodule(path)
    constants, parameters = (
        call.constants[kept[call.labels]].nan_to_num(),
        list(module.parameters()),
    )
    bias = constants.to(parameters[0]) if constants.any() and parameters else None
    index = _place_in_cache(model, graph, path)
    stand_in = RemovedBranch(call.axis, len(constants), call.outputs, index, bias)
    return stand_in.requires_grad_(any(p.requires_grad for p in parameters)).train(module.training)


def _place_in_cache(model: nn.Module, graph: UnitGraph, path: str) -> int | None:
    """Find the `layer_idx` of a module's self-attention, which runs before cross-attention."""
    for name in graph.attention:
        index = getattr(model.get_submodule(name), "layer_idx", None)
        if type(index) is int and is_inside(f"{name}.", {path}):
            block = name.partition(f".{index}.")[0] + f".{index}."
            first = next((other for other in graph.attention if other.startswith(block)), name)
            return index if first == name else None
    return None
