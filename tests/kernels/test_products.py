import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from maskgrad import MaskError
from maskgrad.kernels import linear, patched_product, sampled_product
from maskgrad.kernels.backends import torch_ops
from maskgrad.kernels.formats.compressed import compressed_rows
from maskgrad.kernels.ops import products as operators
from tests.kernels.oracle import (
    assert_close,
    check,
    dense_linear,
    dense_results,
    make_problem,
    results,
    sparse_results,
)

pytestmark = pytest.mark.usefixtures("backend")

sizes = st.integers(0, 5) | st.integers(0, 150)
batches = sizes.map(lambda n: (n,)) | st.lists(st.integers(0, 5), max_size=3).map(tuple)
densities = st.sampled_from([0.0, 0.01, 0.1, 0.3, 0.6, 0.95, 1.0])


@given(sizes, sizes, batches, densities, st.tuples(*[st.booleans()] * 3), st.booleans())
def test_matches_dense_float64(rows, columns, batch, density, needs, has_empty_rows):
    if has_empty_rows:
        density = density * (torch.arange(rows) % 3 == 1)[:, None]
    check(make_problem(rows, columns, batch, density), needs)


@given(sizes, sizes, batches, densities)
def test_the_untransposed_product_matches_dense_float64(rows, columns, batch, density):
    mask, pattern, grad, values, _, x = make_problem(rows, columns, batch, density)
    leaves = x, values, torch.linspace(-1, 1, columns)
    actual = results(lambda x, v, b: linear(x, v, pattern, b, transpose=False), leaves, grad)
    expected = results(
        lambda x, v, b: x @ v.new_zeros(mask.shape).masked_scatter(mask, v) + b,
        [leaf.double() for leaf in leaves],
        grad.double(),
    )
    assert_close(actual, expected)


@given(sizes, sizes, sizes, densities)
def test_sampled_product_matches_dense_float64(rows, columns, batch, density):
    mask, pattern, x, _, _, grad = make_problem(rows, columns, batch, density)
    assert_close([sampled_product(x, grad, pattern)], [(grad.double().T @ x.double())[mask]])


LAYOUTS = {
    "transposed": lambda t: (
        t.permute(*reversed(range(t.dim()))).contiguous().permute(*reversed(range(t.dim())))
    ),
    "strided": lambda t: torch.stack([t, -t], -1)[..., 0],
    "offset": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
    "negated view": lambda t: torch.complex(t, -t).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(1,), (19,), (3, 7)])
def test_any_memory_layout(layout, batch):
    problem = make_problem(37, 21, batch, 0.1)
    check(type(problem)(*problem[:2], *map(LAYOUTS[layout], problem[2:])))


@pytest.mark.parametrize("density", [0.1, 0.9])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float64, 1e-13),
        (torch.bfloat16, 2**-8),
        (torch.float16, 2**-11),
        (torch.cfloat, 1e-5),
    ],
)
def test_other_dtypes_round_only_once(dtype, tolerance, density):
    problem = make_problem(45, 70, 33, density, dtype)
    assert {result.dtype for result in sparse_results(problem)} == {dtype}
    check(problem, tolerance=tolerance)


def test_float32_values_under_bf16_activations_get_float32_gradients():
    problem = make_problem(45, 70, 33, 0.1)
    problem = problem._replace(x=problem.x.bfloat16(), grad=problem.grad.bfloat16())
    y, grad_x, *others = sparse_results(problem)
    assert y.dtype == grad_x.dtype == torch.bfloat16
    assert_close(others, dense_results(problem)[2:])


