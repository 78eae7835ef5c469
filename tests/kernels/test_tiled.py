"""The Numba back end's schedules, launchers and start-up."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import maskgrad
from maskgrad.kernels import linear
from maskgrad.kernels.cpu.jit import launcher
from maskgrad.kernels.cpu.jit.host import Host, host
from maskgrad.kernels.cpu.tiled import calls, entries, rules, stencil
from maskgrad.kernels.cpu.tiled.walk import PRODUCT, SAMPLED, SCATTERED
from maskgrad.kernels.formats.compressed import compressed_rows
from maskgrad.kernels.window import Window
from tests.kernels import convolution_oracle
from tests.kernels.oracle import check, make_problem, sparse_results

HOSTS = [Host(16, 32, 1 << 20, 16), Host(8, 16, 512 << 10, 8), Host(4, 32, 2 << 20, 4)]
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


@pytest.fixture(params=["openmp", "portable"])
def any_launcher(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(launcher, "find_openmp", lambda: None)
    elif launcher.find_openmp() is None:
        pytest.skip("torch has no GNU OpenMP here")
    torch.set_num_threads(2)


def large_problem(seed=0):
    return make_problem(700, 500, 128, 0.1, seed=seed)


def same_bits(first, second):
    return all(a.equal(b) for a, b in zip(first, second, strict=True))


def matrix_of(pattern):
    return compressed_rows(pattern.data, *pattern.shape, torch.device("cpu"))


def forget_choices():
    rules.choose_split.cache_clear()
    rules.choose_blocking.cache_clear()


@contextlib.contextmanager
def small_machine(threads):
    """Small caches and free threads make small problems take the paths of large ones."""
    scratch = []

    def guarded_scratch(floats):
        scratch.append(torch.full((floats + 512,), torch.nan))
        return scratch[-1][256:-256]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "host", lambda: host()._replace(cache_bytes=8 << 10))
        patch.setattr(calls, "scratch_memory", guarded_scratch)
        patch.setattr(rules, "_LAUNCH_COST", 0)
        patch.setattr(rules, "_CALL_COST", 0)
        patch.setattr(rules, "_MIN_SEGMENT", 2)
        patch.setattr(rules, "_NEAR_CACHE_BYTES", 2 << 10)
        torch.set_num_threads(threads)
        forget_choices()
        yield
    forget_choices()
    assert all(memory[:256].isnan().all() and memory[-256:].isnan().all() for memory in scratch)


@given(convolution_oracle.cases(), st.integers(1, 7), st.booleans(), st.booleans())
def test_every_split_of_a_convolution_matches_float64(case, threads, needs_x, needs_values):
    with small_machine(threads), convolution_oracle.never_dense():
        convolution_oracle.check(case, (needs_x, needs_values, True))


@given(
    st.integers(1, 400),
    st.integers(1, 400),
    st.sampled_from([1, 3, 16, 17, 61, 129, 300]),
    st.integers(1, 7),
    st.booleans(),
    st.tuples(st.booleans(), st.booleans(), st.just(True)),
)
def test_every_split_and_block_size_matches_float64(rows, columns, batch, threads, skewed, needs):
    density = 0.9 ** torch.arange(rows)[:, None] if skewed else 0.2
    with small_machine(threads):
        check(make_problem(rows, columns, batch, density), needs)


@pytest.mark.usefixtures("any_launcher")
@pytest.mark.parametrize(("batch", "density"), [(1, 0.1), (1, 0.7), (16, 0.1), (256, 0.1)])
def test_the_same_thread_count_gives_the_same_bits(batch, density):
    torch.set_num_threads(3)
    problem = make_problem(700, 500, batch, density)
    check(problem)
    first = sparse_results(problem)
    assert all(same_bits(first, sparse_results(problem)) for _ in range(5))
    assert same_bits(first, sparse_results(make_problem(700, 500, batch, density)))


@pytest.mark.usefixtures("any_launcher")
def test_several_python_threads_at_once():
    problem = large_problem()
    problems = [problem._replace(x=torch.randn_like(problem.x)) for _ in range(4)] * 5
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        results = list(pool.map(sparse_results, problems))
    assert all(map(same_bits, results, map(sparse_results, problems)))


@pytest.mark.parametrize("threads", [1, 3])
def test_obeys_the_thread_count_and_leaves_it_alone(threads, monkeypatch):
    teams = []

    def parallel(kernel, header, team, flags):
        teams.append(team)
        launcher._Kernel(kernel)(header)

    monkeypatch.setattr(launcher, "find_openmp", lambda: parallel)
    torch.set_num_threads(threads)
    check(large_problem())
    assert teams == ([] if threads == 1 else [3, 3]) and torch.get_num_threads() == threads


def test_the_portable_launcher_runs_its_helpers_side_by_side():
    meeting = threading.Barrier(2, timeout=30)

    class Meeting:
        address = launcher.ctypes.cast(
            callback := launcher._Kernel(lambda _: arrived.append(meeting.wait())),
            launcher.ctypes.c_void_p,
        ).value

    arrived = []
    launcher._launch_on_python_threads(launcher.Kernel(Meeting), launcher.array("q", [0]), None, 2)
    assert sorted(arrived) == [0, 1]


@needs_fork
@pytest.mark.usefixtures("any_launcher")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_after_the_parent_has_used_its_threads():
    problem = large_problem()

    def product(_=None):
        return linear(problem.x, problem.values, problem.pattern)

    expected = product()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    for y in DataLoader(range(2), collate_fn=product, **options):
        torch.testing.assert_close(y, expected)

    # Unlike a DataLoader's worker, a plain child keeps its parent's thread count.
    def compare():
        os._exit(0 if (product().numpy() == expected.numpy()).all() else 1)

    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_threads_get_equal_work_on_a_skewed_pattern():
    density = 1 / torch.arange(1, 2001)[:, None].sqrt()
    matrix = matrix_of(make_problem(2000, 3000, 1, density).pattern)
    starts = matrix.starts.numpy()
    cuts = entries.balance_channels(starts, 4)
    shares = torch.from_numpy(starts[cuts]).diff() / matrix.entries
    assert cuts[1] < 250 and (shares - 0.25).abs().max() < 0.03


def split_for(machine, mode, threads, samples, size=1, window=Window()):  # noqa: B008
    images = stencil.Images(samples, 512, size, size, True)
    geometry = stencil.make_stencil(window, images, images, False)
    return rules.choose_split(geometry, 512 * 512 * window.taps // 20, mode, threads, machine)


@pytest.mark.parametrize("machine", HOSTS)
def test_rules_follow_the_registers_and_the_batch(machine):
    for mode in (PRODUCT, PRODUCT | SAMPLED):
        split = split_for(machine, mode, 8, 4096)
        assert (split.vectors, split.lanes) == (8, machine.lanes)
        assert split.groups * split.ranges == 8
    for samples in range(2, 2 * machine.lanes + 1):  # One sample has kernels of its own.
        split = split_for(machine, SCATTERED, 8, samples)
        assert min(samples, machine.lanes) <= split.vectors * split.lanes < 4 * samples


@pytest.mark.parametrize("machine", HOSTS)
def test_far_taps_take_no_room_for_the_pixels_between_them(machine):
    window = Window((3, 3), padding=(36, 36), dilation=(36, 36))
    split = split_for(machine, PRODUCT, 2, 1, 33, window)
    lengths = [stencil.Taps(1, window.offsets(0)).lay_out(each)[0].size for each in split.patch]
    assert lengths == [3 * each for each in split.patch]


def run_python(code, **environment):
    root = Path(__file__).parents[2]
    paths = [environment.pop("PYTHONPATH", str(Path(maskgrad.__file__).parents[1])), str(root)]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA")}
    environment = inherited | environment | {"PYTHONPATH": os.pathsep.join(paths)}
    prelude = "from tests.kernels.oracle import check, make_problem\n"
    command = [sys.executable, "-W", "error", "-c", prelude + code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


FORWARD_ONCE = """
import sys
assert "numba" not in sys.modules
check(make_problem(9, 9, 4, 0.3), (False, False, False))
assert "torch._dynamo" not in sys.modules
from maskgrad.kernels.cpu.tiled.walk import PRODUCT, walk_kernel
print(walk_kernel(1, 4, PRODUCT, 16, False).compiled.cache_hits)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the user's cache through XDG")
def test_an_install_that_cannot_be_written_to_caches_elsewhere_or_not_at_all(tmp_path):
    # A file in the place of each folder stops root too, which permissions would not.
    package = Path(maskgrad.__file__).parent
    shutil.copytree(package, tmp_path / "maskgrad", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "maskgrad/kernels/cpu/tiled/__pycache__").touch()
    (tmp_path / "blocked").touch()

    def cache_hits(folder):
        cache = str(tmp_path / folder)
        return run_python(FORWARD_ONCE, PYTHONPATH=str(tmp_path), XDG_CACHE_HOME=cache)

    assert [cache_hits(folder) for folder in ("blocked", "user", "user")] == [["0"], ["0"], ["1"]]


