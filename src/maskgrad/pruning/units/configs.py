"""Finding the config of transformers or diffusers that builds a shrunk model.

The rule is that each entry is scaled by the factor by which the tensors that depend on it shrank.
What depends on an entry is seen by building the model on the meta device with that entry doubled.
"""

import copy
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from maskgrad.core.running import fork_rng
from maskgrad.core.selection import unwrapped
from maskgrad.pruning.units.graph import parents_of

# A config as plain data, which may be nested, and the keys that lead to one of its numbers.
Values: TypeAlias = dict[str, Any]
Entry: TypeAlias = tuple[str | int, ...]
# A number of a model: the name of a tensor with one of its axes, or of an attribute with None.
Measure: TypeAlias = tuple[str, int | None]

# Names of entries. The first are never sizes of units, and passing over them saves time.
_NO_SIZE = re.compile(
    r"^_|_ids?$|layers?$|depths?$|position|vocab|label|image|patch|kernel|stride|window|length|"
    r"theta|bucket|rate$|steps|dilation|padding|rope|distance|layers_per"
)
_RATIO = re.compile(r"(?<!drop_)(ratios?|multiplier|expansion\w*)$")
_HEAD_COUNT = re.compile(r"heads?$")
_DEPTH = re.compile(r"layer|depth|block")
_LONGEST_LIST = 16
_found: dict[tuple[type, str], dict[Entry, dict[Measure, float]]] = {}


def has_config(module: nn.Module) -> bool:
    """Whether this is a model of transformers or diffusers."""
    return _is_transformers(module) or isinstance(
        module, getattr(sys.modules.get("diffusers.configuration_utils"), "ConfigMixin", ())
    )


