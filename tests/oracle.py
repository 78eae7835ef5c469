"""Masking by hand, to compare the library with."""

import copy
import io
import pickle

import torch


def same_bits(first, second):
    def as_bytes(tensor):
        return tensor.detach().resolve_conj().contiguous().flatten().view(torch.uint8)

    return first.dtype == second.dtype and torch.equal(as_bytes(first), as_bytes(second))


def loss_of(model, x):
    y = model(x)
    return (y - torch.arange(y.numel()).view(y.shape).cos()).square().mean()


def random_masks(model, fraction=0.4):
    """A mask for each parameter, with both values in it."""
    masks = {}
    for name, parameter in model.named_parameters():
        ranks = torch.randperm(parameter.numel()).view(parameter.shape)
        masks[name] = ranks < max(1, fraction * parameter.numel())
    return masks


def train(model, x, optimizer=None, steps=3, held=None):
    """AdamW steps. `held` is `{name: mask}` of elements to hold by hand."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.3)
    parameters = dict(model.named_parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        before = {name: parameters[name].detach().clone() for name in held or {}}
        for name in before:
            parameters[name].grad[held[name]] = 0
        optimizer.step()
        for name, values in before.items():
            parameters[name].data[held[name]] = values[held[name]]
    return optimizer


def zero_by_hand(model, masks):
    for name, parameter in model.named_parameters():
        if name in masks:
            parameter.data[masks[name]] = 0
    return model


def assert_holds(weight, mask, run):
    """Training through the loss `run()` moves exactly the elements outside `mask`."""
    before = weight.detach().clone()
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.5)
    optimizer.zero_grad()
    run().backward()
    assert not weight.grad[mask].any()
    optimizer.step()
    assert same_bits(weight[mask], before[mask])
    assert (weight[~mask] != before[~mask]).all()


def _through_torch_save(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "torch.save": _through_torch_save,
}
