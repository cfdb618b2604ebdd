"""Attention over one block of queries and keys, on each kind of device."""

import torch

from scheduler_service.errors import InputError

from ..layer import AttentionLayer
from .base import Kernel
from .cpu import CpuKernel
from .cuda import CudaKernel
from .unfused import UnfusedKernel

__all__ = ["FUSED", "UNFUSED", "Kernel", "kernel_for"]

FUSED: dict[str, CpuKernel | CudaKernel] = {"cpu": CpuKernel(), "cuda": CudaKernel()}
UNFUSED = UnfusedKernel()


def kernel_for(device: torch.device, dtype: torch.dtype, layer: AttentionLayer) -> Kernel:
    """The device's fused kernel if it covers the layer, and otherwise the unfused one."""
    if device.type not in FUSED:
        raise InputError(f"attention has no kernel for {device}; use {' or '.join(FUSED)}")
    fused = FUSED[device.type]
    fused.check(device, dtype)
    return UNFUSED if fused.obstacle(layer) else fused
