"""Turns on the CUDA allocator's expandable segments. Must run before torch is imported."""

from __future__ import annotations

import ctypes
from collections.abc import MutableMapping

_OLD_NAME, _NEW_NAME = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_COMPUTE_CAPABILITY_MAJOR = 75  # a CUdevice_attribute


def compute_capability(index: int) -> int | None:
    """A visible GPU's major version, asked of the driver so that torch's allocator stays asleep."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major = ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    )
    return None if failed else major.value


def enable_expandable_segments(
    environment: MutableMapping[str, str], capability: int | None
) -> str:
    """Packs of changing sizes fragment fixed segments. Returns what was done, and why."""
    if capability is None:
        return "off (no GPU)"
    # torch reads the old name whenever it is set, even if empty, and never merges the two.
    name = _NEW_NAME if _NEW_NAME in environment and _OLD_NAME not in environment else _OLD_NAME
    options = environment.get(name, "").strip().rstrip(",")
    if "expandable_segments" in options or "cudaMallocAsync" in options:
        return f"left as {name} has it ({options})"
    if capability < 9:
        return f"off (compute capability {capability} is below 9)"
    environment[name] = ",".join(filter(None, [options, "expandable_segments:True"]))
    return f"on ({name}={environment[name]})"
