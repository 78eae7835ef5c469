"""Makes a masked model compute what the shrunk one will, where zeros alone cannot.

A norm would count a pruned channel in its statistics, a router would send tokens to a pruned
expert, and a block would still apply its norms. Such a module gets a forward hook that skips what
is gone. The hook acts only while the pruned values are zero, so loading dense weights ends it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded
from maskgrad.core.running import map_tensors, tensors_in
from maskgrad.pruning.units import sizes

_ATTRIBUTE = "_maskgrad_skip"
METADATA_KEY = "maskgrad.skip"


@dataclass(eq=False)
class Skip:
    """The forward hook.

    Attributes:
        gone: For each channel of a norm or expert of a router, whether to skip it. None skips the
            whole module, which then returns its input.
        axis: Where a norm's input has the channels, from the end.
    """

    gone: Tensor | None = None
    axis: int | None = None
    was_active: bool = True

    def __post_init__(self) -> None:
        # A list, so that an export sees how many they are.
        self._kept = [] if self.gone is None else (~self.gone).nonzero()[:, 0].tolist()

    def added_to(self, module: nn.Module) -> "Skip":
        """Make a hook that also skips what `module` skips already."""
        earlier = active_skip(module)
        if self.gone is None or earlier is None or earlier.gone is None:
            return Skip(self.gone, self.axis)
        return Skip(self.gone | earlier.gone, self.axis)

    def numbers(self) -> list[int]:
        """Nothing for a block. Otherwise the axis (0 for a router), the size and what is gone."""
        if self.gone is None:
            return []
        return [self.axis or 0, len(self.gone), *self.gone.nonzero()[:, 0].tolist()]

    @classmethod
    def from_numbers(cls, numbers: list[int], shapes: list[torch.Size]) -> "Skip | None":
        """Undo `numbers`, or return None if they do not fit a module with such parameters."""
        if not numbers:
            return cls()
        if len(numbers) < 3 or not shapes or numbers[1] not in shapes[0]:
            return None
        axis, size, *places = numbers
        if axis > 0 or len(places) >= size or not all(0 <= place < size for place in places):
            return None
        gone = torch.zeros(size, dtype=torch.bool, device="cpu")
        gone[places] = True
        return cls(gone, axis or None)

    def is_active(self, module: nn.Module) -> bool:
        """Whether the module's parameters are still zero in what is skipped."""
        parts: list[Tensor] = list(module.parameters())
        # An export cannot branch on values, and a sharded parameter shows only some.
        if not torch.compiler.is_exporting() and all(
            _torch.has_values(p) and not is_sharded(p) for p in parts
        ):
            if self.gone is not None:
                parts = list(self._slices(module, self.gone.nonzero()[:, 0]).values())[:1]
            self.was_active = not any(part.any() for part in parts)
        return self.was_active

    def __call__(
        self, module: nn.Module, arguments: tuple[object, ...], keywords: object, output: object
    ) -> object:
        if not self.is_active(module):
            return output
        source = tensors_in([arguments, keywords])[0]
        if not self._kept:
            return (source, *output[1:]) if isinstance(output, tuple) else source
        kept = torch.tensor(self._kept, dtype=torch.long, device=source.device)
        smaller = self._without_gone(module, kept)
        if self.axis is None:
            # The logits are the one result that has a column for each expert.
            full = iter(tensors_in(output))
            return map_tensors(
                lambda part: _for_all_experts(part, next(full), kept), smaller.forward(source)
            )
        axis = self.axis

        def normalize(x: Tensor) -> Tensor:
            part = smaller.forward(x.index_select(axis, kept))
            return part.new_zeros(x.shape).index_copy(axis, kept, part)

        if source.is_nested:
            return torch.nested.as_nested_tensor([normalize(row) for row in source.unbind()])
        return normalize(source)

    def _slices(self, module: nn.Module, places: Tensor) -> dict[str, Tensor]:
        """Index each of the module's tensors along its first axis that has the units."""
        count = 0 if self.gone is None else len(self.gone)
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        return {
            name: tensor.index_select(tensor.shape.index(count), places.to(tensor.device))
            for name, tensor in own
            if count in tensor.shape
        }

    def _without_gone(self, module: nn.Module, kept: Tensor) -> nn.Module:
        """Make a shallow copy of the module as `shrink` would leave it."""
        smaller = object.__new__(type(module))
        vars(smaller).update(vars(module) | self._slices(module, kept))
        norm_sizes = sizes.CHANNELS, sizes.GROUPS, sizes.WIDTHS
        for kind in (sizes.EXPERTS,) if self.axis is None else norm_sizes:
            for key, size in sizes.sizes_of(module, kind).items():
                if self.gone is not None and size == len(self.gone):
                    is_int = isinstance(vars(module)[key], int)
                    vars(smaller)[key] = len(kept) if is_int else (len(kept),)
        return smaller


def _for_all_experts(part: Tensor, full: Tensor, kept: Tensor) -> Tensor:
    """Turn a result of the smaller router into one of the whole router."""
    if not part.is_floating_point():
        return kept[part]
    if part.shape == full.shape:
        return part
    return torch.full_like(full, torch.finfo(full.dtype).min).index_copy(-1, kept, part)


def skip_of(module: nn.Module) -> Skip | None:
    """The module's hook, whether or not it is active."""
    return vars(module).get(_ATTRIBUTE, (None,))[0]


def active_skip(module: nn.Module) -> Skip | None:
    """The module's hook, if it changes what the module computes."""
    skip = skip_of(module)
    return skip if skip and skip.is_active(module) else None


def set_skip(module: nn.Module, skip: Skip | None) -> None:
    """Replace the module's hook, or remove it."""
    if _ATTRIBUTE in vars(module):
        for handle in vars(module).pop(_ATTRIBUTE)[1:]:
            handle.remove()
    if skip:
        # First, so that other hooks see the real output.
        handle = module.register_forward_hook(skip, with_kwargs=True, prepend=True)
        vars(module)[_ATTRIBUTE] = skip, handle, module.register_state_dict_post_hook(_save)


def _save(module: nn.Module, state_dict: object, prefix: str, metadata: dict[str, object]) -> None:
    """Note in a `state_dict` what the module skips. Pickles name this function."""
    if skip := active_skip(module):
        metadata[METADATA_KEY] = skip.numbers()
