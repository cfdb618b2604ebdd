"""A CPU double of Transformer Engine's `DotProductAttention` for packed input.

Every call is bound to a real release's signature and takes that release's defaults. The double
enforces the real module's contract, also where the real one would silently compute something else.
It attends for real, by gathering the whole pack over the group, and leaves NaN in the rows of
padding, which the real one does not promise to write.
"""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tests.attention.reference import zigzag
from tests.attention.signatures import signature
from trainer.attention import startup_check, te_backend


class _Gather(torch.autograd.Function):
    """Shards in, the whole pack out. Like the real autograd node, it keeps its own group."""

    @staticmethod
    def forward(ctx, shard, group, rows_by_rank, is_real):
        ctx.group, ctx.is_real = group, is_real
        ctx.rows = rows_by_rank[0 if group is None else group.rank()]
        whole = shard.new_zeros(len(is_real), *shard.shape[1:])
        whole[ctx.rows] = shard
        if group is not None:
            dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        if ctx.group is not None:
            dist.all_reduce(gradient, group=ctx.group)
        gradient[~ctx.is_real] = torch.nan
        return gradient[ctx.rows], None, None, None


class DotProductAttention:
    version = None  # set by `installed`

    def __init__(self, **arguments):
        self.config = self._bind(
            "__init__",
            arguments,
            "num_attention_heads kv_channels num_gqa_groups qkv_format attn_mask_type "
            "softmax_scale",
        )
        assert self.config.qkv_format == "thd" and self.config.attn_mask_type == "padding_causal"
        self.cp_group = self.cp_global_ranks = self.cp_stream = None
        self.calls = []

    def _bind(self, method, arguments, implemented):
        """Keywords only, all known to this release, and defaults for what the double lacks."""
        real = signature("transformer_engine", self.version, method)
        bound = real.bind(**arguments)
        for name in arguments.keys() - set(implemented.split()):
            assert arguments[name] == real.parameters[name].default, name
        bound.apply_defaults()
        return SimpleNamespace(**bound.arguments)

    def set_context_parallel_group(self, **arguments):
        names = "cp_group cp_global_ranks cp_stream"
        vars(self).update(vars(self._bind("set_context_parallel_group", arguments, names)))

    def __call__(self, **arguments):
        call = self._bind(
            "forward",
            arguments,
            "query_layer key_layer value_layer cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded "
            "cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv pad_between_seqs",
        )
        self.calls.append(call)
        group = self.cp_group
        size, rank = (1, 0) if group is None else (group.size(), group.rank())
        qkv = call.query_layer, call.key_layer, call.value_layer
        self._check_tensors(*qkv)
        lengths, padded = self._check_boundaries(call, size)
        if size > 1:
            self._check_group(call)

        document = torch.repeat_interleave(padded)
        position = torch.cat([torch.arange(n) for n in padded])
        is_real = position < lengths[document]
        rows = [zigzag(padded.tolist(), size, r) for r in range(size)]
        whole = [_Gather.apply(t.float(), group, rows, is_real) for t in qkv]
        out = self.attend(*whole, document, position).flatten(1)
        return out.masked_fill(~is_real[:, None], torch.nan)[rows[rank]].to(qkv[0].dtype)

    def attend(self, q, k, v, document, position):
        k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
        scale = self.config.softmax_scale or q.size(2) ** -0.5
        visible = (document[:, None] == document) & (position[:, None] >= position)
        scores = torch.einsum("qhd,khd->hqk", q, k).mul(scale).masked_fill(~visible, -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    def _check_tensors(self, q, k, v):
        config = self.config
        widths = config.kv_channels
        head_dim, value_dim = (widths, widths) if isinstance(widths, int) else widths
        kv_heads = config.num_gqa_groups or config.num_attention_heads
        assert q.shape == (len(q), config.num_attention_heads, head_dim)
        assert (k.shape, v.shape) == ((len(q), kv_heads, head_dim), (len(q), kv_heads, value_dim))
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
        for t in q, k, v:  # what its guess at the memory layout accepts of separate tensors
            assert t.storage_offset() == 0 and t.stride() == (t[0].numel(), t.size(2), 1)

    def _check_boundaries(self, call, size):
        real, offsets = call.cu_seqlens_q, call.cu_seqlens_q_padded
        for ours, keys in (real, call.cu_seqlens_kv), (offsets, call.cu_seqlens_kv_padded):
            assert ours.dtype == keys.dtype == torch.int32 and ours[0] == 0 and ours.equal(keys)
        lengths, padded = real.diff().long(), offsets.diff().long()
        assert lengths.shape == padded.shape and (lengths > 0).all() and (lengths <= padded).all()
        assert offsets[-1] == size * len(call.query_layer), "boundaries describe the whole pack"
        assert size == 1 or not (padded % (2 * size)).any()
        assert type(call.max_seqlen_q) is int, "anything else synchronises with the device"
        assert call.max_seqlen_q == call.max_seqlen_kv == padded.max()
        # False with padding gives wrong numbers. True without it rules out FlashAttention 2.
        assert call.pad_between_seqs is (not real.equal(offsets))
        return lengths, padded

    def _check_group(self, call):
        assert isinstance(self.cp_group, dist.ProcessGroup) and self.cp_stream is not None
        assert self.cp_global_ranks == dist.get_process_group_ranks(self.cp_group)
        assert os.environ.get("NVTE_BATCH_MHA_P2P_COMM") == "1", "opens a communicator per pair"
        for boundaries in call.cu_seqlens_q, call.cu_seqlens_q_padded:
            largest = boundaries.clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.cp_group)
            assert largest.equal(boundaries), "ranks disagree about the pack"


@contextlib.contextmanager
def installed(version="2.9.0", module_type=DotProductAttention):
    """Make the double importable as Transformer Engine, and let the backend accept a CPU."""
    modules = {
        "transformer_engine": SimpleNamespace(__version__=version),
        "transformer_engine.pytorch": SimpleNamespace(DotProductAttention=module_type),
    }
    with (
        replaced_modules(modules),
        mock.patch.object(DotProductAttention, "version", version),
        mock.patch.object(te_backend, "DEVICE_TYPE", "cpu"),
        # The double attends densely over the whole pack, which takes it 20 s on the long one.
        mock.patch.object(startup_check, "PACKS", startup_check.PACKS[:1]),
        mock.patch.dict(os.environ),
    ):
        os.environ.pop("NVTE_BATCH_MHA_P2P_COMM", None)
        yield


@contextlib.contextmanager
def replaced_modules(modules):
    # Not mock.patch.dict, which would also forget whatever torch imports in the meantime.
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(before)
