"""Copies to a device and times its work, without making the host wait for it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for the work queued there."""
    tensor = torch.as_tensor(values, device="cpu")
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Stopwatch:
    """The summed length of some spans of work on one device."""

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._host_seconds = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._on_cuda:
            first = _recorded_event()
            yield
            self._events.append((first, _recorded_event()))
        else:
            start = time.perf_counter()
            yield
            self._host_seconds += time.perf_counter() - start

    def seconds(self) -> float | None:
        """None while the device is still at work on a span."""
        if not all(last.query() for _, last in self._events):
            return None
        return self._host_seconds + sum(a.elapsed_time(b) for a, b in self._events) / 1e3


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def in_compute_dtype(tensor: Tensor) -> Tensor:
    """Cast as autocast would for a matrix product. Casting before a send halves its size."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor
