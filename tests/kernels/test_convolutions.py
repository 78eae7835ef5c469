"""Convolutions on every back end, against torch's dense one in float64."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskgrad.errors import MaskError
from maskgrad.kernels import (
    convolution,
    patched_convolution,
    sampled_convolution,
    use_backend,
)
from maskgrad.kernels.backends import dense_convolution
from tests.kernels import convolution_oracle
from tests.kernels.convolution_oracle import (
    cases,
    check,
    dense_results,
    make_case,
    never_dense,
    sparse_results,
)
from tests.kernels.oracle import assert_close, results

NEEDS = st.tuples(st.booleans(), st.booleans(), st.just(True))


def small_case(**options):
    return make_case((2, 4, 6, 5), 6, (3, 2), 0.3, stride=(2, 1), padding=1, groups=2, **options)


def patched_for(case):
    """A partly frozen convolution whose trainable entries are the case's, and its dense twin."""
    base = torch.randn(case.mask.shape, dtype=case.x.dtype, generator=torch.manual_seed(0))
    weight = base.clone()

    def patched(x, values, bias):
        return patched_convolution(x, values, bias, weight, case.pattern, **case.options)

    def twin(x, values, bias):
        full = base.to(x.dtype).masked_scatter(case.mask, values)
        return convolution_oracle.dense_convolution(x, full, bias, **case.options)

    return patched, twin


@given(cases(), NEEDS)
def test_any_geometry_matches_float64(backend, case, needs):
    check(case, needs)


@given(cases(torch.float64), NEEDS)
def test_the_unfolded_product_matches_float64(case, needs):
    with never_dense():
        check(case, needs, 1e-12)


@given(cases())
def test_the_sampled_gradient_alone(case):
    size = case.mask.shape[2:]
    sampled = sampled_convolution(case.x, case.grad, case.pattern, kernel_size=size, **case.options)
    assert_close([sampled], [dense_results(case)[2]])


@given(cases(), NEEDS)
def test_a_partly_frozen_convolution_matches_its_twin(case, needs):
    patched, twin = patched_for(case)
    *leaves, grad = (tensor.double() for tensor in case[3:])
    assert_close(results(patched, case[3:6], case.grad, needs), results(twin, leaves, grad, needs))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((5, 9), (4,)), ((5, 7, 9), (2, 3)), ((0, 5, 7, 9), (3, 3)), ((2, 5, 7, 9), (4, 4))],
)
def test_named_padding_and_unbatched_or_empty_input(backend, shape, size, padding):
    check(make_case(shape, 6, size, padding=padding))


def test_sizes_may_be_lists_or_numpy_integers():
    one, two = np.int64(1), np.int64(2)
    check(make_case((2, 4, 6, 5), 6, (3, 2), stride=[2, 1], padding=(one, two), groups=two))


def test_a_pattern_without_entries_gives_the_bias():
    check(make_case((2, 3, 5, 5), 4, (3, 3), 0.0))


def test_columns_beyond_sixteen_bits():
    check(make_case((1, 3700, 4, 9), 3, (3, 3), 0.02, padding=1), (False, False, False))


@pytest.mark.parametrize("density", [0.1, 0.95])
@pytest.mark.parametrize("formats", ["", "x"])
def test_the_output_has_the_format_of_the_input_or_the_named_one(backend, formats, density):
    case = make_case((2, 8, 7, 7), 8, (3, 3), density, formats=formats)
    own = torch.channels_last if formats else torch.contiguous_format
    y, grad_x, *_ = sparse_results(case)
    assert y.is_contiguous(memory_format=own) and grad_x.is_contiguous(memory_format=own)
    sliced = case.sparse(case.x[:, :, 1:, ::2], case.values)
    assert sliced.is_contiguous(memory_format=own)
    assert_close([sliced], [case.dense(case.x[:, :, 1:, ::2].double(), case.values.double())])
    for named in (torch.channels_last, torch.contiguous_format):
        result = case.sparse(*case[3:6], memory_format=named)
        assert result.is_contiguous(memory_format=named)
        assert_close([result], [y])


