"""The built-in gates. Each is deterministic in `eval()`.

`per` names the axis of the weight that gets one gate per slice: on a Linear, 0 gates output units
and 1 gates input features. By default each element has its own. A gate's parameters are float32 or
wider, also over a half-precision weight.
"""

import math
from numbers import Real

import torch
from torch import Tensor, nn

from maskgrad.core.selection import highest
from maskgrad.errors import MaskError

__all__ = ["Bernoulli", "HardConcrete", "Threshold", "TopK"]

# The temperature and the stretched interval of Louizos, Welling and Kingma (2018).
_BETA, _GAMMA, _ZETA = 2 / 3, -0.1, 1.1
_NOISE_MARGIN = 1e-6


class _RandomGate(nn.Module):
    """A gate that is drawn from learned logits."""

    def __init__(self, weight: Tensor, init: float, per: int | None) -> None:
        super().__init__()
        self.logits, self.init = _new_parameter(weight, per, init), init
        self.weights_per_gate = weight.numel() // max(self.logits.numel(), 1)

    def reset_parameters(self) -> None:
        """Set the initial values again, as is needed after `to_empty`."""
        nn.init.constant_(self.logits, self.init)


class HardConcrete(_RandomGate):
    """The L0 gate of Louizos et al. (2018): a noisy value in [0, 1] that can be exactly 0 or 1.

    Args:
        weight: The weight to gate.
        init: The starting logit. From about 2.4 up, the gate is fully open in `eval()`.
        per: The axis that gets one gate per slice.

    >>> import torch, maskgrad as mg
    >>> weight = torch.ones(2, 2)
    >>> mg.gates.HardConcrete(weight, init=3.0).eval()(weight).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    def __init__(self, weight: Tensor, init: float = 2.4, *, per: int | None = None) -> None:
        super().__init__(weight, init, per)

    def forward(self, weight: Tensor) -> Tensor:
        logits = _at_least_float32(self.logits)
        if self.training:
            # The logit, written out because MPS does not implement `logit_`.
            uniform = torch.rand_like(logits).clamp_(_NOISE_MARGIN, 1 - _NOISE_MARGIN)
            noise = uniform.div_(1 - uniform).log_()
            logits = noise.add_(logits).div_(_BETA)
        stretched = logits.sigmoid().mul(_ZETA - _GAMMA).add_(_GAMMA)
        # The same as a clamp, with a backward pass of one kernel instead of four.
        return nn.functional.hardtanh(stretched, 0.0, 1.0)

    def penalty(self) -> Tensor:
        """The expected number of weights whose gate is not zero."""
        open_probability = torch.sigmoid(
            _at_least_float32(self.logits) - _BETA * math.log(-_GAMMA / _ZETA)
        )
        return open_probability.sum() * self.weights_per_gate


class Bernoulli(_RandomGate):
    """A 0 or 1 drawn with probability `sigmoid(logits)` (Zhou et al., 2019), straight-through.

    In `eval()` it is 1 where that probability is at least one half.

    Args:
        weight: The weight to gate.
        init: The starting logit.
        per: The axis that gets one gate per slice.

    >>> import torch, maskgrad as mg
    >>> weight = torch.ones(2, 2)
    >>> mg.gates.Bernoulli(weight, init=-1.0).eval()(weight).tolist()
    [[0.0, 0.0], [0.0, 0.0]]
    """

    def __init__(self, weight: Tensor, init: float = 0.0, *, per: int | None = None) -> None:
        super().__init__(weight, init, per)

    def forward(self, weight: Tensor) -> Tensor:
        probability = _at_least_float32(self.logits).sigmoid()
        is_open = torch.rand_like(probability) < probability if self.training else self.logits >= 0
        return _straight_through(is_open, probability)

    def penalty(self) -> Tensor:
        """The expected number of weights whose gate is open."""
        return _at_least_float32(self.logits).sigmoid().sum() * self.weights_per_gate


class TopK(nn.Module):
    """Keeps exactly the top `density` of learned scores, straight-through.

    Args:
        weight: The weight to gate.
        density: The fraction kept. It counts pruned elements too, can be assigned during
            training, and is saved in `state_dict()`.
        signed: False ranks by the magnitude of random starting scores, as in edge-popup (Ramanujan
            et al., 2020). True ranks by signed scores that start at zero, as in movement pruning
            (Sanh et al., 2020).
        per: The axis that gets one gate per slice.

    >>> import torch, maskgrad as mg
    >>> weight = torch.ones(2, 5)
    >>> gate = mg.gates.TopK(weight, density=1.0, signed=True)
    >>> gate.density = 0.3
    >>> int(gate(weight).sum())
    3
    """

    kept: Tensor
    _asked_density: float

    def __init__(
        self, weight: Tensor, density: float = 0.5, *, signed: bool = False, per: int | None = None
    ) -> None:
        super().__init__()
        self.signed = signed
        self.scores = _new_parameter(weight, per, 0.0)
        self.fan_in = max(math.prod(weight.shape[1:]), 1)
        # A count and not a fraction, which a cast to half precision would round.
        self.register_buffer("kept", torch.zeros((), dtype=torch.int64, device=weight.device))
        self.density = density
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the initial scores and the last density again, as is needed after `to_empty`."""
        self.density = self._asked_density
        if self.signed:
            nn.init.zeros_(self.scores)
        else:
            # Kaiming-uniform as torch's layers use it, with the weight's fan-in.
            nn.init.uniform_(self.scores, -(self.fan_in**-0.5), self.fan_in**-0.5)

    @property
    def density(self) -> float:
        kept, total = int(self.kept), self.scores.numel()
        return self._asked_density if round(self._asked_density * total) == kept else kept / total

    @density.setter
    def density(self, density: float) -> None:
        if not (isinstance(density, Real | Tensor) and 0 <= density <= 1):
            raise MaskError(f"density: got {density!r}, expected the fraction kept, from 0 to 1.")
        self._asked_density = float(density)
        self.kept = torch.full_like(self.kept, round(self._asked_density * self.scores.numel()))

    def forward(self, weight: Tensor) -> Tensor:
        scores = self.scores if self.signed else self.scores.abs()
        return _straight_through(highest(scores, self.kept), scores)

    def extra_repr(self) -> str:
        return f"density={self._asked_density if self.kept.is_meta else self.density}"


