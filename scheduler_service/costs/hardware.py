"""Sustained rates of common devices. They are assumptions on paper, not measurements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from scheduler_service.errors import InputError

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """What one device sustains in training: about half its peak arithmetic rate.

    Link rates are bytes per second from one device to its neighbour in a ring.

    Attributes:
        attention_flops: Of the fastest attention kernel.
        kernel_flops: Of each kernel that runs here, first the one that needs no installing.
        collective_bandwidth: Of a gather or a reduction inside a node.
        peak_flops: The maker's figure for dense bfloat16, which utilisation is a share of.
        fp8_speedup: Of linear layers under each recipe that runs here, casts included.
        fusion_speedup: Of everything outside attention, when it is compiled or uses Liger.
    """

    matmul_flops: float
    attention_flops: float
    in_node_bandwidth: float
    across_nodes_bandwidth: float
    bytes_per_value: int = 2
    microbatch_seconds_per_layer: float = 0.010 / 32
    hop_seconds_per_layer: float = 0.003 / 32
    kernel_flops: Mapping[str, float] = field(default_factory=dict, hash=False)
    collective_bandwidth: float = 1e9
    memory_bytes: int = 16 * GIB
    peak_flops: float | None = None
    fp8_speedup: Mapping[str, float] = field(default_factory=dict, hash=False)
    fusion_speedup: float = 1.15  # as torchtitan reports for an 8B Llama on H100s

    def attention_rate(self, kernel: str | None) -> float:
        if not self.kernel_flops:
            return self.attention_flops
        kernel = (kernel or next(iter(self.kernel_flops))).removesuffix("-hub")
        if kernel not in self.kernel_flops:
            raise InputError(
                f"the attention kernel {kernel!r} does not run on this hardware; "
                f"choose from {', '.join(self.kernel_flops)}"
            )
        return self.kernel_flops[kernel]


def _hopper(matmul: float, flash2: float, best: float, memory: int) -> Hardware:
    return Hardware(
        matmul,
        best,
        200e9,
        40e9,
        kernel_flops={"fa2": flash2, "fa3": best, "fa4": best, "cudnn": best},
        collective_bandwidth=360e9,
        memory_bytes=memory * GIB,
        peak_flops=989e12,
        fp8_speedup={"tensorwise": 1.4},
    )


HARDWARE: Mapping[str, Hardware] = MappingProxyType(
    {
        "a100": Hardware(
            190e12,
            190e12,
            130e9,
            20e9,
            kernel_flops={"fa2": 190e12, "cudnn": 190e12},
            collective_bandwidth=230e9,
            memory_bytes=79 * GIB,
            peak_flops=312e12,
        ),
        "h100": _hopper(500e12, 350e12, 550e12, 79),
        "h200": _hopper(530e12, 360e12, 570e12, 139),
        "b200": Hardware(
            1100e12,
            1000e12,
            400e9,
            40e9,
            kernel_flops={"fa2": 400e12, "fa4": 1000e12, "cudnn": 1000e12},
            collective_bandwidth=700e9,
            memory_bytes=178 * GIB,
            peak_flops=2250e12,
            fp8_speedup={"tensorwise": 1.4, "mxfp8": 1.4},
        ),
        # One core in float32, with gloo between processes. It only emulates FP8.
        "cpu": Hardware(
            40e9,
            40e9,
            1e9,
            0.5e9,
            4,
            1e-3,
            1e-3,
            peak_flops=80e9,
            fp8_speedup={"tensorwise": 1, "mxfp8": 1},
            fusion_speedup=1,
        ),
    }
)


def hardware_named(name: str) -> Hardware:
    if name not in HARDWARE:
        raise InputError(f"unknown hardware {name!r}; choose from {', '.join(HARDWARE)}")
    return HARDWARE[name]
