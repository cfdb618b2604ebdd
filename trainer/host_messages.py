"""Sends each rank its own message of JSON values, tensors, arrays and bytes, without pickle."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .agreement import Agreement, describe_fault, raise_fault
from .host_exchange import as_bytes

_BUFFER = "dyncp_buffer"  # marks the JSON object that stands for a tensor, an array or bytes
_FAILED = -1  # in place of a message's size
_SIZE_BYTES = 8


def send(agreement: Agreement, write: Callable[[], Mapping[int, Any]]) -> dict[int, Any]:
    """Collective. Sends what `write` returns, by recipient, and returns what arrives, by sender.

    If `write` fails on any rank, this raises on all of them. A tuple arrives as a list.
    """
    ranks, nothing = agreement.size, torch.empty(0, dtype=torch.uint8)
    outgoing, error = [nothing] * ranks, None
    try:
        messages = write()
        distinct = {id(message): message for message in messages.values()}
        encoded = {key: _encoded(message) for key, message in distinct.items()}
        for rank, message in messages.items():
            outgoing[rank] = encoded[id(message)]
    except Exception as caught:
        error = caught
    sizes, ones = [len(each) if error is None else _FAILED for each in outgoing], [1] * ranks
    arriving = agreement.all_to_all(torch.tensor(sizes), ones, ones).tolist()
    if _FAILED in arriving:
        raise_fault(agreement.gather(describe_fault(error)), error)
    received = agreement.all_to_all(torch.cat(outgoing), sizes, arriving).split(arriving)
    return {rank: _decoded(data) for rank, data in enumerate(received) if len(data)}


def _encoded(message: Any) -> Tensor:
    """The size of the JSON text, that text, and then the buffers in the order it names them."""
    buffers: list[Tensor] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        form = next(each for each in (Tensor, np.ndarray, bytes, object) if isinstance(value, each))
        if form is bytes:
            value = np.frombuffer(value, np.uint8)
        values = value if form is Tensor else torch.from_numpy(value.copy())
        buffers.append(as_bytes(values[None])[0])
        dtype = str(values.dtype).removeprefix("torch.")
        return {_BUFFER: form.__name__, "dtype": dtype, "shape": values.shape}

    text = json.dumps(message, default=set_aside).encode()
    header = bytearray(len(text).to_bytes(_SIZE_BYTES) + text)
    return torch.cat([torch.frombuffer(header, dtype=torch.uint8), *buffers])


def _decoded(data: Tensor) -> Any:
    offset = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES].numpy().tobytes())

    def restore(fields: dict[str, Any]) -> Any:
        nonlocal offset
        if (form := fields.get(_BUFFER)) is None:
            return fields
        values = torch.empty(fields["shape"], dtype=getattr(torch, fields["dtype"]))
        as_bytes(values[None]).copy_(data[offset : offset + values.nbytes])
        offset += values.nbytes
        if form == "Tensor":
            return values
        return values.numpy().tobytes() if form == "bytes" else values.numpy()

    return json.loads(data[_SIZE_BYTES:offset].numpy().tobytes(), object_hook=restore)
