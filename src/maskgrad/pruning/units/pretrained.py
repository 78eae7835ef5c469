"""Gives a shrunk model a config that builds it, or else makes its `save_pretrained` raise."""

import re
from collections.abc import Collection
from contextlib import nullcontext
from functools import partial

from torch import nn

from maskgrad.core.running import ExampleInputs
from maskgrad.errors import MaskError
from maskgrad.pruning.units import configs
from maskgrad.pruning.units.comparing import problem_with, run, tolerance_of
from maskgrad.pruning.units.replacements import RemovedBranch
from maskgrad.pruning.units.resizing import ABSENT, KEPT_BLOCKS, SHRUNK, Place, Resize, trying
from maskgrad.pruning.units.skipping import active_skip, skip_of

_DROPOUT = re.compile(r"^p$|drop")


def fit_configs(
    model: nn.Module,
    change: Resize,
    example: ExampleInputs | None = None,
    refused: Collection[nn.Module] = (),
) -> bool:
    """Add new configs to the change, and refusals where there are none. Returns whether all fit.

    Args:
        example: Shows whether a model that is built from the config computes the same.
        refused: Models for which that was found not to be so.
    """
    savers = [module for module in model.modules() if hasattr(type(module), "save_pretrained")]
    if not savers:
        return True
    touched = {*(module for module, _ in change.tensors), *change.children}
    fit_depth(model, change)
    added: dict[Place, object] = {}
    fits: dict[nn.Module, bool] = {}
    with trying(model, change):
        for saver in savers:
            if saver in fits or touched.isdisjoint(saver.modules()):
                continue
            fits[saver] = False
            if configs.has_config(saver):
                full = None if saver in refused else _attributes_for(saver, change)
                if full is not None and _computes_the_same(model, example, full):
                    added |= full
                    fits[saver] = True
                fits |= dict.fromkeys(saver.modules(), fits[saver])
        for saver in savers:
            is_fit = fits.get(saver, not is_refused(saver))
            added[saver, "save_pretrained"] = _save_override(saver) if is_fit else _refuse
    change.attributes |= added
    return all(is_fit for saver, is_fit in fits.items() if configs.has_config(saver))


def fit_depth(model: nn.Module, change: Resize) -> bool:
    """Add configs with the new depth to the change, since `forward` reads that from the config.

    Returns False if a config describes each layer, and could not be made to match.
    """
    places, fits = _kept_places(change), True
    added: dict[Place, object] = {}
    with trying(model, change) if places else nullcontext():
        for module in configs.models_in(model).values() if places else ():
            old, new = configs.values_of(module), _with_new_depth(module, places)
            if new is None:
                fits &= "layer_types" not in repr(old)
            elif new != old:
                added |= configs.config_attributes(module, new)
    change.attributes |= added
    return fits


def is_refused(module: nn.Module) -> bool:
    """Whether the module's `save_pretrained` raises because no config builds it."""
    return vars(module).get("save_pretrained") is _refuse


def guard_masked_models(model: nn.Module) -> None:
    """Have `save_pretrained` raise for as long as a norm, router or block skips something."""
    for module in model.modules():
        can_save = hasattr(type(module), "save_pretrained") and not is_refused(module)
        if can_save and (guard := _save_override(module)) is not ABSENT:
            vars(module)["save_pretrained"] = guard


def _save_override(model: nn.Module) -> object:
    return partial(_save_unless_skipping, model) if any(map(skip_of, model.modules())) else ABSENT


def _refuse(*arguments: object, **keywords: object) -> None:
    raise MaskError(
        "save_pretrained: no config builds this shrunk model, so from_pretrained could not read "
        "it. Use mg.save, and mg.load into a full-size model; or select the units with "
        "uniform=True. Merge a PEFT adapter first."
    )


def _save_unless_skipping(model: nn.Module, *arguments: object, **keywords: object) -> object:
    if any(map(active_skip, model.modules())):
        raise MaskError(
            "save_pretrained: this model's norms, routers or blocks skip pruned units, and after "
            "from_pretrained they would not. Call mg.shrink first, or use mg.save."
        )
    return type(model).save_pretrained(model, *arguments, **keywords)  # type: ignore[attr-defined]


