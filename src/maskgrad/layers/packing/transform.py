"""How a packed weight takes part in its module: forward, casts, checkpoints and unpacking."""

from collections.abc import Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import (
    Forward,
    WeightTransform,
    is_placeholder,
    stored_parameter,
    with_dense_gradient,
)
from maskgrad.core.distributed import is_sharded, local, placed_like, whole
from maskgrad.core.masks import (
    MaskChange,
    MaskState,
    adopt_pattern,
    apply_changes,
    bounds_of,
    checked_sources,
    detach_masks,
    mask_state,
    retire,
    set_bounds,
    warn_of_discarded,
)
from maskgrad.core.selection import Owner, ParamRef, as_state_entry, storages_of
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layer_types import WeightType
from maskgrad.layers.packing.attention import stand_in
from maskgrad.layers.packing.pretrained import adapt_transformers
from maskgrad.layers.packing.shortcuts import SHORTCUTS
from maskgrad.layers.packing.weight import PackedWeight


class PackTransform(WeightTransform):
    """Spreads the values into the dense weight. Pickles name this class."""

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        dense = self.weight.read(*self._stored(owner), weight)
        return with_dense_gradient(owner[0], dense, self.weight.shape)

    def attach(self, owner: Owner) -> None:
        self.weight.attach(*self._stored(owner))
        adapt_transformers()

    def check_call(self, owner: Owner) -> None:
        if self.weight.pattern_in(*self._stored(owner)) is not self.weight.pattern:
            raise MaskError(
                f"{self.weight.name}: is packed, and functional_call got the pattern of a model "
                "with other masks. Give both models the same masks before mg.pack."
            )

    def before_sharding(self, owner: Owner) -> None:
        self.weight.make_base_a_parameter()

    def state_entry(self, ending: str) -> Tensor | None:
        if ending == "_positions":
            return self.weight.pattern.positions
        return torch.tensor(True, device="cpu") if self.weight.is_rewired else None

    def follow_move(self, owner: Owner) -> None:
        self.weight.follow_move(*self._stored(owner))

    def shortcut(self, entry: WeightType) -> Forward | None:
        # The packed values of a sparse layer are no matrix.
        return SHORTCUTS.get(entry.product) if len(self.weight.shape) > 1 else None

    def stand_in(self, owner: Owner, reader: FrameType) -> object:
        return stand_in(owner, reader)

    def stored_name(self, name: str) -> str:
        return f"{name}_values"

    def save(self, owner: Owner, state_dict: dict[str, object], key: str) -> None:
        state_dict[f"{key}_positions"] = as_state_entry(
            self.weight.pattern.positions, f"{key}_positions", self.weight.take_positions
        )
        if self.weight.is_rewired:
            # Only the key counts. A float survives code that averages a state_dict.
            state_dict[f"{key}_rewired"] = torch.ones((), device="cpu")
        if self.weight.has_frozen:
            state_dict[key] = self.weight.current(self._stored(owner), stored_parameter(*owner))

    def check_load(self, state_dict: dict[str, object], key: str) -> None:
        self._other_pattern(state_dict, key)
        shapes = {key: self.weight.shape, f"{key}_values": (len(self.weight.pattern),)}
        for name, shape in shapes.items():
            if name in state_dict and getattr(state_dict[name], "shape", None) != shape:
                got = getattr(state_dict[name], "shape", type(state_dict[name]).__name__)
                raise MaskError(
                    f"{name}: got {got} from the checkpoint, expected a tensor of shape {shape}. "
                    "Load it into the model it was saved from."
                )

    def _other_pattern(self, state_dict: dict[str, object], key: str) -> Pattern | None:
        """The checkpoint's pattern, if it differs. Raises unless the weight may take it."""
        packed, own = self.weight, self.weight.pattern.positions
        saved = state_dict.get(f"{key}_positions", own)
        if isinstance(saved, Tensor) and saved.shape == own.shape:
            if own.equal(saved.cpu()):
                return None
            may_move = packed.is_rewired or f"{key}_rewired" in state_dict
            if may_move and f"{key}_values" in state_dict:
                pattern = Pattern(saved, packed.pattern.shape, f"{key}_positions")
                if packed.can_take(pattern):
                    return pattern
        raise MaskError(
            f"{key}: the checkpoint was packed with another pattern than this model's "
            f"{len(own)} trainable elements. Give the model the checkpoint's masks before "
            "mg.pack, or use mg.save and mg.load, which carry them."
        )

    def load(
        self, owner: Owner, state_dict: dict[str, object], key: str, *, assign: bool
    ) -> list[str]:
        """Also takes the dense weight of an unpacked model's checkpoint."""
        if is_placeholder(state_dict.get(f"{key}_positions")) and key in state_dict:
            # The checkpoint is a dense one, and these are the model's own.
            del state_dict[f"{key}_positions"]
            state_dict.pop(f"{key}_values", None)
        self.check_load(state_dict, key)
        if (pattern := self._other_pattern(state_dict, key)) is not None:
            stored = self.weight.owners()
            ref = ParamRef(key, stored_parameter(*owner), owners=stored, storage=self.weight)
            adopt_pattern(ref, pattern, checked_sources(ref, pattern, key))
        packed, values = self.weight, state_dict.get(f"{key}_values")
        positions, full = state_dict.pop(f"{key}_positions", None), state_dict.pop(key, None)
        packed.is_rewired |= state_dict.pop(f"{key}_rewired", None) is not None
        is_dense = full is not None and values is None
        if isinstance(full, Tensor):
            full = full.detach()
            if is_dense:
                gathered = packed.pattern.gather(whole(full))
                state_dict[f"{key}_values"] = _sharded_like(gathered, stored_parameter(*owner))
            self._load_base(owner, full, state_dict, key, assign)
        elif assign and not packed.has_frozen and isinstance(values, Tensor):
            packed.set_base(packed.base(self._stored(owner)).new_empty(0, device=values.device))
        missing = [] if is_dense or positions is not None else [f"{key}_positions"]
        return missing + [key] * (
            packed.has_frozen and full is None and not packed.base_is_parameter
        )

    @torch.no_grad()
    def _load_base(
        self, owner: Owner, full: Tensor, state_dict: dict[str, object], key: str, assign: bool
    ) -> None:
        packed = self.weight
        if packed.base_is_parameter and not is_sharded(full):
            full = _sharded_like(full, packed.base(self._stored(owner)))
        pruned = local(placed_like(packed.fixed_masks().pruned, full))
        if not full.is_meta and (count := int(local(full)[pruned].count_nonzero())):
            warn_of_discarded(key, count)
        if packed.has_frozen:
            # Always a copy, since forward passes write to it.
            rest = full.clone()
            local(rest).masked_fill_(pruned, 0)
        else:
            rest = local(full).new_empty(0)
        if packed.base_is_parameter:
            state_dict[key] = rest  # Torch loads it as any other.
        elif assign:
            packed.set_base(rest)
        else:
            packed.base(self._stored(owner)).copy_(rest)

    @torch.no_grad()
    def release(self, owners: Sequence[Owner]) -> None:
        packed, values = self.weight, stored_parameter(*owners[0])
        stored = [self._stored(owner) for owner in owners]
        weight = packed.read(*stored[0], values)
        dense = weight.new_empty_strided(packed.shape, packed.strides).copy_(weight)
        parameter = nn.Parameter(dense, values.requires_grad)
        if values.grad is not None:
            parameter.grad = torch.empty_like(dense).copy_(packed.to_dense(values.grad))
        frozen, pruned = packed.fixed_masks()
        # Masks put on the values as a bare tensor.
        extra = mask_state(ParamRef(packed.name, values, owners=stored))
        frozen, pruned = (
            frozen | packed.to_dense(extra.frozen),
            pruned | packed.to_dense(extra.pruned),
        )
        bounds = bounds_of(ParamRef(packed.name, values, owners=stored))
        swap_parameter(values, parameter, stored, owners, f"{packed.name}: was unpacked")
        for owner in stored:
            packed.detach(*owner)
        ref = ParamRef(packed.name, parameter, owners=list(owners))
        apply_changes(None, [MaskChange(ref, MaskState(frozen, pruned, values.requires_grad))])
        ref.storage = storages_of(owners[0][0]).get(owners[0][1])
        set_bounds(ref, bounds)

    def _stored(self, owner: Owner) -> Owner:
        return owner[0], self.stored_name(owner[1])


def _sharded_like(full: Tensor, like: Tensor) -> Tensor:
    """If `like` is on the meta device, the result keeps its values."""
    if not is_sharded(like):
        return full
    return placed_like(full, torch.empty_like(like, device=full.device) if like.is_meta else like)


def swap_parameter(
    old: Tensor, new: nn.Parameter, before: Sequence[Owner], after: Sequence[Owner], event: str
) -> None:
    """Put `new` in the place of `old`, under another name, and have stale optimizers refuse."""
    detach_masks(old, before)
    for (module, old_name), (_, new_name) in zip(before, after, strict=True):
        table = _torch.own_parameters(module)
        entries = [(new_name, new) if item[0] == old_name else item for item in table.items()]
        table.clear()
        table.update(entries)
    retire(
        old,
        f"{event} after this optimizer was made, so the optimizer holds a parameter that its "
        "module no longer uses. Make the optimizer afterwards; if the weight is tied, call "
        "mg.pack and mg.unpack on a module that contains all its uses.",
    )
