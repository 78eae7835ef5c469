"""Layer types that users register, and scores that carry their axes."""

import copy
import io

import pytest
import torch
from torch import nn

import maskgrad as mg


def dense_layer(**options):
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            return x @ self.kernel

    mg.register_layer(Dense, "kernel", **options)
    return Dense()


@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
def test_an_own_layer_is_scored_selected_and_packed(verb, monkeypatch):
    layer = dense_layer(inputs=0, outputs=1, product="linear")
    keep = mg.select(mg.scores.magnitude(layer), pattern=(2, 4))["kernel"]
    assert keep.T.reshape(-1, 4).sum(1).eq(2).all()
    x, weight = torch.randn(5, 8), layer.kernel.detach().clone().requires_grad_()
    expected = x @ (weight * keep if verb is mg.prune else weight)
    mg.pack(verb(layer, {"kernel": ~keep}))
    monkeypatch.setattr(torch.nn.functional, "linear", None)  # Only a kernel can serve.
    torch.testing.assert_close(layer(x=x), expected)
    layer(x).square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close(layer.kernel_values.grad, weight.grad[keep])


def test_wanda_measures_the_inputs_of_an_own_layer():
    layer, x = dense_layer(inputs=0, outputs=1, product="linear"), torch.randn(5, 8)
    expected = layer.kernel.detach().abs() * x.norm(dim=0)[:, None]
    torch.testing.assert_close(mg.scores.wanda(layer, layer, [x])["kernel"], expected)


def test_a_wrongly_declared_product_is_refused():
    layer = mg.prune(dense_layer(product="linear"), {"kernel": torch.eye(8)})
    with pytest.raises(mg.MaskError, match="not that product"):
        mg.pack(layer)
    assert list(dict(layer.named_parameters())) == ["kernel"]


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (2, 1)])
def test_rows_and_groups_of_stacked_experts(outputs, inputs):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Parameter(torch.randn(3, 8, 8))

    mg.register_layer(Experts, "up", experts=0, outputs=outputs, inputs=inputs)
    scores = mg.scores.magnitude(Experts())
    assert mg.select(scores, 0.75, scope="row")["up"].sum(inputs).eq(2).all()
    groups = mg.select(scores, pattern=(1, 4))["up"].movedim(inputs, -1).reshape(-1, 4)
    assert groups.sum(1).eq(1).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.Linear(1, 1),), {}, "subclass"),
        ((nn.Identity, "child.weight"), {}, "own parameters"),
        ((nn.Identity,), {"inputs": 0}, "different axes"),
        ((nn.Identity,), {"inputs": -1}, "counted from 0"),
        ((nn.Identity,), {"product": "convolution"}, "product"),
        ((nn.Identity,), {"experts": 2, "product": "linear"}, "product"),
    ],
)
def test_bad_entries_are_refused(arguments, options, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.register_layer(*arguments, **options)


def through_a_file(scores):
    file = io.BytesIO()
    torch.save(scores, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("change", "input_axis"),
    [
        (torch.clone, 0),
        (copy.deepcopy, 0),
        (through_a_file, 0),
        (lambda scores: 2 * scores.detach().double() + torch.ones(8, 8), 0),
        (lambda scores: scores.data, 0),
        (lambda scores: scores.T, 1),
        (lambda scores: scores.transpose(0, 1).contiguous(), 1),
    ],
)
def test_scores_keep_their_axes_unless_they_are_reordered(change, input_axis):
    scores = mg.scores.magnitude(dense_layer(inputs=0, outputs=1))["kernel"]
    keep = mg.select(change(scores), pattern=(2, 4))
    assert type(keep) is torch.Tensor
    assert keep.movedim(input_axis, -1).reshape(-1, 4).sum(1).eq(2).all()