@pytest.mark.parametrize("density", [0.1, 0.9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_autocast_gives_the_dtypes_of_the_dense_layer(dtype, density):
    mask, _, *leaves, grad = problem = make_problem(45, 70, 33, density, dtype)
    with torch.autocast("cpu", torch.bfloat16):
        actual = sparse_results(problem)
        dense = results(lambda x, v, b: dense_linear(x, v, mask, b), leaves, grad)
    assert [t.dtype for t in actual] == [t.dtype for t in dense]
    assert_close(actual, dense_results(problem), 2**-7)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("density", [0.1, 0.8])
def test_derivatives_match_finite_differences(density, dtype):
    _, pattern, *tensors = make_problem(7, 9, 3, density, dtype)
    x, values, bias, grad = (tensor.requires_grad_() for tensor in tensors)
    for function, inputs in [
        (lambda x, v, b: linear(x, v, pattern, b), (x, values, bias)),
        (lambda x, g: sampled_product(x, g, pattern), (x, grad)),
    ]:
        assert gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
        assert gradgradcheck(function, inputs, fast_mode=True)


def test_third_derivatives_in_float32():
    mask, pattern, x, values, bias, _ = make_problem(20, 30, 9, 0.1)

    def derivatives(product, x, values):
        leaves = (x.requires_grad_(), values.requires_grad_())
        loss = product(*leaves).tanh().sum()
        for _ in range(3):
            grads = torch.autograd.grad(loss, leaves, create_graph=True)
            loss = sum(grad.square().mean() for grad in grads)
        return [grad.detach() for grad in grads]

    expected = derivatives(
        lambda x, v: dense_linear(x, v, mask, bias.double()), x.double(), values.double()
    )
    assert_close(derivatives(lambda x, v: linear(x, v, pattern, bias), x, values), expected, 1e-4)


def test_per_sample_gradients_through_torch_func():
    mask, pattern, x, values, _, _ = make_problem(6, 8, 4, 0.4)

    def per_sample(product):
        gradient = torch.func.grad(lambda v, x: product(x, v).square().sum())
        return torch.func.vmap(gradient, (None, 0))(values, x)

    actual = per_sample(lambda x, v: linear(x, v, pattern))
    assert_close([actual], [per_sample(lambda x, v: dense_linear(x, v, mask))])


@pytest.mark.parametrize("wanted", ["x", "values", "bias"])
@pytest.mark.parametrize("all_require_grad", [False, True])
def test_skips_gradients_that_nothing_needs(wanted, all_require_grad, monkeypatch):
    monkeypatch.setattr("maskgrad.kernels.products.SMALL_PRODUCT", 0)
    monkeypatch.setattr("maskgrad.kernels.ops.derivatives.SMALL_PRODUCT", 0)
    problem = make_problem(6, 8, 4, 0.2)
    leaves = {name: getattr(problem, name) for name in ("x", "values", "bias")}
    for name, leaf in leaves.items():
        leaf.requires_grad_(all_require_grad or name == wanted)
    y = linear(leaves["x"], leaves["values"], problem.pattern, leaves["bias"])
    read = []
    prepare = operators.prepare
    monkeypatch.setattr(operators, "prepare", lambda *a: read.append(a[0]) or prepare(*a))
    torch.autograd.grad(y, leaves[wanted], problem.grad)
    assert read[1:] == {"x": ["values"], "values": ["input"], "bias": []}[wanted]


@pytest.mark.parametrize("density", [0.1, 0.95])
@pytest.mark.parametrize("batch", [1, 40, 300])
def test_nan_reaches_only_connected_units(density, batch):
    problem = make_problem(90, 80, batch, density)
    problem.x[0, 3] = problem.grad[0, 5] = torch.nan
    y, grad_x, grad_values, _ = sparse_results(problem)
    rows, columns = problem.pattern.coordinates()
    assert y[0].isnan().equal(problem.mask[:, 3]) and grad_x[0].isnan().equal(problem.mask[5])
    assert y[1:].isfinite().all() and grad_x[1:].isfinite().all()
    assert grad_values.isnan().equal((rows == 5) | (columns == 3))


@pytest.mark.parametrize("density", [0.05, 0.6, 0.97])
def test_dense_fall_back_over_several_blocks(density, monkeypatch):
    monkeypatch.setattr("maskgrad.kernels.backends.dense._BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(torch_ops, "_CROSSOVER_DENSITY", 0)
    monkeypatch.setattr("maskgrad.kernels.cpu.linear._prefers_indices", lambda *_: False)
    monkeypatch.setattr("maskgrad.kernels.cpu.linear._MAX_BITMAP_SAMPLES", 0)
    problem = make_problem(600, 35, 30, density)
    check(problem)
    problem.x[0, 3] = torch.inf
    assert sparse_results(problem)[0][0].isfinite().equal(~problem.mask[:, 3])


@given(sizes, sizes, densities, st.tuples(*[st.booleans()] * 3))
def test_a_single_sample(rows, columns, density, needs):
    check(make_problem(rows, columns, 1, density), needs)


def test_a_gradient_that_torch_represents_without_memory():
    _, pattern, x, values, _, _ = make_problem(6, 8, 4, 0.2)
    linear(x, values.requires_grad_(), pattern).sgn().sum().backward()
    assert not values.grad.any()


def test_sampling_for_devices_without_sampled_addmm(monkeypatch):
    monkeypatch.setattr(torch_ops, "_GATHERED_ELEMENTS", 50)
    mask, pattern, x, _, _, grad = make_problem(20, 30, 9, 0.2)
    matrix = compressed_rows(pattern.data, *pattern.shape, x.device)
    assert_close([torch_ops.sample_by_gathering(matrix, grad.T, x.T)], [(grad.T @ x)[mask]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4, 7)}, r"input has shape \(4, 7\).*\(\.\.\., 8\)"),
        ({"x": torch.ones(())}, r"input has shape \(\)"),
        ({"x": torch.ones(4, 8, dtype=torch.int64)}, "input has dtype torch.int64"),
        ({"x": torch.ones(4, 8).to_sparse()}, "sparse or nested"),
        ({"values": torch.ones(2)}, r"values has shape \(2,\)"),
        ({"bias": torch.ones(5)}, r"bias has shape \(5,\)"),
        ({"bias": torch.ones(6, device="meta")}, "bias is on meta"),
    ],
)
def test_refuses_operands_that_do_not_fit(change, message):
    problem = make_problem(6, 8, 4, 0.3)._replace(**change)
    with pytest.raises(MaskError, match=message):
        linear(problem.x, problem.values, problem.pattern, problem.bias)


