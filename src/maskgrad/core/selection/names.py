"""Finding the parameters that names, patterns and bare selections mean."""

import difflib
import fnmatch
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, cast

from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskgrad import _torch
from maskgrad.core.selection.parameters import ParamRef, helper_modules, param_refs
from maskgrad.errors import MaskError, listed, warn
from maskgrad.layer_types import connects_units, weight_type

Params: TypeAlias = str | Iterable[str] | None

_WRAPPER_CHILDREN = ("module", "_orig_mod", "_checkpoint_wrapped_module")
_NO_WEIGHTS = ("norm", "embed", "bias")


class Match(NamedTuple):
    """What the user gave for a parameter, and the key it came under: None for a bare selection."""

    key: str | None
    given: object


def match(target: Tensor | nn.Module, given: object) -> dict[ParamRef, list[Match]]:
    """The parameters that `given` names, in model order.

    A parameter has several matches if keys of equal rank name it; the caller checks they agree.
    """
    refs = param_refs(target)
    if isinstance(target, Tensor):
        if isinstance(given, Mapping):
            raise MaskError("tensor: got a dict, which needs a module as the target.")
        found = {refs[0]: [Match(None, given)]}
    elif isinstance(given, Mapping):
        found = _match_keys(target, refs, given)
    else:
        found = {_own_weight(target, refs): [Match(None, given)]}
    for ref in found:
        ref.check_maskable()
    return found


def choose_params(model: nn.Module, params: Params, exclude: Params = None) -> list[ParamRef]:
    """The parameters that `params=` names, without those that `exclude=` names.

    By default they are the weights that connect units, by the table of layer types.
    """
    left_out = set()
    # It is read twice, and may be an iterator.
    exclude = None if exclude is None else cast(list[str], list(_keys(exclude, "exclude")))
    if exclude is not None:
        named = _match_keys(model, param_refs(model), _keys(exclude, "exclude"), excluding=True)
        left_out = {id(ref.parameter) for ref in named}
    if params is None:
        refs = _default_params(model, exclude)
        _warn_of_unknown(model, left_out)
    else:
        refs = list(_match_keys(model, param_refs(model), _keys(params, "params")))
    chosen = [ref for ref in refs if id(ref.parameter) not in left_out]
    if refs and not chosen:
        raise MaskError(f"exclude: got {exclude!r}, which leaves no parameter. Exclude fewer.")
    for ref in chosen:
        ref.check_maskable()
    return chosen


def _keys(given: object, argument: str) -> dict[object, object]:
    if not isinstance(given, Iterable):
        raise MaskError(f"{argument}: got {given!r}, expected names or patterns.")
    return dict.fromkeys([given] if isinstance(given, str) else given)


def _default_params(model: nn.Module, exclude: Params) -> list[ParamRef]:
    helpers = helper_modules(model)
    refs = [
        ref
        for ref in param_refs(model)
        if ref.is_maskable
        and any(
            connects_units(type(module), name)
            and module not in helpers
            and name not in _originals(module)
            for module, name in ref.readers
        )
    ]
    computed = {
        name: originals
        for path, module in model.named_modules()
        for name, originals in _computed_weights(module, path).items()
        if connects_units(type(module), name.rpartition(".")[2])
    }
    if not refs and computed:
        raise _computed_weight_error(*next(iter(computed.items())))
    if not refs:
        raise MaskError(
            f"{type(model).__name__} has no linear, convolution, recurrent or attention weights. "
            "Name its parameters with params=, or declare them with mg.register_layer."
        )
    keys = [str(key) for key in _keys(exclude or (), "exclude")]
    if skipped := [name for name in computed if not any(_fits(name, key) for key in keys)]:
        warn(
            f"{listed(skipped)}: left out, because a parametrization or a norm computes it from "
            "other parameters. Name those with params=, or name this one with exclude=."
        )
    return refs


