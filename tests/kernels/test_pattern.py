import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskgrad import MaskError
from maskgrad.kernels import Pattern, linear, lookup, use_backend
from maskgrad.kernels.formats.compressed import compressed_rows
from tests.kernels.oracle import assert_close, dense_linear, make_problem, results

BAD_POSITIONS = {
    "runs from 0 to 6": torch.tensor([0, 2, 6]),
    "runs from -1 to 3": torch.tensor([-1, 2, 3]),
    "not sorted": torch.tensor([3, 2**40, 4]),
    "repeats": torch.tensor([1, 1, 2]),
    "dtype torch.float32": torch.tensor([0.0, 1.0, 2.0]),
    r"shape \(1, 3\)": torch.tensor([[0, 1, 2]]),
}


@pytest.mark.parametrize("message", BAD_POSITIONS)
def test_bad_positions_never_reach_a_kernel(message):
    with pytest.raises(MaskError, match=message):
        Pattern(BAD_POSITIONS[message], (2, 3))
    with pytest.raises(MaskError, match=message):
        torch.ops.maskgrad.linear(
            torch.ones(1, 3), torch.ones(3), None, BAD_POSITIONS[message], 2, 3
        )


@pytest.mark.parametrize("shape", [(-1, 3), (2**32, 2**31)])
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(MaskError, match="cannot have shape"):
        Pattern(torch.tensor([0]), shape)


def test_pattern_does_not_share_the_caller_s_tensor():
    positions = torch.tensor([0, 4])
    pattern = Pattern(positions, (2, 3))
    positions += 1
    pattern.positions.zero_()
    assert pattern.positions.tolist() == [0, 4]