def test_sampled_product_refuses_unequal_batches():
    problem = make_problem(6, 8, 4, 0.3)
    with pytest.raises(MaskError, match=r"input has shape \(3, 8\)"):
        sampled_product(problem.x[:3], problem.grad, problem.pattern)


@pytest.mark.parametrize("density", [0.2, 1.0])
def test_operators_keep_torch_library_s_rules(density):
    _, pattern, *tensors = make_problem(6, 8, 4, density)
    x, values, bias, grad = (tensor.requires_grad_() for tensor in tensors)
    ids, rows = torch.tensor([1, 1, 5, 0]), x
    matrix, places = pattern.to_dense(values).detach().add_(1), pattern.positions
    data, counted = (pattern.data, 6, 8), (pattern.data, 6, 8, len(pattern))
    for name, arguments in [
        ("linear", (x, values, bias, *data)),
        ("linear_gradients", (grad, x, values, *counted)),
        ("linear_gradients", (grad, x, None, *counted)),
        ("gather_rows", (values, ids, *data)),
        ("expand_values", (values, *data)),
        ("collect_values", (matrix.clone().requires_grad_(), *counted)),
        ("sum_rows", (rows, ids, *counted)),
        ("patched_linear", (x, values, bias, matrix, places, *data)),
        ("patched_matmul", (grad, values, None, matrix, places, *data)),
        # As programs exported by release 0.1 call them.
        ("linear", (x, values, bias, places, 6, 8)),
        ("linear_backward", (grad, x, values, places, 6, 8)),
        ("linear_backward", (grad, x, None, places, 6, 8)),
        ("gather_rows", (values, ids, places, 6, 8)),
        ("scatter_rows", (rows, ids, places, 6, 8)),
    ]:
        utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(getattr(torch.ops.maskgrad, name), arguments, test_utils=utilities)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace")
@pytest.mark.parametrize("dtype", [torch.float32, torch.cfloat])
@pytest.mark.parametrize("leading", [(), (3,)])
def test_a_jit_trace_takes_another_batch_size(dtype, leading):
    mask, pattern, x, values, bias, _ = make_problem(6, 8, (5, *leading), 0.3, dtype)
    matrix = torch.zeros(6, 8, dtype=dtype)
    for product in [
        lambda x: linear(x, values, pattern, bias),
        lambda x: patched_product(x, values, bias, matrix, pattern, transpose=True),
    ]:
        assert_close([torch.jit.trace(product, x[:2])(x)], [dense_linear(x, values, mask, bias)])


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_a_patched_operator_leaves_its_matrix_alone(transpose, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("maskgrad.kernels.backends.dense._BLOCK_ELEMENTS", 1)
    mask, pattern, x, values, bias, grad = make_problem(801, 35, 9, 0.1, dtype)
    matrix = torch.randn(801, 35, dtype=dtype)
    before, weight = matrix.clone(), matrix.masked_scatter(mask, values).double()
    x, bias, weight = (x, bias, weight.T) if transpose else (grad, bias[:35], weight)
    operator = torch.ops.maskgrad.patched_linear if transpose else torch.ops.maskgrad.patched_matmul
    y = operator(x, values, bias, matrix, pattern.positions, pattern.data, 801, 35)
    assert y.dtype == dtype and matrix.equal(before)
    assert_close([y], [x.double() @ weight + bias], tolerance)


@given(sizes, sizes, st.sampled_from([1, 5, 140]), st.sampled_from([0.5, 1.0]), st.integers(1, 3))
def test_dead_rows_and_columns(rows, columns, batch, density, dead):
    is_live = torch.arange(rows)[:, None] % 3 >= dead & 1
    is_live = is_live & (torch.arange(columns) % 4 >= dead & 2)
    check(make_problem(rows, columns, batch, density * is_live))


def test_a_weight_that_is_dense_without_its_dead_parts_takes_a_dense_product():
    is_live = (torch.arange(40)[:, None] % 5 == 0) & (torch.arange(30) % 3 == 0)
    mask, pattern, x, values, bias, _ = make_problem(40, 30, 70, 1.0 * is_live)
    expected = dense_linear(x, values, mask, bias)
    x[:, 1] = torch.nan
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        y = linear(x, values, pattern, bias)
    products = [event.input_shapes[1:3] for event in profile.events() if "addmm" in event.name]
    assert products == [[[70, 10], [10, 8]]]
    assert_close([y], [expected])
