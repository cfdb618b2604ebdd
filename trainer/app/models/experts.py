"""The built-in model's mixture of experts. No token is ever dropped."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from ...device import in_compute_dtype
from ...losses.routers import Tally, tally
from ...sharding import local
from ..parallel.expert import through_experts
from .layers import LayerInputs


class MixtureOfExperts(nn.Module):
    EXPERT_WEIGHTS = ("gate", "up", "down")  # each is `[experts, outputs, inputs]`

    def __init__(
        self, hidden_size: int, width: int, experts: int, top_k: int, axis: DeviceMesh | None
    ) -> None:
        super().__init__()
        self.experts, self.top_k, self.axis = experts, top_k, axis
        self.router = nn.Parameter(torch.empty(experts, hidden_size))
        self.gate = nn.Parameter(torch.empty(experts, width, hidden_size))
        self.up = nn.Parameter(torch.empty(experts, width, hidden_size))
        self.down = nn.Parameter(torch.empty(experts, hidden_size, width))

    def forward(self, hidden: Tensor, pack: LayerInputs) -> tuple[Tensor, Tally]:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 logits would tie
            logits = functional.linear(hidden.to(wide), self.router.to(wide))
        weights, picks = logits.softmax(-1).topk(self.top_k)
        if self.top_k > 1:  # a lone weight would become 1, and the router would learn nothing
            weights = weights / weights.sum(-1, keepdim=True)

        # Padding goes to an expert past the last, so it sorts to the end and is cut off.
        routes = picks.masked_fill(pack.padding.unsqueeze(1), self.experts).flatten()
        order = routes.argsort(stable=True)[: int((routes < self.experts).sum())]
        tokens = order // self.top_k
        rows = in_compute_dtype(hidden)[tokens]
        outputs = through_experts(rows, routes[order], self.experts, self._run, self.axis)
        weighted = (outputs * weights.flatten()[order].unsqueeze(1)).to(hidden.dtype)
        mixed = torch.zeros_like(hidden).index_add(0, tokens, weighted)
        return mixed, tally(logits, picks, pack.documents, pack.padding, len(pack.layout.lengths))

    def _run(self, rows: Tensor, experts: Tensor) -> Tensor:
        """An expert with no rows runs too, so every rank builds the same graph."""
        weights = [local(getattr(self, name)).unbind() for name in self.EXPERT_WEIGHTS]
        order, counts = experts.argsort(stable=True), experts.bincount(minlength=len(weights[0]))
        outputs = [
            (functional.silu(own @ gate.T) * (own @ up.T)) @ down.T
            for own, gate, up, down in zip(
                rows[order].split(counts.tolist()), *weights, strict=True
            )
        ]
        return torch.cat(outputs)[order.argsort()]
