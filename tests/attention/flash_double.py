"""CPU implementations of the two CUDA flash operators, behind their real schemas.

They compute real attention, and refuse whatever the CUDA kernels refuse or silently misread.
"""

import contextlib
import itertools
from unittest import mock

import torch

from trainer.attention import kernels
from trainer.attention.kernels.cuda import CudaKernel


def _documents(q, k, v, cu_q, cu_k, max_q, max_k, dropout):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert q.dim() == 3 and k.shape == v.shape and q.size(1) % k.size(1) == 0
    assert q.size(2) == k.size(2) <= 256 and q.size(2) % 8 == 0
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and dropout == 0
    assert max_q > 1, "takes the decoding shortcut, which reorders lse"
    for bounds, tensor, longest in (cu_q, q, max_q), (cu_k, k, max_k):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert bounds[0] == 0 and bounds[-1] == len(tensor), "leaves rows uninitialised"
        assert bounds.diff().min() > 0 and bounds.diff().max() <= longest
    spans = ([slice(*p) for p in itertools.pairwise(b.tolist())] for b in (cu_q, cu_k))
    return zip(*spans, strict=True)


def _per_query_head(tensor, heads):
    return tensor.float().transpose(0, 1).repeat_interleave(heads // tensor.size(1), 0)


def _scores(q, k, causal, scale, window_size_left=None, window_size_right=None):
    scores = q @ k.mT * scale
    if causal:  # aligned at the bottom right, unlike the CPU operator
        hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(k.size(1) - q.size(1) + 1)
        if window_size_left is not None:
            assert window_size_right == 0
            hidden |= torch.ones_like(hidden).tril(k.size(1) - q.size(1) - window_size_left - 1)
        assert not hidden.all(1).any(), "a row with no keys gets an lse of +inf"
        scores = scores.masked_fill(hidden, -torch.inf)
    assert causal or window_size_left is None
    return scores


def _forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, **options):
    assert not debug_mask
    heads = q.size(1)
    out, lse = torch.empty_like(q), torch.empty(heads, len(q))
    for rows, keys in _documents(q, k, v, cu_q, cu_k, max_q, max_k, dropout):
        one_q, one_k, one_v = (_per_query_head(t, heads) for t in (q[rows], k[keys], v[keys]))
        scores = _scores(one_q, one_k, causal, **options)
        out[rows] = (scores.softmax(-1) @ one_v).transpose(0, 1)
        lse[:, rows] = scores.logsumexp(-1)
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng_state, unused, **options
):
    heads = q.size(1)
    assert dout.dtype == out.dtype == q.dtype and dout.shape == out.shape == q.shape
    assert lse.dtype == torch.float32 and lse.shape == (heads, len(q)) and lse.is_contiguous()
    assert rng_state.dtype == torch.uint64 and rng_state.shape == (2,)
    dq, dk, dv = map(torch.empty_like, (q, k, v))

    def per_kv_head(tensor):
        return tensor.unflatten(0, (k.size(1), -1)).sum(1).transpose(0, 1)

    for rows, keys in _documents(q, k, v, cu_q, cu_k, max_q, max_k, dropout):
        tensors = dout[rows], q[rows], k[keys], v[keys], out[rows]
        one_dout, one_q, one_k, one_v, one_out = (_per_query_head(t, heads) for t in tensors)
        weights = (_scores(one_q, one_k, causal, **options) - lse[:, rows, None]).exp()
        dscores = weights * (one_dout @ one_v.mT - (one_dout * one_out).sum(-1, True))
        dscores *= options["scale"]
        dq[rows] = (dscores @ one_k).transpose(0, 1)
        dk[keys], dv[keys] = per_kv_head(dscores.mT @ one_q), per_kv_head(weights.mT @ one_dout)
    return dq, dk, dv


@contextlib.contextmanager
def cuda_kernel_on_cpu():
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.dict(kernels.FUSED, cpu=CudaKernel()),
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
