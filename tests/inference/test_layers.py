"""The fused kernels equal dense float64 arithmetic, for any geometry and layout."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg
from maskgrad import kernels
from maskgrad.inference import fuse
from maskgrad.kernels import Activation, ConstantWeight, Window
from tests.inference.helpers import check, fuse_and_check, operations, prepare
from tests.kernels.convolution_oracle import cases
from tests.kernels.oracle import assert_close, dense_linear, make_problem

ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.Hardtanh(-0.5, 2.0), nn.SiLU(), nn.SiLU(True)),
    *(nn.GELU(), nn.GELU("tanh"), nn.Hardswish()),
]


def constant_weight(pattern, values, bias):
    return ConstantWeight(*pattern.coordinates(), values, bias, pattern.columns)


def between_nans(tensor):
    """The same tensor, placed so that a read outside it shows in the result."""
    memory = torch.full((tensor.numel() + 512,), torch.nan)
    return memory.as_strided(tensor.shape, tensor.stride(), 256).copy_(tensor)


@pytest.fixture
def any_size(monkeypatch):
    for name in ("_MIN_TOKENS", "_MIN_PIXELS", "_MIN_BATCHED_PIXELS"):
        monkeypatch.setattr(kernels.fused, name, 1)
    monkeypatch.setattr("maskgrad.kernels.cpu.fused.calls._LAUNCH_COST", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", [kernels.FusedConvolution, kernels.DenseConvolution])
def test_any_convolution(kind, any_size):
    @given(cases(), st.booleans(), st.booleans(), st.integers(1, 3))
    def run(case, has_residual, channels_last, threads):
        torch.set_num_threads(threads)
        rank, options = case.mask.dim() - 2, case.options
        sizes = (case.mask.shape[2:], options["stride"], options["padding"], options["dilation"])
        pairs = [
            (*[one] * (2 - rank), *each) for one, each in zip((1, 1, 0, 1), sizes, strict=True)
        ]
        weight = constant_weight(case.pattern, case.values, case.bias)
        window, channels_last = Window(*pairs, options["groups"]), channels_last and rank == 2
        product = kind(weight, Activation(low=0), window, rank, channels_last)
        x, expected = between_nans(case.x), case.dense(*(t.double() for t in case[3:6]))
        residual = between_nans(torch.randn_like(product(x))) if has_residual else None
        assert_close(
            [product(x, residual)], [(expected + residual if has_residual else expected).relu()]
        )

    run()


def test_any_linear_product(any_size):
    sizes = st.integers(1, 20) | st.integers(1, 700)

    @given(sizes, sizes, st.integers(1, 150), st.tuples(*[st.booleans()] * 3), st.integers(1, 3))
    def run(rows, columns, tokens, flags, threads):
        torch.set_num_threads(threads)
        (has_residual, is_transposed, any_layout), density = flags, torch.rand(rows, 1) * 1.4 - 0.2
        mask, pattern, x, values, bias, residual = make_problem(rows, columns, tokens, density)
        product = kernels.FusedLinear(constant_weight(pattern, values, bias), Activation("gelu"))
        expected = dense_linear(x.double(), values.double(), mask, bias.double())
        expected = nn.functional.gelu(expected + residual if has_residual else expected)
        x = between_nans(x.T.contiguous().T if is_transposed else x)
        assert_close([product(x, residual if has_residual else None, any_layout)], [expected])

    run()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_is_folded_and_right_for_any_number(activation):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.eye(4)
    extremes = torch.tensor([1e-30, 50, 88, 89, 1e4, 1e30, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-20, 20, 4000), extremes, -extremes]).view(-1, 4)
    fast = fuse(nn.Sequential(layer, activation), x)
    # Torch's own kernels disagree on whether GELU makes NaN of inf.
    is_inf = x.isinf() & isinstance(activation, nn.GELU)
    actual, expected = fast(x)[~is_inf], activation(x.double()).float()[~is_inf]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    assert operations(fast, x) <= {"empty"}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_nearly_full_convolution_has_its_norm_folded_too(activation):
    model, x = (
        nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), activation),
        torch.randn(2, 4, 9, 9),
    )
    fast, _ = fuse_and_check(model, 4 * x, density=0.9)
    assert {"conv2d", "batch_norm"} & operations(fast, x) == {"conv2d"}


@pytest.mark.parametrize(("density", "groups"), [(0.3, 1), (0.9, 1), (0.5, 20)])
def test_nan_reaches_only_connected_outputs(density, groups):
    packed, twin = prepare(nn.Conv2d(20, 20, 3, padding=1, groups=groups), density)
    x = torch.randn(2, 20, 9, 9)
    x[0, 1, 3, 8] = x[0, 0, 0, 0] = torch.nan
    reached = torch.conv2d(x.isnan().float(), (twin.weight != 0).float(), None, 1, 1, 1, groups) > 0
    assert fuse(packed, x)(x).isnan().equal(reached)


@given(
    *[st.tuples(st.integers(1, most), st.integers(1, most)) for most in (4, 3, 2, 60)],
    st.booleans(),
)
def test_max_pooling(size, stride, dilation, extra, pads):
    pool = nn.MaxPool2d(size, stride, tuple(taps // 2 * pads for taps in size), dilation)
    x = torch.randn(2, 3, *(more + 2 * taps for more, taps in zip(extra, size, strict=True))) - 2
    x[0, 1, 1, 1] = torch.nan
    fast = fuse(pool, x)
    torch.testing.assert_close(fast(between_nans(x)), pool(x), rtol=0, atol=0, equal_nan=True)


class Doubling(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * 2


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding="same", dilation=2), (2, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, (3, 5), padding=(0, 2)), (2, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 4, padding="same"), (2, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4), (2, 4, 19, 19)),
        (lambda: nn.Conv2d(4, 6, 3), (4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 3), (0, 4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 3), (5, 4, 3, 3)),
        (lambda: nn.Conv1d(4, 6, 5, 2, 3), (2, 4, 90)),
        (lambda: nn.Conv3d(4, 6, 3), (2, 4, 5, 6, 7)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2), (2, 4, 9, 9)),
        (lambda: Doubling(4, 6, 3), (2, 4, 9, 9)),
        (lambda: Standardised(4, 6, 3), (2, 4, 9, 9)),
        (lambda: nn.Linear(9, 7), (9,)),
        (lambda: nn.Linear(9, 7), (2, 3, 4, 9)),
        (lambda: nn.Linear(9, 7), (0, 9)),
        (lambda: nn.LSTM(9, 7), (5, 8, 9)),
        (lambda: nn.Sequential(nn.Conv2d(4, 6, 1), nn.MaxPool2d(2, ceil_mode=True)), (2, 4, 9, 9)),
        (lambda: nn.Sequential(nn.Linear(9, 7), nn.BatchNorm1d(7), nn.ReLU()), (12, 9)),
        (lambda: nn.Sequential(nn.Linear(9, 7), nn.BatchNorm1d(7)), (12, 7, 9)),
        (lambda: nn.Sequential(nn.Conv1d(7, 7, 1), nn.BatchNorm1d(20)), (7, 20)),
        (lambda: nn.Sequential(nn.Conv1d(7, 7, 1), nn.BatchNorm1d(7, affine=False)), (2, 7, 20)),
        (
            lambda: nn.Sequential(nn.Conv1d(7, 7, 1), nn.BatchNorm1d(7, track_running_stats=False)),
            (2, 7, 20),
        ),
    ],
)
def test_every_kind_of_layer_is_right_whether_or_not_it_has_a_kernel(layer, shape):
    fuse_and_check(layer(), torch.randn(shape))


@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_the_model_s_memory_format(weight_format, input_format):
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Conv2d(6, 5, 1))
    packed, twin = prepare(model.to(memory_format=weight_format))
    x = torch.randn(2, 4, 9, 9)
    fast, x = fuse(packed, x), x.contiguous(memory_format=input_format)
    check(fast, twin, x)
    assert fast(x).stride() == packed(x).stride()


def test_sparse_layers_frozen_elements_and_gates():
    model = nn.Sequential(
        mg.SparseLinear(9, 8, torch.rand(8, 9) < 0.4),
        mg.pack(mg.freeze(nn.Linear(8, 8), {"weight": mg.at[:4]})),
        nn.Linear(8, 8),
    )
    mg.add_gates(model[2], mg.gates.HardConcrete)
    x = torch.randn(20, 9)
    fast = fuse(model, x)
    assert_close([fast(x)], [model.eval()(x).detach()])
    assert operations(fast, x) <= {"empty", "movedim", "permute", "as_strided"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_and_autocast_give_the_packed_model_s_bits(dtype):
    packed, _ = prepare(nn.Sequential(nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 7)))
    x = torch.randn(20, 9)
    fast = fuse(packed, x)
    with torch.autocast("cpu"):
        assert fast(x).equal(packed(x))
    assert fuse(packed.to(dtype), x.to(dtype))(x.to(dtype)).equal(packed(x.to(dtype)))


@pytest.mark.parametrize("lanes", [4, 16])
def test_registers_of_other_widths(lanes, monkeypatch):
    """LLVM splits wide vectors, so any processor can run the code for SSE, NEON and AVX-512."""
    from maskgrad.kernels.cpu.fused import calls, pooling

    machine = calls.host()._replace(lanes=lanes)
    for module in (calls, pooling):
        monkeypatch.setattr(module, "host", lambda: machine)
    monkeypatch.setattr(pooling, "_plan", pooling._plan.__wrapped__)
    convolutions = nn.Conv2d(3, 21, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(21, 7, 3, 1, 1)
    model = nn.Sequential(*convolutions, nn.Linear(19, 37), nn.ReLU(), nn.Linear(37, 18))
    fuse_and_check(model, torch.randn(2, 3, 21, 75))
