"""A random pack, and what dense attention makes of it one unpadded document at a time."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from trainer.attention import AttentionLayer, PackLayout, attention
from trainer.attention.operators import IMPLEMENTATIONS
from trainer.groups import CpGroup

ALONE = CpGroup((0,), 0, None)

# A share of each result's largest value. Lower precisions are compared with float32.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def zigzag(padded_lengths, cp_size, cp_rank):
    """The layout in the plainest words, independent of `shard_indices`."""
    if cp_size == 1:
        return list(range(sum(padded_lengths)))
    positions = itertools.count()
    return [
        position
        for length in padded_lengths
        for offset, position in zip(range(length), positions, strict=False)
        if offset * 2 * cp_size // length in (cp_rank, 2 * cp_size - 1 - cp_rank)
    ]


def dense_attention(q, k, v, sinks=None, scale=None, window=None, chunk=None, softcap=None):
    """One document, as `[heads, tokens, width]`, straight from the definitions."""
    if sinks is None and not (window or chunk or softcap):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    j = torch.arange(q.size(1), device=q.device)
    i = j[:, None]
    seen = (j <= i) & (j > i - (window or len(j)))
    if chunk:
        seen &= i // chunk == j // chunk
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(j), 1)], dim=-1)
    return scores.softmax(-1)[..., : len(j)] @ v


class Pack:
    def __init__(
        self,
        lengths,
        cp_size,
        *,
        padded=None,
        heads=(4, 2),
        widths=(16, 16),
        dtype=torch.float64,
        device="cpu",
        seed=0,
        sinks=False,
        **options,
    ):
        multiple = 2 * cp_size if cp_size > 1 else 1
        self.lengths, self.dtype, self.device, self.options = lengths, dtype, device, options
        self.padded = padded or [max(-(-n // multiple), 1) * multiple for n in lengths]
        self.layer = AttentionLayer(*heads, *widths, sinks=sinks, **options)
        documents = zip(lengths, self.padded, strict=True)
        self.is_real = torch.cat([torch.arange(p) < n for n, p in documents]).to(device)
        generator = torch.Generator().manual_seed(seed)
        shapes = [(heads[h], widths[w]) for h, w in [(0, 0), (1, 0), (1, 1), (0, 1)]]
        *self.qkv, dout = (
            torch.randn(sum(self.padded), *shape, generator=generator).to(device, dtype)
            for shape in shapes
        )
        if sinks:
            self.qkv.append(torch.randn(heads[0], generator=generator).to(device, dtype))
        self.dout = dout * self.is_real.view(-1, 1, 1)  # padding has no weight in the loss

    def expected(self):
        """out, dq, dk and dv for the whole pack, zero at the padding; then any sinks' gradient."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        qkv = [t.to(dtype, copy=True).requires_grad_() for t in self.qkv]
        out = torch.zeros_like(self.dout, dtype=dtype)
        if not any(self.lengths):
            return [out, *map(torch.zeros_like, qkv)]
        for start, length in zip(itertools.accumulate([0, *self.padded]), self.lengths):  # noqa: B905
            if length:
                rows = slice(start, start + length)
                q, k, v = (t[rows].transpose(0, 1) for t in qkv[:3])
                k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
                result = dense_attention(q, k, v, *qkv[3:], **self.options)
                out[rows] = result.transpose(0, 1)
        return [out.detach(), *torch.autograd.grad(out, qkv, self.dout.to(dtype))]

    def rows(self, group):
        return torch.tensor(zigzag(self.padded, group.size, group.index), device=self.device)

    def layout(self, group, backend=None):
        return PackLayout(self.lengths, self.padded, group, self.device, backend)

    def forward(self, group, backend=None, attend=attention):
        """Run this rank's shard, and return a function that runs backward and gives the results."""
        rows = self.rows(group)
        qkv = [t[rows].requires_grad_() for t in self.qkv[:3]]
        qkv += [t.clone().requires_grad_() for t in self.qkv[3:]]
        sinks = {"sinks": qkv[3]} if qkv[3:] else {}
        out = attend(*qkv[:3], self.layout(group, backend), **self.options, **sinks)

        def backward():
            out.backward(self.dout[rows])
            return [out.detach(), *(t.grad for t in qkv)]

        return backward

    def run(self, group, backend=None, attend=attention):
        return self.forward(group, backend, attend)()

    def check(self, group, results, expected=None):
        rows = self.rows(group)
        expected = expected or self.expected()
        names = "out", "dq", "dk", "dv"
        for name, found, whole in zip(names, results[:4], expected[:4], strict=True):
            assert found.dtype == self.dtype, name
            assert found.isfinite().all(), name
            if name == "out":
                found = found * self.is_real[rows].view(-1, 1, 1)
            bound = TOLERANCE[self.dtype] * max(float(whole.abs().max()), 1.0)
            torch.testing.assert_close(
                found.to(whole.dtype), whole[rows], rtol=0, atol=bound, msg=f"{name}: {{}}".format
            )

    def check_sinks(self, results_by_rank, expected):
        for wanted in expected[4:]:
            found = sum(results[4].to(wanted.dtype) for results in results_by_rank)
            bound = TOLERANCE[self.dtype] * max(float(wanted.abs().max()), 1.0)
            torch.testing.assert_close(found, wanted, rtol=0, atol=bound)

    def verify(self, group, backend=None, attend=attention):
        results, expected = self.run(group, backend, attend), self.expected()
        if results[4:] and group.size > 1:
            torch.distributed.all_reduce(results[4], group=group.process_group)
        self.check(group, results, expected)
        self.check_sinks([results], expected)


def recomputed(reentrant):
    """`attention` under activation recompute."""

    def attend(q, k, v, layout, sinks=None, **options):
        def layer(q, k, v, sinks):
            return attention(q, k, v, layout, sinks=sinks, **options)

        return checkpoint(layer, q, k, v, sinks, use_reentrant=reentrant)

    return attend


class InsideAttention(TorchDispatchMode):
    """Calls `observe(operator, keywords, result)`, also for what the attention operators run."""

    def __init__(self, observe):
        super().__init__()
        self._observe = observe

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[function](*args)
        result = function(*args, **kwargs or {})
        self._observe(function, kwargs or {}, result)
        return result
