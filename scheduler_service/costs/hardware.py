"""Sustained rates of common devices. They are assumptions on paper, not measurements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class Hardware:
    """What one device sustains in training: about half its peak arithmetic rate.

    Link rates are bytes per second from one device to its neighbour in a ring.
    """

    matmul_flops: float
    attention_flops: float
    in_node_bandwidth: float
    across_nodes_bandwidth: float
    bytes_per_value: int = 2
    microbatch_seconds_per_layer: float = 0.010 / 32
    hop_seconds_per_layer: float = 0.003 / 32


HARDWARE: Mapping[str, Hardware] = MappingProxyType(
    {
        "a100": Hardware(190e12, 190e12, 130e9, 20e9),
        "h100": Hardware(500e12, 550e12, 200e9, 40e9),
        "h200": Hardware(530e12, 570e12, 200e9, 40e9),
        "b200": Hardware(1100e12, 1000e12, 400e9, 40e9),
        # One core in float32, with gloo between processes.
        "cpu": Hardware(40e9, 40e9, 1e9, 0.5e9, 4, 1e-3, 1e-3),
    }
)