def _warn_of_unknown(model: nn.Module, excluded: set[int]) -> None:
    helpers = helper_modules(model)
    sizes = {
        ref: math.prod(ref.shape)
        for ref in param_refs(model)
        if not nn.parameter.is_lazy(ref.parameter) and ref.owners[0][0] not in helpers
    }
    unknown = [ref for ref in sizes if id(ref.parameter) not in excluded and not _is_known(ref)]
    share = sum(sizes[ref] for ref in unknown) / max(sum(sizes.values()), 1)
    if share > 0.1:
        names = [ref.name for ref in sorted(unknown, key=lambda ref: -sizes[ref])]
        warn(
            f"{listed(names)}: left out, with {share:.0%} of the model's elements, because no "
            "known type of layer has such a weight. Declare them with mg.register_layer, or name "
            "them with params= or exclude=."
        )


def _is_known(ref: ParamRef) -> bool:
    """Whether it is in the table of layer types, or is a bias, a norm or an embedding."""
    # Models bring their own classes of norms and embeddings, so only names can tell.
    return len(ref.mask_shape) < 2 or any(
        weight_type(type(module), name)
        or isinstance(module, parametrize.ParametrizationList)
        or any(word in f"{type(module).__name__} {name}".lower() for word in _NO_WEIGHTS)
        for module, name in ref.readers
    )


def _originals(module: nn.Module) -> list[str]:
    return [name for names in _computed_weights(module, "").values() for name in names]


def unwrapped(name: str) -> str:
    """`name` without the parts that DDP, `torch.compile` and similar wrappers add."""
    *path, last = name.split(".")
    return ".".join([part for part in path if part not in _WRAPPER_CHILDREN] + [last])


def _match_keys(
    model: nn.Module,
    refs: list[ParamRef],
    given: Mapping[object, object],
    *,
    excluding: bool = False,
) -> dict[ParamRef, list[Match]]:
    by_name = {alias: ref for ref in refs for alias in ref.aliases}
    by_unwrapped: dict[str, set[ParamRef]] = {}
    for alias, ref in by_name.items():
        by_unwrapped.setdefault(unwrapped(alias), set()).add(ref)
    computed = {
        name: originals
        for path, module in model.named_modules()
        for name, originals in _computed_weights(module, path).items()
    }
    exact: dict[ParamRef, list[Match]] = {}
    patterned: dict[ParamRef, list[Match]] = {}
    for key, value in given.items():
        if not isinstance(key, str):
            raise MaskError(f"Got a key of type {type(key).__name__}, expected a name or pattern.")
        named = {by_name[key]} if key in by_name else by_unwrapped.get(unwrapped(key), set())
        if len(named) > 1:
            names = ", ".join(sorted(ref.name for ref in named))
            raise MaskError(f"{key!r} could mean any of {names}. Give the full name.")
        # Where the model has a child called `module`, that part narrows the pattern and must stay.
        pattern = key if named or any(_fits(alias, key) for alias in by_name) else unwrapped(key)
        matched = named or {
            ref for alias, ref in by_name.items() if ref.is_maskable and _fits(alias, pattern)
        }
        if excluding and not matched and any(_fits(name, pattern) for name in computed):
            continue
        for name, originals in computed.items():
            if (
                not (named or excluding)
                and _fits(name, pattern)
                and not any(_fits(o, pattern) for o in originals)
            ):
                raise _computed_weight_error(name, originals)
        if not matched:
            raise MaskError(f"{key!r} matches no parameter. {_near_names(key, list(by_name))}")
        for ref in matched:
            (exact if named else patterned).setdefault(ref, []).append(Match(key, value))
    found = patterned | exact
    return {ref: found[ref] for ref in refs if ref in found}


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
        for name, chain in module.get_submodule("parametrizations").named_children():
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


def _own_weight(target: nn.Module, refs: list[ParamRef]) -> ParamRef:
    for path, module in target.named_modules():
        for name, originals in _computed_weights(module, path).items():
            if unwrapped(name) == "weight":
                raise _computed_weight_error(name, originals)
    helpers = helper_modules(target)
    names = {
        unwrapped(alias): ref
        for ref in refs
        for alias in ref.aliases
        if ref.owners[0][0] not in helpers
    }
    if "weight" in names and not any("." in name for name in names):
        return names["weight"]
    reason = "its children have parameters too" if "weight" in names else "it has none"
    example = next((name for name in names if "weight" in name), next(iter(names), "weight"))
    raise MaskError(
        f"A bare selection means the own weight of this {type(target).__name__}, but {reason}. "
        f"Pass a dict, such as {{{example!r}: selection}}."
    )
