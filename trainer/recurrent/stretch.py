"""A rank's consecutive rows of a pack, and what reaches them from the ranks before.

Attention holds a pack in zigzag order, since its cost grows along a document. A recurrence costs
the same for every token and wants them in sequence, so its layer cuts the pack into equal
stretches. Then at most one document enters a rank, and at most one leaves it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..attention import PackLayout, RowExchange, all_gather
from ..attention.layout import require_whole_documents
from ..device import upload


class Stretch:
    """This rank's share of a pack, when each rank holds consecutive rows.

    Every rank of the group must make the same calls, and use each result in its loss. Padding
    follows its document, so nothing causal carries it into a real token.

    Attributes:
        lengths: The rows of each piece of a document in the stretch, in order.
        continues: The first piece's document began on an earlier rank.
        passes_on: The last piece's document goes on in the next rank.
        is_shared: Some document of the pack lies on several ranks.
    """

    @classmethod
    def of(cls, layout: PackLayout) -> Stretch:
        """Made once for each microbatch, without communication."""
        stretch: Stretch = layout.cached("stretch", lambda: cls(layout))
        return stretch

    def __init__(self, layout: PackLayout) -> None:
        require_whole_documents(layout, "a recurrent layer")
        self._group, self._device = group, device = layout.group, layout.device
        self._rows = rows = layout.local_tokens
        self._waits = layout.waits
        sharding, members = layout.sharding, range(group.size)
        bounds, start = sharding.bounds, group.index * rows
        self.lengths: list[int] = np.diff(np.unique(bounds.clip(start, start + rows))).tolist()
        cuts = ~np.isin(np.arange(group.size + 1) * rows, bounds)
        self.continues, self.passes_on = bool(cuts[group.index]), bool(cuts[group.index + 1])
        self.is_shared = bool(cuts.any())
        self._earlier = start - int(bounds[bounds <= start].max())  # rows of the first document
        self._spacings: dict[int, tuple[Tensor, Tensor]] = {}
        zigzag = [sharding.zigzag(member) for member in members]
        consecutive = [sharding.contiguous(member) for member in members]
        self._enter = RowExchange(zigzag, consecutive, group, device, layout.waits)
        self._leave = RowExchange(consecutive, zigzag, group, device, layout.waits)

    def enter(self, rows: Tensor) -> Tensor:
        """From `[T, ...]` in the microbatch's order to the stretch's T rows."""
        self._check(rows)
        return rows if self._group.size == 1 else self._enter(rows)

    def leave(self, rows: Tensor) -> Tensor:
        """The reverse of `enter`."""
        self._check(rows)
        return rows if self._group.size == 1 else self._leave(rows)

    def convolve(self, convolution: Callable[[Tensor], Tensor], rows: Tensor, width: int) -> Tensor:
        """Apply a causal convolution within each document of the stretch's `[T, C]` rows.

        `convolution` maps `[N, C]` to `[N, C']`, each row from itself and the `width - 1` before.
        It is called once, on pieces that are set apart by rows of zeros.
        """
        self._check(rows)
        reach = width - 1
        before = rows.new_zeros(reach + 1, *rows.shape[1:])
        if self.is_shared and reach:
            # A stretch may be shorter than the reach, so the rows may come from several ranks.
            tails = all_gather(rows[-reach:], self._group, self._waits)[: self._group.index]
            before = torch.cat([before, tails.flatten(0, 1)])
            before = torch.cat([before[:1], before[-reach:]])
        sources, own_rows = self._spacing(reach)
        spaced = torch.cat([before, rows]).index_select(0, sources)
        return convolution(spaced).index_select(0, own_rows)

    def entering_state(
        self,
        transition: Tensor,
        state: Tensor,
        apply: Callable[[Tensor, Tensor], Tensor] = torch.mul,
    ) -> Tensor:
        """The state in which the first piece starts: zero, unless it `continues` a document.

        The arguments sum up the last piece: from a state S it would end in
        `apply(transition, S) + state`. Their shapes are the same on every rank.
        """
        zero = torch.zeros_like(state)
        if not self.is_shared:
            return zero
        wide = torch.promote_types(state.dtype, torch.float32)
        summary = torch.cat([transition.flatten().to(wide), state.flatten().to(wide)])
        summaries = all_gather(summary, self._group, self._waits)
        if not self.continues:
            return tie(zero, summaries)
        first = self._group.index - -(-self._earlier // self._rows)
        entering: Tensor | None = None
        with torch.autocast(state.device.type, enabled=False):
            for each in summaries[first : self._group.index].unbind():
                carried, added = each.split([transition.numel(), state.numel()])
                added = added.view(state.shape)
                if entering is not None:
                    added = added + apply(carried.view(transition.shape), entering)
                entering = added
        assert entering is not None
        return entering.to(state.dtype)

    def _spacing(self, reach: int) -> tuple[Tensor, Tensor]:
        """Indices that gather the convolution's input, and those of this rank's rows in it.

        The gather reads from a row of zeros, then `reach` earlier rows, then this rank's own.
        """
        if reach not in self._spacings:
            gaps = np.repeat(np.arange(1, len(self.lengths) + 1), self.lengths)
            own_rows = np.arange(self._rows) + reach * gaps
            sources = np.zeros(own_rows[-1] + 1, np.int64)
            sources[own_rows] = np.arange(self._rows) + reach + 1
            earlier = np.arange(reach - min(self._earlier, reach), reach)
            sources[earlier] = earlier + 1
            self._spacings[reach] = upload(sources, self._device), upload(own_rows, self._device)
        return self._spacings[reach]

    def _check(self, rows: Tensor) -> None:
        if rows.dim() == 0 or len(rows) != self._rows:
            raise InputError(
                f"got a tensor of shape {list(rows.shape)}, but this rank holds {self._rows} "
                "tokens; pass them in the first dimension"
            )


def tie(value: Tensor, *others: Tensor) -> Tensor:
    """`value`, whose backward also reaches `others`, though it adds nothing to their gradients.

    An exchange that one rank's backward never reached would leave the other ranks waiting.
    """
    tied: Tensor = _Tie.apply(value, *others)  # type: ignore[no-untyped-call]
    return tied


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, *others: Tensor) -> Tensor:
        ctx.count = len(others)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count
