"""Processes in which the real Triton and FlashAttention 4 run or compile kernels without a GPU.

Triton reads TRITON_INTERPRET when it is imported, and torch imports it wherever it can find it.
So each mode gets a process of its own, through the fixtures `triton_interpreter` and
`triton_compiler`. `make test` installs both packages into a folder that only those processes
import from, which keeps them from slowing or changing any other test.

A test module that uses them imports no kernel at its top, only inside the functions that it runs.
"""

import importlib.machinery
import multiprocessing
import os
import site
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

GPU_PACKAGES = Path(sys.prefix, "gpu-packages")
ARCHITECTURES = {"Hopper": 90, "Blackwell": 100}


def _start(environment):
    os.environ.update(environment)
    # It comes last, so a Triton that came with torch is preferred. Its .pth files are read too.
    site.addsitedir(str(GPU_PACKAGES))


@contextmanager
def triton_process(package="triton", **environment):
    """Gives `run(function, *args)`, which calls a module-level function in a fresh interpreter."""
    if not importlib.machinery.PathFinder.find_spec(package, [*sys.path, str(GPU_PACKAGES)]):
        pytest.skip(f"needs {package}, which `make test` installs on Linux")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), _start, [environment]
    ) as pool:
        process_id = pool.submit(os.getpid).result()
        yield lambda function, *args: pool.submit(function, *args).result()
        if process_id in [child.pid for child in multiprocessing.active_children()]:
            os.kill(process_id, 9)  # it may still be busy with a test that has timed out


@contextmanager
def compiling_for(architecture):
    """In `triton_compiler`: a launch on CPU tensors only compiles what a GPU would run.

    Gives a list that collects the distinct binaries. Triton chooses them from the real arguments,
    so more of them than expected means a compilation in the middle of training.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    target, binaries = GPUTarget("cuda", architecture, 32), []
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps binaries by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    launch = triton.JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        binary = launch(kernel, *args, **kwargs | {"warmup": True})
        if binary not in binaries:
            binaries.append(binary)
        return binary

    triton.runtime.driver.set_active(absent_gpu)
    with patch.object(triton.JITFunction, "run", compile_only):
        yield binaries
