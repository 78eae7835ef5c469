"""Runs a compiled kernel on as many threads as `torch.get_num_threads()` allows.

A kernel is a serial C function that claims tasks from an atomic counter until none is left, so any
number of threads may enter it. What a task computes never depends on which thread claims it.
Numba's own threading is avoided: it resets torch's thread count, and kills forked workers.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, Any, Generic, TypeVar, cast

import torch
from numba.core.ccallback import CFunc
from torch import Tensor

from maskgrad import _torch
from maskgrad.kernels.backends import IMPORTING_PROCESS

# The types of a job's fields, besides `int` and named tuples. Python writes a tensor, or None for
# the null pointer, where the kernel reads a pointer, and no one type describes both.
Floats = Annotated[Any, "contiguous float32"]
Indices = Annotated[Any, "contiguous int32"]
Bytes = Annotated[Any, "contiguous uint8"]

Fields = TypeVar("Fields", bound=tuple[object, ...])
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_KEPT_SCRATCH_FLOATS = 8 << 20
_THREAD_SCRATCH_FLOATS = 1 << 20  # With many threads, this much for each is kept instead.
_per_thread = threading.local()


class Kernel:
    """A compiled `void kernel(int64_t *header)`."""

    def __init__(self, compiled: CFunc) -> None:
        self.compiled = compiled  # Owns the machine code.
        self.address = cast(int, compiled.address)
        self.call = _Kernel(self.address)


class Job(Generic[Fields]):
    """A kernel with the part of its job that is the same for every call, encoded once."""

    def __init__(self, kernel: Kernel, fields: Fields, tasks: int) -> None:
        self.kernel, self.fields, self.tasks = kernel, fields, tasks
        self.header = array("q", [0, *_words(fields)])  # The task counter comes first.


def _words(field: object) -> list[int]:
    if isinstance(field, tuple):
        return [word for item in field for word in _words(item)]
    if isinstance(field, Tensor):
        return [field.data_ptr()]
    return [field if isinstance(field, int) else 0]


def launch(plan: Job[Fields], data: tuple[Tensor | None, ...]) -> None:
    """Run all tasks of `plan` on `data`, a named tuple of tensors, and wait for them."""
    kernel, tasks = plan.kernel, plan.tasks
    header = plan.header + array("q", [0 if item is None else item.data_ptr() for item in data])
    address = header.buffer_info()[0]
    threads = torch.get_num_threads()
    if tasks == 1 or threads == 1:
        kernel.call(address)
    # OpenMP's threads do not survive a fork, and its child would wait for them for ever.
    elif os.getpid() == IMPORTING_PROCESS and (parallel := find_openmp()):
        # Always use all threads: asking for fewer makes OpenMP end threads and restart them.
        parallel(kernel.address, address, threads, 0)
    else:
        _launch_on_python_threads(kernel, header, (plan, data), min(tasks, threads))


def scratch_memory(floats: int) -> Tensor:
    """Return scratch for the calling thread's next kernel. It is reused, to avoid page faults."""
    scratch = getattr(_per_thread, "scratch", None)
    if scratch is None or scratch.shape[0] < floats:
        scratch = torch.empty(floats, dtype=torch.float32, device="cpu")
        if floats <= max(_KEPT_SCRATCH_FLOATS, torch.get_num_threads() * _THREAD_SCRATCH_FLOATS):
            _per_thread.scratch = scratch
    return scratch


@functools.cache
def find_openmp() -> Callable[..., None] | None:
    """`GOMP_parallel` of the OpenMP runtime that torch uses, whose threads are already awake."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(_torch.extension_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _launch_on_python_threads(
    kernel: Kernel, header: "array[int]", job: object, threads: int
) -> None:
    # Each thread keeps the job alive, since Ctrl-C may end the wait below while it still runs.
    def work(job: object = job) -> None:
        kernel.call(header.buffer_info()[0])

    helpers: list[Future[None]] = []
    # While the interpreter shuts down no thread can start, and this one does all the tasks.
    with contextlib.suppress(RuntimeError):
        pool = _thread_pool(os.getpid())
        for _ in range(threads - 1):
            helpers.append(pool.submit(work))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _thread_pool(process: int) -> ThreadPoolExecutor:
    """One pool per process id: a forked child inherits the pool but none of its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="maskgrad")
