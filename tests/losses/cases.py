"""Every supported criterion with operands for it, and the oracle: the kept elements alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 5
FLOAT_JUNK = torch.tensor([torch.nan, torch.inf, -torch.inf, -7.0, 1e300], dtype=torch.float64)
INTEGER_JUNK = torch.tensor([-100, -1, 255, 10**12])


def real(shape):
    return torch.randn(shape, dtype=torch.float64)


def unit(shape):
    return real(shape).sigmoid()


def sign(shape):
    return real(shape).sign()


def label(shape):
    return torch.randint(CLASSES, shape)


def row(make):
    return lambda shape: make((*shape, CLASSES))


def distribution(shape):
    return row(real)(shape).softmax(-1)


def label_list(shape):
    return torch.randint(-1, CLASSES, (*shape, CLASSES))


def focal(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def log_normal(scale, value):
    return -torch.distributions.LogNormal(0.0, scale, validate_args=True).log_prob(value)


def manhattan(a, b):
    return (a - b).abs().sum(-1)


class Quartic(nn.MSELoss):
    def forward(self, pred, target):
        return (pred - target) ** 4


@dataclass
class Case:
    criterion: Callable
    makers: tuple
    class_dim: int | None = None

    def operands(self, shape):
        return [make(shape) for make in self.makers]

    def leaves(self, operands):
        """Torch has no derivative with respect to a sign."""
        pairs = zip(self.makers, operands, leaves(operands), strict=True)
        return [operand if make is sign else leaf for make, operand, leaf in pairs]

    def alone(self, operands, keep):
        """The criterion, as torch reduces it, on the kept elements."""
        criterion = self.criterion
        if criterion is F.kl_div:  # Its default mean warns.
            criterion = partial(criterion, reduction="none")
        return criterion(*[operand[keep] for operand in operands]).mean()

    def unreduced(self, operands, keep):
        """The kept losses one by one, each from a batch of its own."""
        rows = zip(*[operand[keep] for operand in operands], strict=True)
        everything = torch.ones(1, dtype=torch.bool)
        return torch.stack([self.alone([o[None] for o in one], everything) for one in rows])


_WEIGHTS = torch.linspace(0.5, 2.5, CLASSES, dtype=torch.float64)
_HEAD = torch.linspace(-1, 1, CLASSES**2, dtype=torch.float64).view(CLASSES, CLASSES).cos()
_SCORES = (row(real), label)
_TRIPLET = (row(real),) * 3

CASES = {
    "l1": Case(F.l1_loss, (real, real)),
    "L1": Case(nn.L1Loss(), (real, real)),
    "mse": Case(F.mse_loss, (real, real)),
    "MSE": Case(nn.MSELoss(reduction="none"), (real, real)),
    "MSE-sum": Case(nn.MSELoss(reduction="sum"), (real, real)),
    "smooth_l1": Case(F.smooth_l1_loss, (real, real)),
    "SmoothL1": Case(nn.SmoothL1Loss(beta=0.3), (real, real)),
    "huber": Case(partial(F.huber_loss, delta=0.4), (real, real)),
    "Huber": Case(nn.HuberLoss(delta=0.3), (real, real)),
    "bce": Case(F.binary_cross_entropy, (unit, unit)),
    "BCE": Case(nn.BCELoss(weight=_WEIGHTS[:1]), (unit, unit)),
    "bce_logits": Case(F.binary_cross_entropy_with_logits, (real, unit)),
    "BCELogits": Case(nn.BCEWithLogitsLoss(_WEIGHTS[:1], pos_weight=_WEIGHTS[4:]), (real, unit)),
    "kl": Case(F.kl_div, (real, unit)),
    "KL": Case(nn.KLDivLoss(reduction="none", log_target=True), (real, real)),
    "poisson": Case(F.poisson_nll_loss, (real, unit)),
    "Poisson": Case(nn.PoissonNLLLoss(log_input=False, full=True, eps=0.1), (unit, unit)),
    "soft_margin": Case(F.soft_margin_loss, (real, sign)),
    "SoftMargin": Case(nn.SoftMarginLoss(), (real, sign)),
    "hinge": Case(F.hinge_embedding_loss, (real, sign)),
    "Hinge": Case(nn.HingeEmbeddingLoss(margin=0.3), (real, sign)),
    "ranking": Case(F.margin_ranking_loss, (real, real, sign)),
    "Ranking": Case(nn.MarginRankingLoss(margin=0.3), (real, real, sign)),
    "gaussian": Case(F.gaussian_nll_loss, (real, real, unit)),
    "Gaussian": Case(nn.GaussianNLLLoss(full=True, eps=0.4), (real, real, unit)),
    "nll": Case(F.nll_loss, _SCORES, -1),
    "NLL": Case(nn.NLLLoss(_WEIGHTS), _SCORES, -1),
    "ce": Case(F.cross_entropy, _SCORES, -1),
    "ce-soft": Case(partial(F.cross_entropy, weight=_WEIGHTS), (row(real), distribution), -1),
    "CE": Case(nn.CrossEntropyLoss(_WEIGHTS, label_smoothing=0.1), _SCORES, -1),
    "multi_margin": Case(F.multi_margin_loss, _SCORES),
    "MultiMargin": Case(nn.MultiMarginLoss(p=2, margin=0.5, weight=_WEIGHTS), _SCORES),
    "multilabel_margin": Case(F.multilabel_margin_loss, (row(real), label_list)),
    "MultiLabelMargin": Case(nn.MultiLabelMarginLoss(), (row(real), label_list)),
    "multilabel_soft": Case(F.multilabel_soft_margin_loss, (row(real), row(unit))),
    "MultiLabelSoft": Case(nn.MultiLabelSoftMarginLoss(_WEIGHTS), (row(real), row(unit))),
    "cosine": Case(F.cosine_embedding_loss, (row(real), row(real), sign)),
    "Cosine": Case(nn.CosineEmbeddingLoss(margin=-0.3), (row(real), row(real), sign)),
    "triplet": Case(F.triplet_margin_loss, _TRIPLET),
    "Triplet": Case(nn.TripletMarginLoss(margin=2, p=3, eps=0.1, swap=True), _TRIPLET),
    "distance": Case(F.triplet_margin_with_distance_loss, _TRIPLET),
    "Distance": Case(
        nn.TripletMarginWithDistanceLoss(distance_function=manhattan, margin=3, swap=True), _TRIPLET
    ),
    "own-no-target": Case(lambda p: -p * p.log(), (unit,)),
    "own-two-targets": Case(lambda p, t, s: (p - t).abs() / s + s.log(), (real, real, unit)),
    "own-per-sample": Case(manhattan, (row(real), row(real))),
    "own-validating": Case(log_normal, (unit, unit)),
    "own-rows": Case(focal, _SCORES, -1),
    "own-shared-weight": Case(lambda x, y: focal(x @ _HEAD, y), _SCORES, -1),
    "own-subclass": Case(Quartic(), (real, real)),
}
if hasattr(nn, "LinearCrossEntropyLoss"):
    _fused = nn.LinearCrossEntropyLoss(CLASSES, CLASSES, weight=_WEIGHTS, bias=True).double()
    CASES["LinearCE"] = Case(_fused, _SCORES)
    CASES["LinearCE-soft"] = Case(_fused, (row(real), distribution))


def spoil(operand, keep):
    """A copy that has junk wherever `keep`, over the leading axes, is False."""
    junk = FLOAT_JUNK if operand.is_floating_point() else INTEGER_JUNK
    spoilt = junk[torch.randint(len(junk), operand.shape)].to(operand.dtype)
    spoilt[keep] = operand[keep]
    return spoilt


def leaves(operands):
    return [operand.detach().requires_grad_(operand.is_floating_point()) for operand in operands]


def gradients(loss, operands, criterion=None):
    """With respect to every real operand, and to the criterion's own parameters."""
    inputs = [operand for operand in operands if operand.requires_grad]
    inputs += list(criterion.parameters()) if isinstance(criterion, nn.Module) else []
    return torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
