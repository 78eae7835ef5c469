"""Which weights are pruned and by how much, with every check that needs no data."""

import re
from dataclasses import dataclass

from torch import Tensor, nn

from maskgrad.core.computed import transforms_of
from maskgrad.core.masks import is_quantized, mask_state
from maskgrad.core.selection import ParamRef
from maskgrad.errors import MaskError, listed, warn
from maskgrad.pruning.oneshot.budget import Budget
from maskgrad.pruning.scores import MatrixLayout, Use, uses_of

_ROUTER = re.compile(r"(^|_)(gate|router)$")


@dataclass(frozen=True, eq=False)
class ChosenWeight:
    """A weight to prune, with the fraction, the pattern or the mask that it is to keep."""

    ref: ParamRef
    uses: list[Use]
    amount: float | tuple[int, int] | Tensor

    @property
    def layout(self) -> MatrixLayout:
        """The view of the weight as a stack of matrices."""
        return self.uses[0].layout

    def budget(self) -> Budget:
        """Work out which elements may stay, and how many. Raises if the amount cannot be met."""
        name, state, amount = self.ref.name, mask_state(self.ref), self.amount
        frozen = self.layout.as_matrices(state.effectively_frozen & ~state.pruned)
        pruned = self.layout.as_matrices(state.pruned)
        held, count = int(frozen.count_nonzero()), frozen.numel()
        if isinstance(amount, Tensor):
            pruned = pruned | ~self.layout.as_matrices(amount.to(pruned.device))
            is_possible = not (frozen & pruned).any()
        elif isinstance(amount, tuple):
            if (inputs := self.layout.shape[self.layout.axes.inputs]) % amount[1]:
                raise MaskError(
                    f"{name}: has {inputs} inputs, expected a multiple of {amount[1]} for "
                    f"pattern={amount}. Leave it out with exclude=."
                )
            is_possible = not held or bool(frozen.reshape(-1, amount[1]).sum(1).max() <= amount[0])
        else:
            count = round(amount * count)
            is_possible = held <= count
        if not is_possible:
            raise MaskError(
                f"{name}: this would prune some of its {held} frozen elements, which keep their "
                "values. Call mg.unfreeze first, or leave it out with exclude=."
            )
        count = min(count, int((~pruned).count_nonzero())) - held
        return Budget(frozen, pruned, count, amount if isinstance(amount, tuple) else None)


def prunable(model: nn.Module, refs: list[ParamRef], are_named: bool) -> dict[ParamRef, list[Use]]:
    """Those of `refs` that get pruned. One that cannot be is an error only if it was named."""
    if not are_named:
        spared = heads_and_routers(model, refs)
        refs = [ref for ref in refs if not any(module in spared for module, _ in ref.readers)]
    if not refs:
        raise MaskError("model: has only a head or routers to prune. Name them with params=.")
    for ref in refs:
        check_writable(ref)
    uses = uses_of(model, refs)
    obstacles: dict[str, list[str]] = {}
    for ref in refs:
        if obstacle := _obstacle(ref, uses[ref]):
            obstacles.setdefault(obstacle, []).append(ref.name)
            del uses[ref]
    for obstacle, names in obstacles.items():
        if are_named or not uses:
            raise MaskError(f"{listed(names)}: {obstacle}, or leave it out with exclude=.")
        warn(f"{listed(names)}: left as it is, since it {obstacle}, or name it with exclude=.")
    return uses


def _obstacle(ref: ParamRef, uses: list[Use]) -> str | None:
    if len({use.layout for use in uses}) != 1 or ref.parameter.is_complex():
        return "is no real weight of a Linear, a convolution or experts. Prune it with mg.prune"
    if not ref.parameter.requires_grad:
        return "does not require grad, and so is frozen. Call requires_grad_() on it first"
    return None


def check_writable(ref: ParamRef) -> None:
    """Raise unless this is a plain, finite parameter whose values can be replaced."""
    if is_quantized(ref.parameter):
        problem = "is quantized. Prune the model first, and quantize it afterwards."
    elif ref.storage or any(name in transforms_of(module) for module, name in ref.readers):
        problem = "is packed, sparse or gated. Call mg.unpack, to_dense() or mg.remove_gates first."
    elif ref.parameter.is_inference():
        problem = "was made under torch.inference_mode(). Load the model outside that mode."
    elif ref.parameter.numel() and not ref.parameter.detach().abs().max().isfinite():
        problem = "has infinite or NaN elements. Load an undamaged checkpoint."
    else:
        return
    raise MaskError(f"{ref.name}: {problem}")


def heads_and_routers(model: nn.Module, refs: list[ParamRef]) -> set[nn.Module]:
    """Find the layers that pick a token or an expert, where a small error changes the pick."""
    spared: set[nn.Module] = set()
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    spared.update(tables)  # With them goes a head that is tied to one.
    last = refs[-1].readers[0][0]
    if tables and getattr(last, "out_features", None) == max(t.num_embeddings for t in tables):
        spared.add(last)
    for module in model.modules():
        find_head = getattr(module, "get_output_embeddings", None)
        if callable(find_head) and isinstance(head := find_head(), nn.Module):
            spared.update(head.modules())
        children = dict(module.named_children())
        has_experts = any("expert" in name for name in children)
        for name, child in children.items():
            if name in ("lm_head", "router") or (has_experts and _ROUTER.search(name)):
                spared.update(child.modules())
    return spared
