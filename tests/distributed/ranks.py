"""Worker processes that stay alive between tests, since starting them takes most of the time."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from maskgrad import MaskWarning

PATIENCE = 600
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Ranks:
    """`run(function, *arguments)` calls a top-level function on every rank."""

    def __init__(self, size):
        self.size = size
        self.workers = {}

    def run(self, function, *arguments):
        if not self.workers:
            self._start()
        for pipe in self.workers:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in self.workers if pipe not in results]:
            ready = wait(waiting, PATIENCE)
            failure, result = _receive(ready[0]) if ready else ("The ranks hang.", None)
            if failure:
                # The other ranks may be waiting in a collective.
                self.close()
                pytest.fail(failure, pytrace=False)
            results[ready[0]] = result
        return [results[pipe] for pipe in self.workers]

    def close(self):
        for process in self.workers.values():
            process.kill()
            process.join()
        if self.workers:
            self.folder.cleanup()
        self.workers = {}

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self.folder.name)
            self.workers[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self.workers[ours].start()


def _receive(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return "A rank died.", None


def _serve(pipe, rank, size, folder):
    torch.set_num_threads(1)
    if size > 1:
        os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(os.path.join(folder, "store"), size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=PATIENCE),
        )
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=MaskWarning)
                pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((f"On rank {rank}:\n{traceback.format_exc()}", None))