@pytest.mark.parametrize("formats", ["", "x grad"])
def test_the_dense_product_leaves_out_dead_channels(formats, monkeypatch):
    density = (torch.arange(64) % 2)[:, None, None, None] * (torch.arange(48) % 3 > 0)[
        :, None, None
    ]
    case = make_case((2, 48, 6, 6), 64, (3, 3), density, formats=formats, padding=1)
    weights, convolve = [], dense_convolution.convolve_dense

    def record(x, weight, *others):
        weights.append(weight.shape)
        return convolve(x, weight, *others)

    monkeypatch.setattr(dense_convolution, "convolve_dense", record)
    with use_backend("torch"):
        check(case)
    assert weights == [(32, 32, 3, 3)]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("density", [0.05, 0.9])
@pytest.mark.parametrize("inputs", [8, 24])
def test_nan_and_inf_reach_connected_units_only(backend, inputs, density, poison):
    case = make_case((3, inputs, 9, 9), 16, (3, 3), density, padding=1)
    case.x[1, 2, 4, 4] = case.grad[2, 5, 4, 4] = poison
    y, grad_x, grad_values, _ = sparse_results(case)
    marks = case._replace(
        x=1.0 - case.x.isfinite().float(),
        values=torch.ones_like(case.values),
        bias=torch.zeros(16),
        grad=1.0 - case.grad.isfinite().float(),
    )
    reached_y, reached_x, *_ = dense_results(marks)
    assert y.isfinite().equal(reached_y == 0) and grad_x.isfinite().equal(reached_x == 0)
    rows, channels, *_ = case.mask.nonzero(as_tuple=True)
    assert grad_values.isfinite().equal((rows != 5) & (channels != 2))


@given(
    st.integers(1, 5), st.integers(1, 3), st.integers(0, 4), st.integers(1, 2), st.integers(0, 12)
)
def test_the_dense_product_notices_nan_at_every_pixel(size, stride, padding, dilation, extra):
    length = max(dilation * (size - 1) + 1 - 2 * padding, 1) + extra
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 18}
    case = make_case((1, 18, length, 2 * size), 18, (size, size), 0.3, formats="x", **options)
    for row in range(length):
        x = case.x.clone()
        x[0, row % 18, row, row % (2 * size)] = torch.nan
        reached = case.dense(x.isnan().float(), torch.ones_like(case.values)) > 0
        with use_backend("torch"):
            assert case.sparse(x, case.values).isnan().equal(reached)


def test_the_witnesses_read_every_pixel_that_any_output_reads():
    for size, stride, padding, length in itertools.product(
        *map(range, (1, 1, 0, 1), (8, 4, 6, 20))
    ):
        starts = range(-padding, length + padding - size + 1, stride)
        chosen = starts[dense_convolution._cover_axis(len(starts), size, stride, padding, 1)]
        every, some = (
            {at + tap for at in each for tap in range(size)} for each in (starts, chosen)
        )
        assert every & set(range(length)) <= some


def test_a_small_channels_last_batch_under_a_large_dense_weight():
    case = make_case((1, 16, 3, 3), 16, (3, 3), 0.9, formats="x grad", padding=1)
    check(case)
    y, grad_x, *_ = sparse_results(case)
    assert y.stride() == grad_x.stride() == case.x.stride()


