"""Copies host values to a device."""

from __future__ import annotations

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