@given(st.integers(0, 40), st.integers(0, 70), st.sampled_from([0.0, 0.01, 0.05, 0.5, 1.0]))
def test_either_form_gives_back_what_it_was_given(rows, columns, density):
    mask, pattern, _, values, *_ = make_problem(rows, columns, 1, density)
    assert pattern.data.nbytes == min(4 * int(mask.sum()), rows * -(-columns // 8))
    positions, dense = mask.flatten().nonzero().flatten(), torch.zeros(rows, columns)
    dense[mask] = values
    for copied in [
        Pattern.from_data(pattern.data, mask.shape),
        Pattern.from_data(positions, mask.shape),
        pickle.loads(pickle.dumps(pattern)),
    ]:
        assert copied.equals(pattern) and len(copied) == len(values)
        assert copied.positions.dtype == torch.int64 and copied.positions.equal(positions)
        assert copied.to_mask().equal(mask) and copied.to_dense(values).equal(dense)
        assert copied.gather(dense).equal(values)


@pytest.mark.parametrize(
    ("data", "message"), [([1, 2, 3], r"has shape \(3,\)"), ([1, 8], "beyond the last column")]
)
def test_a_bad_bitmap_never_reaches_a_kernel(data, message):
    data = torch.tensor(data, dtype=torch.uint8)
    with pytest.raises(MaskError, match=message):
        Pattern.from_data(data, (2, 3))
    with pytest.raises(MaskError, match=message):
        torch.ops.maskgrad.linear(torch.ones(1, 3), torch.ones(2), None, data, 2, 3)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("columns", "message"), [(3, "beyond the last"), (99, "runs from")])
def test_an_edit_in_place_is_checked_and_takes_effect(columns, message):
    pattern = Pattern(torch.tensor([0]), (2, columns))
    x, values = torch.arange(1.0, columns + 1), torch.ones(1)
    assert linear(x, values, pattern).tolist() == [1, 0]
    pattern.data.copy_(Pattern(torch.tensor([columns + 2]), (2, columns)).data)
    assert linear(x, values, pattern).tolist() == [0, 3]
    pattern.data[0] = 255
    with pytest.raises(MaskError, match=message):
        linear(x, values, pattern)
    with pytest.raises(MaskError, match=message):
        lookup(torch.tensor([0]), values, pattern)
    with pytest.raises(MaskError, match=message):
        pickle.loads(pickle.dumps(pattern))


def test_an_edit_of_indices_that_torch_cannot_see_is_harmless():
    pattern, x, values = Pattern(torch.tensor([0]), (2, 99)), torch.arange(1.0, 100), torch.ones(1)
    linear(x, values, pattern)
    pattern.data.numpy()[0] = 10**9
    assert linear(x.expand(40, 99), values, pattern)[0].tolist() == [1, 0]


@use_backend("auto")
def test_no_indices_are_derived_from_a_bitmap_that_was_edited_unseen():
    problem = make_problem(20, 32, 1, 0.4)
    linear(problem.x, problem.values, problem.pattern)
    problem.pattern.data.numpy()[:] = 255
    with pytest.raises(MaskError, match="without torch's knowledge"):
        linear(problem.x.expand(40, 32), problem.values, problem.pattern)


def test_an_edit_between_forward_and_backward_raises():
    pattern = Pattern(torch.tensor([0]), (2, 3))
    y = linear(torch.ones(3), torch.ones(1, requires_grad=True), pattern)
    pattern.data[0] = 2
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("least_elements", [0, 10**6])
@pytest.mark.parametrize("density", [0.0, 0.02, 0.5, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_copies_to_and_from_dense_and_their_gradients(dtype, density, least_elements, monkeypatch):
    monkeypatch.setattr("maskgrad.kernels.pattern._MIN_KERNEL_ELEMENTS", least_elements)
    mask, pattern, base, values, *_ = make_problem(20, 30, 20, density, dtype)
    grad = torch.randn(30, 20).to(dtype).T
    for function, oracle, leaf, upstream in [
        (pattern.to_dense, torch.zeros_like(base).masked_scatter, values, grad),
        (lambda v: pattern.to_dense(v, base), base.masked_scatter, values, grad),
        (pattern.gather, lambda mask, dense: dense[mask], grad, values),
    ]:
        expected = results(partial(oracle, mask), [leaf], upstream, [True])
        actual = results(function, [leaf], upstream, [True])
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("density", [0.02, 0.5])
def test_either_form_compiles_and_exports(density, monkeypatch):
    monkeypatch.setattr("maskgrad.kernels.pattern._MIN_KERNEL_ELEMENTS", 0)
    mask, pattern, x, values, _, _ = make_problem(20, 30, 4, density)
    ids = torch.tensor([3, 3, 7])

    class Uses(torch.nn.Module):
        def forward(self, x, values):
            dense = pattern.to_dense(values)
            return linear(x, values, pattern), lookup(ids, values, pattern), dense

    def expected(x, values):
        dense = torch.zeros(20, 30).masked_scatter(mask, values)
        return dense_linear(x, values, mask), dense[ids], dense

    def run(function):
        leaves = x.clone().requires_grad_(), values.clone().requires_grad_()
        outputs = function(*leaves)
        grads = torch.autograd.grad(sum(output.square().sum() for output in outputs), leaves)
        return [tensor.detach() for tensor in (*outputs, *grads)]

    compiled = torch.compile(Uses(), fullgraph=True, backend="aot_eager")
    for function in (compiled, torch.export.export(Uses(), (x, values)).module()):
        assert_close(run(function), run(expected))


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cpu]
    storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@use_backend("auto")
def test_inference_never_keeps_a_tenth_more_than_the_dense_weight(dtype):
    def infer(density, dead=0):
        density = density * (torch.arange(256) >= dead)
        _, pattern, x, values, *_ = make_problem(256, 256, 200, density, dtype)
        x[-1, -1] = torch.nan
        for batch in (1, 3, 24, 199, 200):
            linear(x[:batch], values, pattern)
        for batch in (1, 3, 24, 199):
            linear(x[:batch], values, pattern, transpose=False)
        return pattern, values

    layers = [infer(*case) for case in [(0.39,), (0.44,), (0.6,), (0.99,), (1.0,), (0.99, 27)]]
    layers.append(infer(0.5))
    after = live_bytes()
    for limit in [0.62 if dtype == torch.bfloat16 else 1.1] + [1.1] * 6:
        del layers[-1]
        before, after = after, live_bytes()
        assert 0 < before - after <= limit * 256 * 256 * dtype.itemsize


@pytest.mark.usefixtures("backend")
def test_a_pattern_from_inference_mode_can_train():
    with torch.inference_mode():
        pattern = copy.deepcopy(Pattern(torch.tensor([1]), (4, 4)))
        linear(torch.ones(3, 4), torch.ones(1), pattern)
    values = torch.ones(1, requires_grad=True)
    linear(torch.ones(3, 4), values, pattern).sum().backward()
    assert values.grad.tolist() == [3]


@pytest.mark.parametrize("columns", [3, 99])
def test_index_arrays_are_built_once_and_die_with_the_pattern(columns):
    pattern, cpu = Pattern(torch.tensor([1]), (2, columns)), torch.device("cpu")
    matrix = weakref.ref(compressed_rows(pattern.data, 2, columns, cpu))
    assert compressed_rows(pattern.data.detach(), 2, columns, cpu) is matrix()
    del pattern
    gc.collect()
    assert matrix() is None


def test_columns_beyond_int32_get_wide_indices():
    matrix = compressed_rows(torch.tensor([2**33 + 2**32]), 2, 2**33, torch.device("cpu"))
    assert (matrix.starts.tolist(), matrix.narrow_columns.tolist()) == ([0, 0, 1], [2**32])


def test_an_unknown_back_end_is_refused():
    with pytest.raises(MaskError, match="'cuda' is unknown"), use_backend("cuda"):
        pass
