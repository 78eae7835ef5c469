"""The dense code that a user of torch could pick, of which the fastest is the baseline."""

import copy

import torch
from torch import nn


def _product(x, weight, bias=None):
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnProduct(torch.autograd.Function):
    """`F.linear` by oneDNN, where torch would take MKL."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows, inputs = grad.flatten(0, -2), x.flatten(0, -2)
        needs_x, _, needs_bias = ctx.needs_input_grad
        grad_x = _product(grad, weight.T) if needs_x else None
        return grad_x, _product(rows.T, inputs.T), rows.sum(0) if needs_bias else None


class OneDnnLinear(nn.Linear):
    """For inference it keeps the weight in oneDNN's own layout, as the compiler's freezing does."""

    reordered = None

    def forward(self, x):
        if torch.is_grad_enabled():
            return OneDnnProduct.apply(x, self.weight, self.bias)
        if self.reordered is None:
            samples = x.numel() // self.in_features
            self.reordered = torch.ops.mkldnn._reorder_linear_weight(self.weight, samples)
        return _product(x, self.reordered, self.bias)


def with_onednn(model):
    """A copy whose Linear layers use oneDNN, or None if it cannot have one."""
    weight = next(model.parameters())
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return None
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None
    if not any(type(module) is nn.Linear for module in model.modules()):
        return None
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
    return model


def without_onednn(run):
    """`run` on MKL, for the LSTM, which torch gives to oneDNN."""

    def on_mkl():
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return run()

    return on_mkl


def has_images(model):
    """Whether the model has a choice of memory format."""
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def channels_last(model):
    """A copy in that memory format."""
    return copy.deepcopy(model).to(memory_format=torch.channels_last)
