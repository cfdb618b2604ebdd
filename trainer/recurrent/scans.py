"""Mamba-2 and the gated delta rule over a stretch, from kernels that know one document alone.

Both are linear in their state. So no rank waits for the one before it: each scans from a zero
state, and once the entering state is known, adds its effect to the first piece's outputs.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..device import upload
from .stretch import Stretch, tie

Rows = Sequence[Tensor]  # a scan's inputs, each [tokens, ...]

# The backward of transformers' plain kernels takes time quadratic in the tokens of one call.
_PLAIN_BLOCK = 512


class Entered(NamedTuple):
    """A piece scanned from zero, and the effect of any other state in which it may start."""

    output: Tensor
    state: Tensor
    transition: Tensor
    effect_on_output: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Scan(ABC):
    """A recurrence. Its `kernel` has the signature that it has in transformers."""

    kernel: Callable[..., Any]

    @property
    def weights(self) -> dict[str, Tensor]:
        """What else gets gradients, beside the rows."""
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def on_cpu(self) -> Self:
        moved: dict[str, Any] = {name: each.cpu() for name, each in self.weights.items()}
        return replace(self, **moved)

    @abstractmethod
    def zeros(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """A transition and a state."""

    @abstractmethod
    def carry(self, transition: Tensor, state: Tensor) -> Tensor: ...

    @abstractmethod
    def block(self, rows: Rows, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and the last state."""

    @abstractmethod
    def packed(self, rows: Rows, lengths: Sequence[int]) -> Tensor:
        """Whole documents in one call, which needs flash-linear-attention or mamba_ssm."""

    @abstractmethod
    def entered(self, rows: Rows, packed: bool) -> Entered: ...

    def piece(self, rows: Rows, packed: bool, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        outputs = []
        size = len(rows[0]) if packed else _PLAIN_BLOCK
        for block in zip(*(each.split(size) for each in rows), strict=True):
            output, state = self.block(block, state)
            outputs.append(output)
        assert state is not None
        return torch.cat(outputs), state

    def __call__(self, stretch: Stretch, *rows: Tensor, packed: bool) -> Tensor:
        """The stretch's outputs. Collective over its group."""
        with torch.autocast(rows[0].device.type, enabled=False):
            lengths = list(stretch.lengths)
            first = lengths.pop(0) if stretch.continues else 0
            last = lengths.pop() if stretch.passes_on and lengths else 0
            parts = (each.split([first, sum(lengths), last]) for each in rows)
            head, middle, tail = zip(*parts, strict=True)
            outputs = self._documents(middle, lengths, packed)
            if not stretch.is_shared:
                return torch.cat(outputs)

            transition, state = self.zeros(rows)
            if first:
                entered = self.entered(head, packed)
                transition, state = entered.transition, entered.state
            if last:
                output, state = self.piece(tail, packed)
                outputs.append(output)
            # Whatever its pieces, each rank's summary then leads back to the same tensors.
            state = tie(state.float(), *rows, *self.weights.values())
            entering = stretch.entering_state(transition.float(), state, self.carry)
            if first:
                output = entered.output + entered.effect_on_output(entering)
                outputs.insert(0, output.to(entered.output.dtype))
            return tie(torch.cat(outputs), entering)

    def _documents(self, rows: Rows, lengths: list[int], packed: bool) -> list[Tensor]:
        if packed and lengths:
            return [self.packed(rows, lengths)]
        documents = zip(*(each.split(lengths) for each in rows), strict=True) if lengths else ()
        return [self.piece(document, packed)[0] for document in documents]


@dataclass(frozen=True)
class DeltaRule(Scan):
    """Gated delta net, and Kimi's form with a gate for each channel.

    The rows are queries, keys, values, log-gates and betas. The state is `[heads, K, V]`.
    """

    normalize: bool

    def zeros(self, rows: Rows) -> tuple[Tensor, Tensor]:
        keys, (heads, values) = rows[1].size(-1), rows[2].shape[1:]
        return rows[1].new_zeros(heads, keys, keys), rows[1].new_zeros(heads, keys, values)

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        return transition @ state

    def block(self, rows: Rows, state: Tensor | None) -> tuple[Tensor, Tensor]:
        initial = None if state is None else state[None]
        output, last = self._call(rows, initial_state=initial, output_final_state=True)
        return output[0], last[0]

    def packed(self, rows: Rows, lengths: Sequence[int]) -> Tensor:
        bounds = np.array([0, *itertools.accumulate(lengths)], np.int64)
        # With the host's copy, the kernel need not wait for the device to cut its chunks.
        on_device, on_host = upload(bounds, rows[0].device), torch.from_numpy(bounds)
        output: Tensor = self._call(rows, cu_seqlens=on_device, cu_seqlens_cpu=on_host)[0]
        return output[0]

    def entered(self, rows: Rows, packed: bool) -> Entered:
        """The state's columns evolve apart. K more, which start as the identity and are given no
        values, end as the transition, and their outputs map any state to its effect.
        """
        q, k, v, g, beta = rows
        keys, (heads, values) = k.size(-1), v.shape[1:]
        identity = torch.eye(keys, dtype=torch.float32, device=k.device).expand(heads, -1, -1)
        widened = q, k, pad(v, (0, keys)), g, beta
        outputs, states = self.piece(widened, packed, pad(identity, (values, 0)))
        output, reading = outputs.split([values, keys], -1)
        state, transition = states.split([values, keys], -1)
        return Entered(
            output, state, transition, lambda s: torch.einsum("thk,hkv->thv", reading.float(), s)
        )

    def _call(self, rows: Rows, **options: Any) -> Any:
        q, k, v, g, beta = (each[None] for each in rows)
        return self.kernel(
            q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=self.normalize, **options
        )


@dataclass(frozen=True)
class Mamba2(Scan):
    """The rows are x, dt, B and C. The state is `[heads, head width, state width]`."""

    A: Tensor
    chunk_size: int
    D: Tensor | None = None
    dt_bias: Tensor | None = None
    dt_softplus: bool = False
    dt_limit: tuple[float, float] = (0.0, float("inf"))

    def zeros(self, rows: Rows) -> tuple[Tensor, Tensor]:
        x, _, b, _ = rows
        return x.new_zeros(x.size(1), 1, 1), x.new_zeros(*x.shape[1:], b.size(-1))

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        return transition * state

    def block(self, rows: Rows, state: Tensor | None) -> tuple[Tensor, Tensor]:
        initial = None if state is None else state[None]
        output, last = self._call(rows, initial_states=initial, return_final_states=True)
        return output[0], last[0]

    def packed(self, rows: Rows, lengths: Sequence[int]) -> Tensor:
        documents = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        output: Tensor = self._call(rows, seq_idx=upload(documents, rows[0].device)[None])
        return output[0]

    def entered(self, rows: Rows, packed: bool) -> Entered:
        """An entering state only decays, by one factor for each head."""
        _, dt, _, c = rows
        dt = dt.float() if self.dt_bias is None else dt.float() + self.dt_bias.float()
        dt = (softplus(dt) if self.dt_softplus else dt).clamp(*self.dt_limit)
        decay = (dt * self.A.float()).cumsum(0).exp()

        def effect(state: Tensor) -> Tensor:
            by_group = state.unflatten(0, (c.size(1), -1))
            read = torch.einsum("tgn,ghpn->tghp", c.float(), by_group).flatten(1, 2)
            return decay[..., None] * read

        return Entered(*self.piece(rows, packed), decay[-1, :, None, None], effect)

    def _call(self, rows: Rows, **options: Any) -> Any:
        x, dt, b, c = (each[None] for each in rows)
        options |= {"D": self.D, "dt_bias": self.dt_bias, "dt_softplus": self.dt_softplus}
        return self.kernel(
            x, dt, self.A, b, c, chunk_size=self.chunk_size, dt_limit=self.dt_limit, **options
        )
