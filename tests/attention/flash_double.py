"""CPU implementations of FlashAttention 2, 3 and 4, behind their real operators and functions.

They compute real attention, and refuse whatever the CUDA kernels refuse or silently misread.
"""

import contextlib
import importlib.machinery
import itertools
import sys
import types
from dataclasses import dataclass, field
from unittest import mock

import torch

from trainer.attention import kernels, timing
from trainer.attention.kernels import cuda

HOPPER, BLACKWELL, AMPERE = (9, 0), (10, 0), (8, 0)


@dataclass
class Gpu:
    """The absent device. Its clock advances by a fixed time for each pair that a kernel scores.

    `spoil(version, scores, causal)` may change a document's scores in place.
    """

    capability: tuple[int, int]
    seconds_per_pair: dict = field(default_factory=lambda: {2: 4e-9, 3: 1e-9, 4: 2e-9})
    spoil: object = None
    clock: float = 0.0
    calls: list = field(default_factory=list)  # the version of each

    def now(self):
        self.clock += 1e-12  # the unfused kernel takes no time here
        return self.clock

    def _documents(self, version, q, k, v, cu_q, cu_k, max_q, max_k):
        self.calls.append(version)
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
        assert q.dim() == 3 and k.shape[:2] == v.shape[:2] and q.size(1) % k.size(1) == 0
        assert q.size(2) == k.size(2) and self._takes_widths(version, k.size(2), v.size(2))
        assert q.stride(2) == k.stride(2) == v.stride(2) == 1
        assert max_q > 1, "takes the decoding shortcut, which reorders lse"
        for bounds, tensor, longest in (cu_q, q, max_q), (cu_k, k, max_k):
            assert bounds.dtype == torch.int32 and bounds.is_contiguous()
            assert bounds[0] == 0 and bounds[-1] == len(tensor), "leaves rows uninitialised"
            assert bounds.diff().min() > 0 and bounds.diff().max() <= longest
        spans = ([slice(*p) for p in itertools.pairwise(b.tolist())] for b in (cu_q, cu_k))
        return zip(*spans, strict=True)

    def _takes_widths(self, version, keys, values):
        if keys % 8 or values % 8 or max(keys, values) > 256:
            return False
        if version == 4:
            special = (keys, values) in ((192, 128), (256, 256))
            return self.capability == HOPPER or max(keys, values) <= 128 or special
        return keys == values or (version == 3 and 128 < keys <= 192 and 96 < values <= 128)

    def _scores(self, version, q, k, causal, scale, softcap=0.0, left=None, right=None):
        """Also their slope. A causal mask is aligned at the bottom right, unlike the CPU's."""
        scores, slope = q @ k.mT * scale, scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
            slope = scale * (1 - (scores / softcap).square())
        hidden = torch.zeros(scores.shape[1:], dtype=torch.bool)
        if causal:
            hidden |= torch.ones_like(hidden).triu(k.size(1) - q.size(1) + 1)
        if left not in (None, -1):
            assert causal and right == 0
            hidden |= torch.ones_like(hidden).tril(k.size(1) - q.size(1) - left - 1)
        assert not hidden.all(1).any(), "a row with no keys gets an lse of +inf"
        self.clock += self.seconds_per_pair[version] * len(q) * int((~hidden).sum())
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.spoil:
            self.spoil(version, scores, causal)
        return scores, slope

    def forward(self, version, q, k, v, bounds, *options):
        heads = q.size(1)
        out, lse = q.new_empty(len(q), heads, v.size(2)), torch.empty(heads, len(q))
        for rows, keys in self._documents(version, q, k, v, *bounds):
            one_q, one_k, one_v = (_per_query_head(t, heads) for t in (q[rows], k[keys], v[keys]))
            scores, _ = self._scores(version, one_q, one_k, *options)
            out[rows] = (scores.softmax(-1) @ one_v).transpose(0, 1)
            lse[:, rows] = scores.logsumexp(-1)
        return out, lse

    def backward(self, version, dout, q, k, v, out, lse, bounds, *options):
        heads = q.size(1)
        assert dout.dtype == out.dtype == q.dtype
        assert dout.shape == out.shape == (len(q), heads, v.size(2))
        assert lse.dtype == torch.float32 and lse.shape == (heads, len(q)) and lse.is_contiguous()
        dq, dk, dv = map(torch.empty_like, (q, k, v))

        def per_kv_head(tensor):
            return tensor.unflatten(0, (k.size(1), -1)).sum(1).transpose(0, 1)

        for rows, keys in self._documents(version, q, k, v, *bounds):
            tensors = dout[rows], q[rows], k[keys], v[keys], out[rows]
            one_dout, one_q, one_k, one_v, one_out = (_per_query_head(t, heads) for t in tensors)
            scores, slope = self._scores(version, one_q, one_k, *options)
            weights = (scores - lse[:, rows, None]).exp()
            dscores = slope * weights * (one_dout @ one_v.mT - (one_dout * one_out).sum(-1, True))
            dq[rows] = (dscores @ one_k).transpose(0, 1)
            dk[keys], dv[keys] = per_kv_head(dscores.mT @ one_q), per_kv_head(weights.mT @ one_dout)
        return dq, dk, dv


