"""Ranks that can import torchvision, without which transformers has no processor for Qwen's models.

transformers imports torchvision wherever it can find it, which would slow the start of every test's
ranks. So `make test-slow` installs it into a folder that only these processes import from.
PyAV, for video files, is there too.

A test module that uses them makes such processors only inside the functions that they run.
"""

import importlib.machinery
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import pytest

from tests.rank_pool import RankPool

_PACKAGES = os.environ.get("VISION_PACKAGES", str(Path(sys.prefix, "vision-packages")))
_PATHS = [str(Path(__file__).with_name("with_torchvision")), str(Path(__file__).parents[1])]
ENVIRONMENT = {"VISION_PACKAGES": _PACKAGES, "PYTHONPATH": os.pathsep.join(_PATHS)}
_PRELOADED = ["trl.trainer.sft_trainer", "peft", "transformers.video_processing_utils"]

_pools = []


def require_torchvision():
    for name in ("torchvision", "av"):
        if not importlib.machinery.PathFinder.find_spec(name, [*sys.path, _PACKAGES]):
            pytest.skip(f"needs {name}, which `make test-slow` installs")


def _start(folder):
    os.environ.update(ENVIRONMENT)
    sys.path.append(_PACKAGES)  # ranks take their path from this process
    _pools.append(RankPool(folder, _PRELOADED))


def _on_rank(call):
    module, name, args, kwargs = cloudpickle.loads(call)
    return cloudpickle.dumps(getattr(importlib.import_module(module), name)(*args, **kwargs))


def _run(world_size, call):
    """Passes bytes along, so that this process imports nothing that they name."""
    try:
        return _pools[0].run(world_size, _on_rank, call)
    finally:
        _pools[0].pause()


def _close():
    _pools[0].close()


class VisionRanks:
    """As `RankPool`. A process has only one fork server, so this pool lives in another."""

    def __init__(self, host):
        self._host = host

    def run(self, world_size, function, /, *args, **kwargs):
        call = cloudpickle.dumps((function.__module__, function.__name__, args, kwargs))
        return list(map(cloudpickle.loads, self._host.submit(_run, world_size, call).result()))


@contextmanager
def vision_process(folder):
    require_torchvision()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, [folder]) as host:
        yield VisionRanks(host)
        host.submit(_close).result()