def test_the_widest_registers_on_any_processor(monkeypatch):
    """LLVM splits the vectors that the processor cannot hold."""
    monkeypatch.setattr(calls, "host", lambda: HOSTS[0])
    for formats in ("", "x grad"):
        case = convolution_oracle.make_case((3, 21, 18, 18), 19, (3, 3), formats=formats)
        convolution_oracle.check(case)


@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("haswell", "+avx,+avx2,+fma", 8), ("generic", "", 4)]
)
def test_narrower_registers(name, features, lanes):
    if host().lanes <= lanes:
        pytest.skip("the other tests run on these registers")
    code = """
from maskgrad.kernels.cpu.jit.host import host
from tests.kernels import convolution_oracle
check(make_problem(300, 203, 125, 0.1))
check(make_problem(300, 203, 1, 0.7))
convolution_oracle.check(convolution_oracle.make_case((2, 9, 10, 10), 7, (3, 3), padding=1))
print(host().lanes)
"""
    assert run_python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == [str(lanes)]


COMPILE_TWICE = """
import io, sys
from maskgrad.kernels.cpu.tiled.walk import PRODUCT, walk_kernel
sys.stderr = terminal = io.StringIO()
terminal.isatty = lambda: {is_terminal}
walk_kernel(1, 4, PRODUCT, 16, False), walk_kernel(1, 4, PRODUCT, 32, False)
print(terminal.getvalue().count("maskgrad: compiling"))
"""


def test_a_terminal_is_told_once_and_only_of_a_real_compilation(tmp_path):
    def notices(is_terminal, folder):
        code = COMPILE_TWICE.format(is_terminal=is_terminal)
        return run_python(code, NUMBA_CACHE_DIR=str(tmp_path / folder))

    assert [notices(True, "a"), notices(True, "a"), notices(False, "b")] == [["1"], ["0"], ["0"]]


def test_batches_of_any_size_share_their_tables():
    problem = make_problem(64, 64, 200, 0.1)
    for samples in range(100, 200):
        linear(problem.x[:samples], problem.values, problem.pattern)
    jobs = matrix_of(problem.pattern).cache["jobs"].values()
    assert len({id(job.fields.gathered.sites) for job in jobs}) < 10 < len(jobs) < 100
