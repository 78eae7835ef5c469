"""Each of the CPU's back ends for `linear`, called whether or not it would be chosen."""

import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskgrad.kernels import linear
from maskgrad.kernels.backends import dense
from maskgrad.kernels.backends.interfaces import LINEAR
from maskgrad.kernels.backends.registry import Registry, use_backend
from maskgrad.kernels.cpu import linear as cpu
from maskgrad.kernels.cpu.rowwise import bitmap
from maskgrad.kernels.formats.compressed import compressed_rows
from tests.kernels.oracle import assert_close, check, dense_results, make_problem
from tests.kernels.test_tiled import run_python

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
widths = st.integers(1, 70) | st.integers(1000, 1100)
densities = st.sampled_from([0.02, 0.3, 0.6, 0.97, 1.0])


def matrix_of(problem):
    return compressed_rows(problem.pattern.data, *problem.pattern.shape, torch.device("cpu"))


def check_kernels(kernels, problem):
    """In float32, where the values' own dtype must cost no precision."""
    matrix, (x, values, bias, grad) = matrix_of(problem), problem[2:]
    if matrix.entries:
        y, grad_x, grad_values, _ = dense_results(problem)
        assert_close([kernels.forward(matrix, x, values, bias)], [y])
        assert_close([kernels.forward(matrix, x, values, None)], [y - bias])
        assert_close(kernels.backward(matrix, grad, x, values), [grad_x, grad_values])
        assert_close(kernels.backward(matrix, grad, None, values)[:1], [grad_x])
        assert_close(kernels.backward(matrix, grad, x, None)[1:], [grad_values])


@given(st.integers(1, 80), widths, st.integers(2, 9), densities, dtypes, st.integers(1, 3))
def test_every_back_end_matches_dense_float64(rows, columns, batch, density, dtype, threads):
    density = density * (torch.arange(rows) % 5 != 3)[:, None]
    single, several = (make_problem(rows, columns, n, density, dtype) for n in (1, batch))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bitmap, "_MIN_PARALLEL_ELEMENTS", 0)
        torch.set_num_threads(threads)
        check_kernels(cpu.INDEXED_SAMPLE, single)
        check_kernels(cpu.BITMAP_SAMPLE, single)
        check_kernels(cpu.BITMAP_BATCH, several)
        check_kernels(cpu.DENSE, several)


@pytest.mark.parametrize("batch", [66, 91, 92])
def test_a_batch_that_outgrows_the_cache(batch):
    check_kernels(cpu.BITMAP_BATCH, make_problem(37, 1050, batch, 0.6))


def test_columns_beyond_int16():
    check_kernels(cpu.INDEXED_SAMPLE, make_problem(3, 70_000, 1, 0.01))


