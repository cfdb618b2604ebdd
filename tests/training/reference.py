"""The built-in model, written again: one process, one document at a time, plain SDPA."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


class Reference:
    def __init__(self, weights, *, heads=4, top_k=2):
        self.w = {name: value.clone().requires_grad_() for name, value in weights.items()}
        self.heads, self.top_k = heads, top_k
        self.layers = self._count("layers")
        self.depths = self._count("depths")
        self.experts_used = defaultdict(set)

    def _count(self, kind):
        return len({name.split(".")[1] for name in self.w if name.startswith(kind + ".")})

    def norm(self, x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.w[name + ".weight"]

    def linear(self, x, name):
        return x @ self.w[name + ".weight"].T

    def attention(self, x, name):
        size = x.shape[1] // self.heads
        q, k, v = (
            self.linear(x, f"{name}.{part}").view(len(x), -1, size).transpose(0, 1)
            for part in ("query", "key", "value")
        )
        speeds = 1 / 10_000 ** (torch.arange(size // 2, dtype=x.dtype) * 2 / size)
        turns = torch.exp(1j * torch.outer(torch.arange(len(x), dtype=x.dtype), speeds))
        q, k = (torch.complex(*t.chunk(2, -1)) * turns for t in (q, k))
        q, k = (torch.cat([t.real, t.imag], -1) for t in (q, k))
        k, v = (t.repeat_interleave(self.heads // len(t), 0) for t in (k, v))
        # The explicit T×T path shares no kernel with the ring, but is too slow for long documents.
        with sdpa_kernel(SDPBackend.MATH if len(x) < 1000 else SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
        return self.linear(out.transpose(0, 1).flatten(1), name + ".output")

    def mlp(self, x, name, routers):
        if name + ".router" not in self.w:
            inner = F.silu(self.linear(x, name + ".gate")) * self.linear(x, name + ".up")
            return self.linear(inner, name + ".down")
        logits = x @ self.w[name + ".router"].T
        top, picks = logits.softmax(-1).topk(self.top_k)
        top = top / top.sum(-1, keepdim=True) if self.top_k > 1 else top
        gate, up, down = (self.w[f"{name}.{part}"] for part in ("gate", "up", "down"))
        inner = F.silu(torch.einsum("th,efh->tef", x, gate)) * torch.einsum("th,efh->tef", x, up)
        every = torch.einsum("tef,ehf->teh", inner, down)
        routers.append((logits, picks))
        self.experts_used[name].update(picks.flatten().tolist())
        return (torch.zeros_like(logits).scatter(1, picks, top)[..., None] * every).sum(1)

    def block(self, x, name, routers):
        x = x + self.attention(self.norm(x, name + ".attention_norm"), name + ".attention")
        return x + self.mlp(self.norm(x, name + ".mlp_norm"), name + ".mlp", routers)

    def document(self, tokens, mask):
        """Each supervised token's loss by term, and each layer's routing."""
        embed, routers = self.w["embedding.weight"], []
        x = embed[tokens]
        for layer in range(self.layers):
            x = self.block(x, f"layers.{layer}", routers)

        def losses(states, ahead):
            logits = self.linear(states, "head")[:-1]
            return F.cross_entropy(logits, tokens[ahead:], reduction="none")[mask[ahead:]]

        terms = {"loss": losses(self.norm(x, "norm"), 1)}
        for depth in range(min(self.depths, len(tokens) - 1)):
            name = f"depths.{depth}"
            states = self.norm(x[:-1], name + ".hidden_norm")
            later = self.norm(embed[tokens[depth + 1 :]], name + ".embedding_norm")
            x = self.linear(torch.cat([states, later], -1), name + ".join")
            x = self.block(x, name + ".block", routers)
            terms[f"mtp_{depth + 1}_loss"] = losses(self.norm(x, name + ".norm"), depth + 2)
        return terms, routers

    def step(self, documents, *, packs=None, balance=0.01, z=0.0, mtp=0.1):
        """The logged values and the raw gradients. `packs` asks for `aux_loss` over those."""
        losses, routing = defaultdict(list), []
        for tokens, mask in documents:
            terms, routers = self.document(torch.tensor(tokens), torch.tensor(mask))
            routing.append(routers)
            for name, values in terms.items():
                losses[name].append(values)
        logged = {n: torch.cat(v).sum() / max(len(torch.cat(v)), 1) for n, v in losses.items()}
        total = logged["loss"] + sum(
            value * mtp / self.depths for name, value in logged.items() if name != "loss"
        )
        if routing[0]:
            count = sum(len(tokens) for tokens, _ in documents) * self.layers
            logged["load_balancing_loss"] = logged["z_loss"] = 0
            for stretch in packs or [[index] for index in range(len(documents))]:
                for layer in range(self.layers):
                    logits = torch.cat([routing[index][layer][0] for index in stretch])
                    picks = torch.cat([routing[index][layer][1] for index in stretch])
                    experts = logits.shape[1]
                    share = picks.flatten().bincount(minlength=experts).double() / picks.numel()
                    switch = experts * (share * logits.softmax(-1).mean(0)).sum()
                    logged["load_balancing_loss"] += switch * len(logits) / count
                    logged["z_loss"] += logits.logsumexp(-1).square().sum() / count
            routers = balance * logged["load_balancing_loss"] + z * logged["z_loss"]
            total = total + self.layers * routers
        gradients = torch.autograd.grad(total, list(self.w.values()), materialize_grads=True)
        values = {name: value.item() for name, value in logged.items()}
        return values, dict(zip(self.w, gradients, strict=True))