def _per_query_head(tensor, heads):
    return tensor.float().transpose(0, 1).repeat_interleave(heads // tensor.size(1), 0)


def _register_version_2(gpu, library):
    def options(dropout, causal, scale, window_size_left=None, window_size_right=None):
        assert dropout == 0
        return causal, scale, 0.0, window_size_left, window_size_right

    def forward(q, k, v, *given, **named):
        *bounds, dropout, causal, debug_mask = given
        assert not debug_mask
        out, lse = gpu.forward(2, q, k, v, bounds, *options(dropout, causal, **named))
        return out, lse, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)

    def backward(*given, **named):
        dropout, causal, rng_state, _ = given[10:]
        assert rng_state.dtype == torch.uint64 and rng_state.shape == (2,)
        return gpu.backward(2, *given[:6], given[6:10], *options(dropout, causal, **named))

    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")


_BOUNDS = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"


def _unpacked(named, mask_keyword):
    """The keywords that versions 3 and 4 share, and no others."""
    window = [named.pop(f"window_size_{side}", None) for side in ("left", "right")]
    options = [named.pop(name) for name in (mask_keyword, "softmax_scale", "softcap")]
    assert set(named) == set(_BOUNDS)
    return [named[name] for name in _BOUNDS], *options, *window


def version_3_operators(gpu):
    def fwd(q, k, v, *, num_splits, **named):
        assert num_splits == 1
        return *gpu.forward(3, q, k, v, *_unpacked(named, "is_causal")), None, None

    def bwd(dout, q, k, v, out, softmax_lse, dq, dk, dv, *, deterministic, **named):
        found = gpu.backward(3, dout, q, k, v, out, softmax_lse, *_unpacked(named, "is_causal"))
        torch._foreach_copy_([dq, dk, dv], found)

    return types.SimpleNamespace(fwd=fwd, bwd=bwd)


def _version_4_functions(gpu):
    """test_flash4.py makes the same calls on the real package."""

    def forward(q, k, v, *, return_lse, disable_scheduler_metadata, **named):
        assert return_lse
        return *gpu.forward(4, q, k, v, *_unpacked(named, "causal")), None, None, None

    def backward(q, k, v, out, dout, lse, *, deterministic, **named):
        return gpu.backward(4, dout, q, k, v, out, lse, *_unpacked(named, "causal"))

    return {"_flash_attn_fwd": forward, "_flash_attn_bwd": backward}


def module(name, **contents):
    made = types.ModuleType(name)
    vars(made).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
    return {name: made}


@contextlib.contextmanager
def cuda_kernel_on_cpu(*installed, capability=HOPPER):
    """The CPU stands for a GPU with PyTorch's kernel, and "fa3" and "fa4" if named."""
    gpu, modules = Gpu(capability), {}
    if "fa3" in installed:
        modules |= module("flash_attn_interface")
    if "fa4" in installed:
        modules |= module("flash_attn") | module("flash_attn.cute")
        modules |= module("flash_attn.cute.interface", **_version_4_functions(gpu))
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.dict(kernels.FUSED, cpu=cuda.Flash2Kernel()),
        mock.patch.object(cuda, "capability", lambda device: capability),
        mock.patch.object(torch.ops, "flash_attn_3", version_3_operators(gpu), create=True),
        mock.patch.object(timing, "perf_counter", gpu.now),
        mock.patch.dict(timing.TOKENS, cpu=128),
        mock.patch.object(timing, "_MOST_PASSES", 2),
        mock.patch.dict("os.environ"),
        contextlib.ExitStack() as stack,
    ):
        _register_version_2(gpu, library)
        sys.modules.update(modules)
        for name in modules:
            stack.callback(sys.modules.pop, name)
        yield gpu
