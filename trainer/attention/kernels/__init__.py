"""Attention over one block of queries and keys: the kernels, and which of them a device has."""

import importlib.util

import torch

from scheduler_service.errors import InputError

from ..layer import AttentionLayer
from . import cuda
from .base import FusedKernel, Kernel
from .cpu import CpuKernel
from .flash3 import Flash3Kernel
from .flash4 import Flash4Kernel
from .unfused import UnfusedKernel

__all__ = ["FUSED", "UNFUSED", "Kernel", "kernel_for"]

# What PyTorch itself has for each kind of device.
FUSED: dict[str, FusedKernel] = {"cpu": CpuKernel(), "cuda": cuda.Flash2Kernel()}
UNFUSED = UnfusedKernel()
# Of two kernels with equal rates, the earlier one is taken.
_INSTALLABLE = {"fa3": Flash3Kernel, "fa4": Flash4Kernel}


def kernel_for(device: torch.device, dtype: torch.dtype, layer: AttentionLayer) -> Kernel:
    """PyTorch's fused kernel if it covers the layer, and otherwise the unfused one."""
    if device.type not in FUSED:
        raise InputError(f"attention has no kernel for {device}; use {' or '.join(FUSED)}")
    fused = FUSED[device.type]
    fused.check(device, dtype)
    return UNFUSED if fused.obstacle(layer) else fused


def is_gpu(device: torch.device) -> bool:
    """Whether the device runs FlashAttention."""
    return isinstance(FUSED.get(device.type), cuda.CudaKernel)


def suitable(device: torch.device) -> list[str]:
    """The kernels that run on this device if they are installed."""
    major = cuda.capability(device)[0] if is_gpu(device) else 0
    return [name for name, kind in _INSTALLABLE.items() if major in kind.capabilities]


def installed(device: torch.device) -> list[str]:
    """The kernels that this device can use, with the one that is expected to be fastest first."""
    found = [name for name in suitable(device) if _has(_INSTALLABLE[name].module)]
    return [*found, FUSED[device.type].name]


def load(name: str, device: torch.device) -> FusedKernel:
    """Import a kernel, or download it if `name` is "fa3-hub". Raises whatever that raises."""
    if name == FUSED[device.type].name:
        return FUSED[device.type]
    if not is_gpu(device):
        raise InputError(f"it needs a GPU, and the device is {device.type}")
    major, minor = cuda.capability(device)
    if name.removesuffix("-hub") not in suitable(device):
        raise InputError(f"it does not run on a GPU of compute capability {major}.{minor}")
    if name == "fa3-hub":
        return Flash3Kernel.from_hub()
    if name not in installed(device):
        raise InputError("it is not installed")
    return Flash3Kernel.from_package() if name == "fa3" else Flash4Kernel(major)


def _has(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of its parent package
        return False