@given(st.integers(1, 30), widths, densities, dtypes)
def test_copies_to_and_from_dense_are_exact(rows, columns, density, dtype):
    problem = make_problem(rows, columns, 1, density, dtype)
    matrix, weight = matrix_of(problem), torch.randn(rows, columns).to(dtype)
    if matrix.entries:
        assert dense.from_dense(matrix, weight).equal(weight[problem.mask])
        assert dense.to_dense(matrix, weight[problem.mask]).equal(weight * problem.mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batch", [1, 5])
def test_special_values_reach_their_own_rows_only(dtype, batch):
    mask, pattern, x, values, *_ = make_problem(9, 100, batch, 0.6, dtype)
    firsts = mask.sum(1).cumsum(0)[:4]
    values[firsts] = torch.tensor([torch.nan, torch.inf, -torch.inf, 2**-20], dtype=dtype)
    x = x.abs().float()
    x[0, 50] = torch.inf
    terms = x[:, None].double() * pattern.to_dense(values).double()
    expected = terms.where(mask, 0).sum(2).float()
    actual = linear(x, values, pattern)
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("byte", [0, 255])
def test_an_overwritten_bitmap_keeps_every_kernel_within_the_values(byte):
    problem = make_problem(40, 203, 5, 0.5)
    matrix, count = matrix_of(problem), len(problem.values)
    problem.pattern.data.numpy()[:] = byte
    memory = torch.full((count + 512,), torch.nan)
    values, block = memory[256:-256].fill_(1), torch.ones(42, 203)
    x, grad = problem.x.abs(), problem.grad
    bitmap.expand(matrix, values, 0, block[1:-1])
    outputs = []
    for kernels, samples in [(cpu.BITMAP_SAMPLE, 1), (cpu.BITMAP_BATCH, 5)]:
        outputs.append(kernels.forward(matrix, x[:samples], values, None))
        outputs.append(kernels.backward(matrix, grad[:samples], None, values)[0])
    assert all(output.isfinite().all() for output in [block, *outputs]) and block[[0, -1]].all()
    bitmap.collect(matrix, values, 0, block[1:-1])
    assert memory[:256].isnan().all() and memory[-256:].isnan().all()


def test_the_dense_product_of_onednn(monkeypatch):
    monkeypatch.setattr(cpu, "_ONEDNN_SAMPLES", range(10_000))
    monkeypatch.setattr(cpu, "_MIN_ONEDNN_ELEMENTS", 0)
    monkeypatch.setattr(dense, "_BLOCK_ELEMENTS", 1)
    with torch.autocast("cpu", torch.bfloat16):
        check_kernels(cpu.DENSE, make_problem(600, 35, 30, 0.7))


def test_a_processor_with_bf16_products_uses_them(monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16_product", lambda: True)
    problem = make_problem(45, 70, 40, 0.5, torch.bfloat16)
    assert LINEAR.choose(matrix_of(problem), problem.x, problem.values, "forward") is cpu.DENSE_BF16
    check(problem, tolerance=2**-8)


@pytest.mark.parametrize(
    ("density", "batch", "forward", "backward"),
    [
        (0.05, 1, "INDEXED_SAMPLE", "INDEXED_SAMPLE"),
        (0.05, 512, "TILES", "TILES"),
        (0.8, 1, "BITMAP_SAMPLE", "BITMAP_SAMPLE"),
        (0.8, 16, "BITMAP_BATCH", "BITMAP_BATCH"),
        (0.8, 512, "DENSE", "DENSE"),
        (1.0, 64, "DENSE", "DENSE"),
    ],
)
def test_the_choice_follows_the_density_and_the_batch(density, batch, forward, backward):
    problem = make_problem(200, 200, batch, density)
    matrix = matrix_of(problem)
    assert LINEAR.choose(matrix, problem.x, problem.values, "forward") is getattr(cpu, forward)
    assert LINEAR.choose(matrix, problem.grad, problem.values, "backward") is getattr(cpu, backward)


def test_a_registry_chooses_by_device_dtype_condition_and_priority():
    registry, matrix = Registry(), matrix_of(make_problem(4, 4, 1, 0.5))
    registry.register("any", torch_only=True)
    registry.register("meta", device="meta", priority=1)
    registry.register("wide", dtypes=[torch.float32], serves=lambda m, x: len(x) > 2, priority=2)
    registry.defer(lambda: registry.register("late", dtypes=[torch.int8], priority=1), device="cpu")
    batches = [torch.ones(1), torch.ones(3), torch.ones(1, device="meta"), torch.ones(3).char()]
    assert [registry.choose(matrix, x) for x in batches] == ["any", "wide", "meta", "late"]
    with use_backend("torch"):
        assert {registry.choose(matrix, x) for x in batches} == {"any"}


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="names x86")
def test_half_precision_without_the_instructions_for_it():
    code = """
import torch
from maskgrad.kernels import Pattern, linear
values = torch.arange(-2**15, 2**15).short().view(torch.float16)
rows = torch.arange(2**16)
y = linear(torch.ones(8), values, Pattern(rows * 8 + rows % 8, (2**16, 8)))
torch.testing.assert_close(y, values.float(), rtol=0, atol=0, equal_nan=True)
check(make_problem(30, 203, 1, 0.7, torch.float16), tolerance=2**-10)
"""
    run_python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
