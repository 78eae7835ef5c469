"""Finding the parameters that names, patterns and bare selections mean."""

import difflib
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskgrad import _torch
from maskgrad.core.protocol import SparseModule
from maskgrad.core.slots import Slot, slots_of
from maskgrad.core.stages import helper_modules
from maskgrad.errors import MaskError

_WRAPPER_CHILDREN = ("module", "_orig_mod", "_checkpoint_wrapped_module")
_WEIGHTED_LAYERS = (
    nn.Linear,
    nn.Bilinear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
)


class Match(NamedTuple):
    """What the user gave for a parameter, and the key it came under: None for a bare selection."""

    key: str | None
    given: Any


def match(target: Any, given: Any) -> dict[Slot, list[Match]]:
    """The parameters that `given` names, in model order.

    A parameter has several matches if keys of equal rank name it; the caller checks they agree.
    """
    slots = slots_of(target)
    if isinstance(target, Tensor):
        if isinstance(given, Mapping):
            raise MaskError("tensor: got a dict, which needs a module as the target.")
        found = {slots[0]: [Match(None, given)]}
    elif isinstance(given, Mapping):
        found = _match_keys(target, slots, given)
    else:
        found = {_own_weight(target, slots): [Match(None, given)]}
    for slot in found:
        slot.check_maskable()
    return found


def choose(model: nn.Module, params: str | Iterable[str] | None) -> list[Slot]:
    """The parameters that `params=` names: by default, the weights that connect units."""
    if params is not None:
        if not isinstance(params, Iterable):
            raise MaskError(f"params: got {params!r}, expected names or patterns.")
        keys = [params] if isinstance(params, str) else list(params)
        return list(match(model, dict.fromkeys(keys)))
    helpers = helper_modules(model)
    for path, module in model.named_modules():
        if _is_weighted_layer(module):
            for name, originals in _computed_weights(module, path).items():
                if "weight" in name.rpartition(".")[2]:
                    raise _computed_weight_error(name, originals)
    slots = [
        slot
        for slot in slots_of(model)
        if slot.is_maskable
        and any(
            _is_weighted_layer(module)
            and module not in helpers
            and (slot.layout is not None or "weight" in name)
            and "bias" not in name
            for module, name in slot.owners
        )
    ]
    if not slots:
        raise MaskError(
            f"{type(model).__name__} has no linear, convolution, recurrent or attention weights. "
            "Name its parameters with params=."
        )
    for slot in slots:
        slot.check_maskable()
    return slots


def unwrapped(name: str) -> str:
    """`name` without the parts that DDP, `torch.compile` and similar wrappers add."""
    *path, last = name.split(".")
    return ".".join([part for part in path if part not in _WRAPPER_CHILDREN] + [last])


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is the `Conv1D` of transformers: a Linear whose weight is (inputs, outputs)."""
    return any(
        base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        for base in type(module).__mro__
    )


def _is_weighted_layer(module: nn.Module) -> bool:
    if isinstance(module, SparseModule):
        return hasattr(module, "in_features")
    return isinstance(module, _WEIGHTED_LAYERS) or is_transposed_linear(module)


def _match_keys(
    model: nn.Module, slots: list[Slot], given: Mapping[Any, Any]
) -> dict[Slot, list[Match]]:
    by_name = {alias: slot for slot in slots for alias in slot.aliases}
    by_unwrapped: dict[str, set[Slot]] = {}
    for alias, slot in by_name.items():
        by_unwrapped.setdefault(unwrapped(alias), set()).add(slot)
    computed = {
        name: originals
        for path, module in model.named_modules()
        for name, originals in _computed_weights(module, path).items()
    }
    exact: dict[Slot, list[Match]] = {}
    patterned: dict[Slot, list[Match]] = {}
    for key, value in given.items():
        if not isinstance(key, str):
            raise MaskError(f"Got a key of type {type(key).__name__}, expected a name or pattern.")
        named = {by_name[key]} if key in by_name else by_unwrapped.get(unwrapped(key), set())
        if len(named) > 1:
            names = ", ".join(sorted(slot.name for slot in named))
            raise MaskError(f"{key!r} could mean any of {names}. Give the full name.")
        # Where the model has a child called `module`, that part narrows the pattern and must stay.
        pattern = key if named or any(_fits(alias, key) for alias in by_name) else unwrapped(key)
        matched = named or {
            slot for alias, slot in by_name.items() if slot.is_maskable and _fits(alias, pattern)
        }
        for name, originals in computed.items():
            if not named and _fits(name, pattern) and not any(_fits(o, pattern) for o in originals):
                raise _computed_weight_error(name, originals)
        if not matched:
            raise MaskError(f"{key!r} matches no parameter. {_near_names(key, list(by_name))}")
        for slot in matched:
            (exact if named else patterned).setdefault(slot, []).append(Match(key, value))
    found = patterned | exact
    return {slot: found[slot] for slot in slots if slot in found}


def _fits(name: str, pattern: str) -> bool:
    alone = unwrapped(name)
    return (
        fnmatch.fnmatchcase(name, pattern)
        or fnmatch.fnmatchcase(alone, pattern)
        or (pattern.startswith("*.") and fnmatch.fnmatchcase(alone, pattern[2:]))
    )


def _near_names(key: str, names: list[str]) -> str:
    inside = [name for name in names if name.startswith(f"{key}.")]
    near = inside[:5] or difflib.get_close_matches(key, names, n=5, cutoff=0.3) or names[:5]
    return f"Near names: {', '.join(near)}." if near else "The module has no parameters."


def _computed_weights(module: nn.Module, path: str) -> dict[str, list[str]]:
    """Weights of this module that torch's own tools compute, with the parameters behind each."""
    prefix = f"{path}." if path else ""
    found = {}
    if parametrize.is_parametrized(module):
        for name, chain in _torch.own_children(module)["parametrizations"].items():
            originals = chain.named_parameters(f"{prefix}parametrizations.{name}", recurse=False)
            found[prefix + name] = [original for original, _ in originals]
    for original in _torch.own_parameters(module):
        name, _, ending = original.rpartition("_")
        if ending in ("orig", "g", "v") and isinstance(module.__dict__.get(name), Tensor):
            found.setdefault(prefix + name, []).append(prefix + original)
    return found


def _computed_weight_error(name: str, originals: list[str]) -> MaskError:
    return MaskError(
        f"{name}: is computed from {', '.join(originals)}, so it has no elements of its own to "
        "mask. Name those instead, or remove the parametrization."
    )


def _own_weight(target: nn.Module, slots: list[Slot]) -> Slot:
    for path, module in target.named_modules():
        for name, originals in _computed_weights(module, path).items():
            if unwrapped(name) == "weight":
                raise _computed_weight_error(name, originals)
    helpers = helper_modules(target)
    names = {
        unwrapped(alias): slot
        for slot in slots
        for alias in slot.aliases
        if slot.owners[0][0] not in helpers
    }
    if "weight" in names and not any("." in name for name in names):
        return names["weight"]
    reason = "its children have parameters too" if "weight" in names else "it has none"
    example = next((name for name in names if "weight" in name), next(iter(names), "weight"))
    raise MaskError(
        f"A bare selection means the own weight of this {type(target).__name__}, but {reason}. "
        f"Pass a dict, such as {{{example!r}: selection}}."
    )