class Threshold(nn.Module):
    """1 where a learned score exceeds `threshold`, straight-through (Mallya et al., 2018).

    Args:
        weight: The weight to gate.
        threshold: The score above which a gate is open.
        init: The starting score.
        per: The axis that gets one gate per slice.

    >>> import torch, maskgrad as mg
    >>> weight = torch.ones(2, 2)
    >>> gate = mg.gates.Threshold(weight, threshold=0.5, init=1.0)
    >>> gate(weight).tolist()
    [[1.0, 1.0], [1.0, 1.0]]
    """

    def __init__(
        self,
        weight: Tensor,
        threshold: float = 0.005,
        init: float = 0.01,
        *,
        per: int | None = None,
    ) -> None:
        super().__init__()
        self.threshold = _finite(threshold, "threshold")
        self.scores, self.init = _new_parameter(weight, per, init), init

    def reset_parameters(self) -> None:
        """Set the initial values again, as is needed after `to_empty`."""
        nn.init.constant_(self.scores, self.init)

    def forward(self, weight: Tensor) -> Tensor:
        return _straight_through(self.scores > self.threshold, self.scores)


def _new_parameter(weight: Tensor, per: int | None, init: float) -> nn.Parameter:
    if not isinstance(weight, Tensor):
        raise MaskError(
            f"weight: got {weight!r}, expected the tensor to gate. To set a gate's options, pass "
            "add_gates a function such as lambda weight: mg.gates.TopK(weight, density=0.1)."
        )
    shape = list(weight.shape)
    if per is not None:
        if type(per) is not int or not -weight.ndim <= per < weight.ndim:
            raise MaskError(f"per: got {per!r}, expected an axis of the shape {tuple(shape)}.")
        shape = [size if axis == per % weight.ndim else 1 for axis, size in enumerate(shape)]
    # In half precision, most updates to a score would round away.
    dtype = torch.promote_types(weight.dtype.to_real(), torch.float32)
    return nn.Parameter(torch.full(shape, _finite(init, "init"), dtype=dtype, device=weight.device))


def _finite(number: float, name: str) -> float:
    if not (isinstance(number, Real) and math.isfinite(number)):
        raise MaskError(f"{name}: got {number!r}, expected a finite number.")
    return float(number)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _straight_through(is_open: Tensor, soft: Tensor) -> Tensor:
    """Exactly 0 or 1, with the derivative of `soft`."""
    return (soft - soft.detach()).add_(is_open)