@pytest.mark.parametrize("is_patched", [False, True])
def test_gradients_of_the_second_order(is_patched):
    case = small_case(dtype=torch.float64)
    function, twin = patched_for(case) if is_patched else (case.sparse, case.dense)

    def penalty_gradients(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in case[3:6]]
        first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    expected = penalty_gradients(twin, torch.float64)
    assert_close(penalty_gradients(function, torch.float64), expected, 1e-10)
    assert_close(penalty_gradients(function, torch.float32), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("density", [0.1, 0.95])
def test_half_precision_and_autocast(density, dtype):
    case = make_case((2, 8, 7, 7), 8, (3, 3), density)
    rounded = case._replace(x=case.x.to(dtype), grad=case.grad.to(dtype))
    got, expected = sparse_results(rounded), dense_results(rounded)
    assert [each.dtype for each in got] == [dtype, dtype, torch.float32, torch.float32]
    assert_close(got[:2], expected[:2], 1e-2)
    assert_close(got[2:], expected[2:])
    with torch.autocast("cpu", dtype=dtype):
        got = sparse_results(rounded._replace(x=rounded.x.float()))
    assert [each.dtype for each in got] == [dtype, *[torch.float32] * 3]
    assert_close(got[1:], expected[1:])


def test_complex_numbers_and_function_transforms():
    case = small_case(dtype=torch.complex128)
    check(case, tolerance=1e-12)
    sampled = sampled_convolution(
        case.x, case.grad, case.pattern, kernel_size=(3, 2), **case.options
    )
    assert_close([sampled], [dense_results(case)[2]], 1e-12)

    case = small_case()

    def per_sample(function):
        gradient = torch.func.grad(lambda values, x: function(x, values).square().sum())
        return torch.func.vmap(gradient, (None, 0))(case.values, case.x)

    def dense(x, values):
        weight = case.pattern.to_dense(values).view(case.mask.shape)
        return torch.conv2d(x, weight, **case.options)

    assert_close([per_sample(case.sparse)], [per_sample(dense)])

    def pulled_back(function):
        return torch.func.vjp(function, *case[3:6])[1](case.grad)

    assert_close(*map(pulled_back, patched_for(case)))


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("formats", ["", "x"])
def test_compiles_whole_with_a_dynamic_size(formats, is_patched):
    case = small_case(formats=formats)
    function, twin = patched_for(case) if is_patched else (case.sparse, case.dense)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for x in (case.x, case.x.repeat(2, 1, 2, 2)):
        leaves = (x, case.values, case.bias)
        grad = twin(*leaves)
        assert_close(results(compiled, leaves, grad), results(twin, leaves, grad))


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_operators_agree_with_their_fakes(channels_last):
    case = small_case()
    layer = (case.pattern.data, *case.pattern.shape, (3, 2, 2, 1, 1, 1, 1, 1, 2), channels_last)
    sizes = (len(case.pattern), 6, 5)
    frozen = (torch.ones(case.mask.shape), *layer, *sizes)
    for operator, arguments in [
        (torch.ops.maskgrad.convolution, (*case[3:6], *layer)),
        (torch.ops.maskgrad.convolution_backward, (case.grad, *case[3:5], *layer, *sizes)),
        (torch.ops.maskgrad.patched_conv, (*case[3:6], *frozen)),
        (torch.ops.maskgrad.patched_conv_transpose, (case.grad, case.values, None, *frozen)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(MaskError, match="does not fit"):
        torch.ops.maskgrad.convolution(case.x[:, :3], *case[4:6], *layer)


def test_exports_with_a_dynamic_batch():
    case = small_case()

    class Layer(torch.nn.Module):
        def forward(self, x):
            return case.sparse(x, case.values, case.bias)

    program = torch.export.export(Layer(), (case.x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    x = case.x.repeat(3, 1, 1, 1)
    assert_close([program.module()(x)], [case.dense(x, case.values, case.bias)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 6, 5)}, r"needs \(batch, 4, height, width\)"),
        ({"x": torch.zeros(2, 4, 6, 5, dtype=torch.int64)}, "floating point"),
        ({"x": torch.zeros(2, 4, 2, 5)}, "too small"),
        ({"values": torch.zeros(1)}, "values has shape"),
        ({"bias": torch.zeros(1)}, "bias has shape"),
        ({"kernel_size": 3}, "kernel_size is 3"),
        ({"kernel_size": (5, 1)}, "does not fit"),
        ({"groups": 4}, "does not fit"),
        ({"stride": 0}, "stride is 0"),
        ({"dilation": (1, 1, 1)}, "dilation is"),
        ({"padding": "same", "stride": 2}, "padding is 'same'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    case = small_case()
    arguments = {"x": case.x, "values": case.values, "kernel_size": (3, 2), "groups": 2}
    with pytest.raises(MaskError, match=message):
        convolution(pattern=case.pattern, **arguments | change)


def test_a_frozen_weight_or_a_gradient_that_does_not_fit_is_named():
    case = small_case()
    weight = torch.zeros(case.mask.shape)
    for wrong in (weight[:3], weight.contiguous(memory_format=torch.channels_last)):
        with pytest.raises(MaskError, match="weight has shape"):
            patched_convolution(*case[3:6], wrong, case.pattern, **case.options)
    with pytest.raises(MaskError, match=r"the output has \(2, 6, 3, 6\)"):
        sampled_convolution(case.x, case.x, case.pattern, kernel_size=(3, 2), **case.options)
