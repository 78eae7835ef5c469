"""Packed convolutions against dense ones in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.packing.twins import MASKINGS, assert_alike, twins


@st.composite
def convolutions(draw):
    rank, groups = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.integers(1, 3))

    def sizes(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    padding = draw(st.sampled_from(["same", "valid", None, None])) or sizes(0, 2)
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1](
        groups * draw(st.integers(1, 5)),
        groups * draw(st.integers(1, 5)),
        sizes(1, 3),
        1 if padding == "same" else sizes(1, 3),
        padding,
        sizes(1, 2),
        groups,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    batch = draw(st.sampled_from([(), (1,), (3,)]))
    x = torch.randn(*batch, layer.in_channels, *sizes(5, 8))
    if rank == 2 and draw(st.booleans()):
        layer.to(memory_format=torch.channels_last)
    if rank == 2 and batch and draw(st.booleans()):
        x = x.to(memory_format=torch.channels_last)
    return layer, x.requires_grad_()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.data(), st.sampled_from(MASKINGS), st.sampled_from([0, 0.1, 0.3, 0.9]), st.integers(1, 2))
def test_any_convolution_equals_the_dense_one(data, masking, density, order):
    torch.manual_seed(0)
    layer, x = data.draw(convolutions())
    assert_alike(twins(layer, masking, density), (x,), order=order)


@pytest.mark.parametrize("masking", ["pruned", "frozen"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_weight", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_the_memory_format_of_the_dense_one(masking, size, of_input, of_weight):
    packed, dense, _ = twins(nn.Conv2d(4, 6, size).to(memory_format=of_weight), masking)
    x = torch.randn(2, 4, 5, 5).to(memory_format=of_input)
    assert packed(x).stride() == dense.float()(x).stride()


@pytest.mark.parametrize("density", [0.1, 0.9])
def test_nan_reaches_connected_channels_only(density):
    packed, _, trainable = twins(nn.Conv2d(3, 40, 1), density=density)
    x = torch.randn(2, 3, 4, 4)
    x[:, 0] = torch.nan
    assert packed(x).isnan().any((0, 2, 3)).equal(trainable["weight"][:, 0, 0, 0])


def test_a_subclass_keeps_its_own_product():
    class Doubled(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

    assert_alike(twins(Doubled(3, 4, 3)), (torch.randn(2, 3, 5, 5),))


@pytest.mark.parametrize("shape", [(2, 4, 5, 5), (5, 5)])
def test_a_wrong_input_gets_the_error_of_torch(shape):
    with pytest.raises(RuntimeError, match=r"to have 3 channels|Expected 3D"):
        twins(nn.Conv2d(3, 4, 3))[0](torch.randn(shape))
