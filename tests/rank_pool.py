"""Real gloo ranks that outlive a test, so that the suite pays for start-up once."""

import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import psutil

from tests import clean_slate

# A device mesh's groups last as long as the process, each polling in a thread of its own.
# Hundreds of those would starve the tests.
_MOST_THREADS = 100
_DEADLINE_SECONDS = 500  # for ranks that compile, while another worker's tests share the cores
# Seconds for each rank. They are imported ahead if the collected tests use their package.
_SLOW_IMPORTS = {
    "transformers": [
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.modeling_auto",
        "transformers.trainer",
        "trainer.app.models.pretrained",
        "trainer.huggingface.adapter",
    ],
    "datasets": ["datasets"],
    "hypothesis": ["hypothesis.strategies"],
    "peft": ["peft"],
    "trl": ["trl.trainer.sft_trainer"],
}


class RankFailure(AssertionError):
    pass


@functools.cache
def _cached_groups(cp_sizes):
    from trainer.groups import CpGroups

    return CpGroups(cp_sizes, "cpu")


def shared_groups(cp_sizes):
    """Inside a rank: CP groups that later tests reuse."""
    return _cached_groups(tuple(cp_sizes))


def _serve(rank, world_size, store, connection):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
    )
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=150), world_size=world_size, rank=rank
    )
    while True:
        try:
            earlier_calls, module, name, args, kwargs = cloudpickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            function = getattr(importlib.import_module(module), name)
            if not earlier_calls:
                clean_slate.forget_compiled_graphs()
            # As after real launches, no two ranks and no two calls of a test draw alike.
            clean_slate.seed_generators(1 + earlier_calls * world_size + rank)
            with clean_slate.restoring_environment():
                result = function(*args, **kwargs)
            connection.send_bytes(cloudpickle.dumps((True, result)))
        except BaseException:
            connection.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


def _threads(process):
    try:
        return psutil.Process(process.pid).num_threads()
    except psutil.NoSuchProcess:
        return 0


class RankPool:
    def __init__(self, folder, preloaded=()):
        self._folder = folder
        self._context = multiprocessing.get_context("forkserver")
        optional = [n for used in _SLOW_IMPORTS if used in sys.modules for n in _SLOW_IMPORTS[used]]
        optional += preloaded
        self._context.set_forkserver_preload(
            ["torch._dynamo", "trainer.app.loop", "pytest", *optional, "tests.rank_preload"]
        )
        multiprocessing.forkserver.ensure_running()  # before any test has changed the environment
        self._worlds = {}
        self._started = 0
        self._calls = 0  # of the current test

    def run(self, world_size, function, /, *args, **kwargs):
        """Call a module-level function on every rank, and return the results in rank order."""
        name = function.__module__, function.__name__
        call = cloudpickle.dumps((self._calls, *name, args, kwargs))
        self._calls += 1
        connections = [connection for _, connection in self._world(world_size)]
        self._signal(world_size, signal.SIGCONT)
        try:
            for connection in connections:
                connection.send_bytes(call)
            return self._collect(connections)
        except BaseException:  # the others may be stuck in a collective
            self._stop(world_size)
            raise

    def pause(self):
        """Ends a test. Until the next `run` no rank runs, since even idle gloo groups poll.

        Only here are sound ranks replaced, so all calls of one test reach the same processes.
        """
        self._calls = 0
        for size, members in list(self._worlds.items()):
            if any(_threads(process) > _MOST_THREADS for process, _ in members):
                self._stop(size)
            else:
                self._signal(size, signal.SIGSTOP)

    def _signal(self, size, number):
        for process, _ in self._worlds[size]:
            with contextlib.suppress(ProcessLookupError):
                if process.is_alive():
                    os.kill(process.pid, number)

    def _collect(self, connections):
        results = {}
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while pending := [c for rank, c in enumerate(connections) if rank not in results]:
            ready = wait(pending, deadline - time.monotonic())
            if not ready:
                raise RankFailure(f"ranks {[connections.index(c) for c in pending]} hang")
            for connection in ready:
                rank = connections.index(connection)
                try:
                    succeeded, results[rank] = cloudpickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    raise RankFailure(f"rank {rank} died") from None
                if not succeeded:
                    raise RankFailure(f"rank {rank} failed:\n{results[rank]}")
        return [results[rank] for rank in range(len(connections))]

    def _world(self, size):
        # A rank can die after its test has returned, from a thread that the test left behind.
        if not all(_threads(p) and p.is_alive() for p, _ in self._worlds.get(size, ())):
            self._stop(size)
        if size not in self._worlds:
            self._started += 1
            store = self._folder / f"store-{self._started}"
            self._worlds[size] = []
            for rank in range(size):
                ours, theirs = self._context.Pipe()
                process = self._context.Process(target=_serve, args=(rank, size, store, theirs))
                process.start()
                theirs.close()
                self._worlds[size].append((process, ours))
        return self._worlds[size]

    def _stop(self, size):
        for process, connection in self._worlds.pop(size):
            process.kill()
            process.join()
            connection.close()

    def close(self):
        for size in list(self._worlds):
            self._stop(size)