def models_in(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost models of transformers or diffusers in `model`, by name."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if has_config(module) and not found.keys() & {"", *parents_of(path)}:
            found[path] = module
    return found


def _is_transformers(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def values_of(model: Any) -> Values:
    """The model's config as plain data."""
    if _is_transformers(model):
        return dict(model.config.to_dict())
    return {key: value for key, value in model.config.items() if key != "_use_default_values"}


def build(model: Any, values: Values, with_buffers: bool = False) -> nn.Module | None:
    """Build a model of the same class without weights, or return None if the config is refused."""
    place: AbstractContextManager[object] = (
        _WithoutWeights() if with_buffers else torch.device("meta")
    )
    try:
        with fork_rng([]), warnings.catch_warnings(), place:
            warnings.simplefilter("ignore")
            if _is_transformers(model):
                return type(model)(type(model.config).from_dict(copy.deepcopy(values)))
            return type(model).from_config(copy.deepcopy(values))
    except Exception:  # Configs and models check their values, and raise what they like.
        return None


class _WithoutWeights(TorchFunctionMode):
    """Layers make their weights with `torch.empty`. Buffers are computed, and keep their values."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        on_meta = {"device": "meta"} if function is torch.empty else {}
        return function(*arguments, **(keywords or {}) | on_meta)


def plain_name(name: str) -> str:
    """The name that a tensor or module has without PEFT's and torch's wrappers."""
    return re.sub(r"\.(base_layer|original_module)\b", "", unwrapped(name))


def measures_of(model: nn.Module) -> dict[Measure, float]:
    """The sizes of the model's tensors, and the numbers and flags that its modules hold."""
    found: dict[Measure, float] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = plain_name(f"{path}.".lstrip("."))
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for key, tensor in own:
            found |= {(prefix + key, axis): size for axis, size in enumerate(tensor.shape)}
        numbers = [(key, n) for key, n in vars(module).items() if type(n) in (int, float, bool)]
        found |= {(prefix + k, None): n for k, n in numbers if k[0] != "_" and k != "training"}
    return found


def spelled_out(model: nn.Module, values: Values) -> Values:
    """Write down the sizes that default to a share of the hidden size, if they have effect."""

    def fill(table: Values) -> Values:
        table = {key: fill(v) if isinstance(v, dict) else v for key, v in table.items()}
        width, heads = table.get("hidden_size"), table.get("num_attention_heads")
        if type(width) is type(heads) is int and table.get("head_dim") is None:
            table["head_dim"] = width // heads
        if table.get("n_inner", 0) is None and type(table.get("n_embd")) is int:
            table["n_inner"] = 4 * table["n_embd"]
        return table

    full, plain = fill(values), build(model, values)
    twin = build(model, full) if full != values else None
    if plain is None or twin is None or measures_of(twin) != measures_of(plain):
        return values
    given = dict(_entries(values))
    for entry in dict(_entries(full)).keys() - given.keys() - dependence(model, full).keys():
        value_at(full, entry[:-1]).pop(entry[-1])
    return full


def dependence(model: nn.Module, values: Values) -> dict[Entry, dict[Measure, float]]:
    """For each entry, the measures that depend on it, with the power to which they do."""
    key = type(model), repr(values)
    if key not in _found:
        if len(_found) > 16:
            _found.clear()
        twin = build(model, values)
        base = measures_of(twin) if twin is not None else {}
        entries = [entry for entry, value in _entries(values) if base and _is_size(entry, value)]
        found = {entry: _powers(model, values, entry, base) for entry in entries}
        _found[key] = {entry: powers for entry, powers in found.items() if powers}
    return _found[key]


def _powers(
    model: nn.Module, values: Values, entry: Entry, base: dict[Measure, float]
) -> dict[Measure, float]:
    old = value_at(values, entry)
    for new in (old * 2, old // 2 if type(old) is int else old / 2):
        twin = build(model, _replaced(values, {entry: new})) if new else None
        if twin is not None:
            found = measures_of(twin)
            return {
                measure: math.log(found[measure] / size, new / old)
                for measure, size in base.items()
                if found.get(measure, size) != size and found[measure] * size > 0
            }
    return {}


def scaled(model: nn.Module, values: Values, wanted: Mapping[Measure, float]) -> Values:
    """Scale the entries so that the model gets the `wanted` measures, as nearly as they can."""
    powers, twin = dependence(model, values), build(model, values)
    if not powers or twin is None:
        return values
    equations = set()
    for measure, size in measures_of(twin).items():
        row = tuple(round(each.get(measure, 0.0), 6) for each in powers.values())
        target = wanted.get(measure, 0)
        # An attribute that did not change may be stale, unless it is a quotient like a head's size.
        is_known = measure[1] is not None or target != size or min(row) < 0 < max(row)
        # A sum, such as the width of a fused projection, follows no power. Its terms do.
        if any(row) and is_known and target * size > 0 and all(2 * p % 1 == 0 for p in row):
            equations.add((*row, math.log(target / size)))
    if not equations:
        return values
    system = torch.tensor(sorted(equations), dtype=torch.float64, device="cpu")
    # Where either the number of heads or their size could explain it, the number does.
    ease = system.new_tensor([1e4 if _HEAD_COUNT.search(_name(entry)) else 1 for entry in powers])
    factors = (torch.linalg.pinv(system[:, :-1] * ease) @ system[:, -1] * ease).exp().tolist()
    changes = {}
    for entry, factor in zip(powers, factors, strict=True):
        if abs(factor - 1) > 1e-6:
            old = value_at(values, entry)
            # Models round a product with a ratio down.
            changes[entry] = (
                round(old * factor) if type(old) is int else round(old * factor + 1e-6, 7)
            )
    return _replaced(values, changes)


def with_fewer_blocks(model: nn.Module, values: Values, path: str, places: list[int]) -> Values:
    """Set the entry that gives the length of this list of blocks, and cut the lists beside it."""

    def length(candidate: Values) -> int:
        twin = build(model, candidate)
        blocks = None if twin is None else dict(twin.named_modules()).get(path)
        return 0 if blocks is None else len(list(blocks.children()))

    before = length(values)
    for entry, value in _entries(values) if before != len(places) else ():
        if value == before and _DEPTH.search(_name(entry)):
            changes: dict[Entry, object] = {entry: len(places)}
            table = value_at(values, entry[:-1])
            for key, items in table.items() if isinstance(table, dict) else ():
                if isinstance(items, list | tuple) and len(items) == before and "layer" in key:
                    changes[(*entry[:-1], key)] = [items[place] for place in places]
            if length(candidate := _replaced(values, changes)) == len(places):
                return candidate
    return values


def config_attributes(model: Any, values: Values) -> dict[tuple[nn.Module, str], object]:
    """The attributes that give the model this config. Other models may share the present one."""
    if not _is_transformers(model):
        return {(model, "_internal_dict"): type(model.config)(values)}
    # A part of the model may have an altered copy, as T5's decoder has. Building shows how it goes.
    before, after = (_configs_in(build(model, each)) for each in (values_of(model), values))
    copies: dict[int, object] = {}
    found, done = {}, set()
    for path, module in model.named_modules():
        if (name := plain_name(path)) in before and name in after and "config" in vars(module):
            config = found[module, "config"] = copy.deepcopy(module.config, copies)
            if id(config) not in done:
                done.add(id(config))
                _assign(config, before[name].to_dict(), after[name].to_dict())
    return found


def _configs_in(model: nn.Module | None) -> dict[str, Any]:
    modules = () if model is None else model.named_modules()
    return {path: m.config for path, m in modules if hasattr(vars(m).get("config"), "to_dict")}


def _assign(config: object, old: Values, new: Values) -> None:
    for key, value in new.items():
        if value != old.get(key):
            if hasattr(part := getattr(config, key, None), "to_dict"):
                _assign(part, old[key], value)
            else:
                setattr(config, key, value)


def _entries(values: object, at: Entry = ()) -> Iterator[tuple[Entry, float]]:
    if isinstance(values, dict):
        for key, value in values.items():
            if isinstance(key, str) and key != "label2id":
                yield from _entries(value, (*at, key))
    elif isinstance(values, list | tuple) and len(values) <= _LONGEST_LIST:
        for place, value in enumerate(values):
            yield from _entries(value, (*at, place))
    elif isinstance(values, int | float) and not isinstance(values, bool) and values > 0:
        yield at, values


def _is_size(entry: Entry, value: float) -> bool:
    name = _name(entry)
    return bool(_RATIO.search(name)) if isinstance(value, float) else not _NO_SIZE.search(name)


def _name(entry: Entry) -> str:
    return next(key for key in reversed(entry) if isinstance(key, str))


def value_at(values: Values, entry: Entry) -> Any:
    """Look up an entry in nested values."""
    found: Any = values
    for key in entry:
        found = found[key]
    return found


def _replaced(values: Any, changes: Mapping[Entry, object]) -> Any:
    """Copy the nested values, with other ones at these entries."""
    if () in changes:
        return changes[()]
    result: Any = dict(values) if isinstance(values, dict) else list(values)
    for key in {entry[0] for entry in changes}:
        inner = {entry[1:]: value for entry, value in changes.items() if entry[0] == key}
        result[key] = _replaced(values[key], inner)
    return tuple(result) if isinstance(values, tuple) else result