def _kept_places(change: Resize) -> dict[nn.Module, list[int]]:
    """For each list that loses blocks, the present places of those that stay."""
    found = {}
    for (blocks, key), kept in change.attributes.items():
        if key == KEPT_BLOCKS and isinstance(kept, list):
            present = vars(blocks).get(key)
            found[blocks] = [present.index(place) for place in kept] if present else kept
    return found


def _with_new_depth(model: nn.Module, places: dict[nn.Module, list[int]]) -> configs.Values | None:
    values = configs.values_of(model)
    for path, module in model.named_modules():
        if module in places:
            name = configs.plain_name(path)
            values = configs.with_fewer_blocks(model, values, name, places[module])
    twin = configs.build(model, values)
    return None if twin is None or _lengths(twin).items() - _lengths(model).items() else values


def _lengths(model: nn.Module) -> dict[str, int]:
    return {
        configs.plain_name(path): len(module)
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    }


def _attributes_for(model: nn.Module, change: Resize) -> dict[Place, object] | None:
    """Find the config that builds the present model, and the numbers that it gives its modules."""
    if any(isinstance(module, RemovedBranch) for module in model.modules()):
        return None
    now, values = configs.measures_of(model), configs.values_of(model)
    new_values = configs.scaled(model, configs.spelled_out(model, values), now)
    old_twin, twin = configs.build(model, values), configs.build(model, new_values)
    if old_twin is None or twin is None or _lengths(twin).items() - _lengths(model).items():
        return None
    old, built = configs.measures_of(old_twin), configs.measures_of(twin)
    shapes = {measure: size for measure, size in built.items() if measure[1] is not None}
    # Other sizes may also add or drop a layer, such as the projection of a shortcut.
    if shapes.keys() != {measure for measure in old if measure[1] is not None}:
        return None
    if any(now.get(measure, size) != size for measure, size in shapes.items()):
        return None
    if not _has_same_buffers(model, values, new_values):
        return None
    try:
        attributes = configs.config_attributes(model, new_values)
    except Exception:  # The config checks each value that is set.
        return None
    for path, module in model.named_modules():
        prefix, shrunk = configs.plain_name(f"{path}.".lstrip(".")), vars(module).get(SHRUNK, ())
        for key in vars(module):
            measure = prefix + key, None
            if measure in now and built.get(measure, now[measure]) != now[measure]:
                # A number that differs for none of these reasons was set by the user.
                is_cut = key in shrunk or (module, key) in change.attributes
                by_place = _has_moved(model, path) and not _DROPOUT.search(key)
                if is_cut or by_place or built[measure] != old.get(measure):
                    attributes[module, key] = built[measure]
    return attributes


def _has_moved(model: nn.Module, path: str) -> bool:
    """Whether the module is in a list that lost blocks. Its place may decide how it is built."""
    steps = path.split(".")
    outer = [model.get_submodule(".".join(steps[:end])) for end in range(len(steps))]
    return any(KEPT_BLOCKS in vars(module) for module in outer)


def _has_same_buffers(model: nn.Module, old: configs.Values, new: configs.Values) -> bool:
    """`from_pretrained` computes the buffers that are not saved, such as a table of positions."""
    saved = model.state_dict().keys()
    present = {configs.plain_name(n): b for n, b in model.named_buffers() if n not in saved}
    if not present or old == new:
        return True
    before, after = (configs.build(model, values, with_buffers=True) for values in (old, new))
    if before is None or after is None:
        return False
    earlier = dict(before.named_buffers())
    return all(
        buffer.equal(earlier[name]) or buffer.to(present[name]).equal(present[name])
        for name, buffer in after.named_buffers()
        if name in present and name in earlier and not buffer.is_meta
    )


def _computes_the_same(
    model: nn.Module, example: ExampleInputs | None, attributes: dict[Place, object]
) -> bool:
    if example is None:
        return True
    expected = run(model, example)
    # The tensors are the same, so this allows only for kernels that are not deterministic.
    on_cpu = all(output.is_cpu for output in expected)
    tolerance = 1e-6 if on_cpu else 8 * tolerance_of(model, expected) ** 2
    return not problem_with(model, example, Resize(attributes=attributes), expected, tolerance)
