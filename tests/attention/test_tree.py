"""Attention over documents that share prefixes, against one whole document at a time."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist

from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes
from tests.attention.flash_double import cuda_kernel_on_cpu
from tests.attention.one_process import verify_group
from tests.attention.reference import ALONE, Pack, dense_attention, recomputed
from tests.attention.test_operator import under
from tests.attention.test_ring import group_of
from tests.attention.test_te_backend import double as transformer_engine
from tests.attention.test_two_level import two_level_groups
from trainer.attention import PackLayout, attention
from trainer.attention.tree import ancestor_blocks
from trainer.recurrent import Stretch

LAYERS = [
    {},
    {"sinks": True, "softcap": 2.0},
    {"window": 11},
    {"window": 2, "sinks": True},
    {"chunk": 13},
    {"window": 17, "chunk": 29, "softcap": 3.0},
]


class Tree(Pack):
    """Its tensors have a row for each token that some document owns, in depth-first order."""

    def __init__(self, lengths, prefixes, cp_size, **options):
        self.whole, self.prefixes, self.paths = lengths, prefixes, []
        self.unit = 2 * cp_size if cp_size > 1 else 1
        steps = zip(prefixes.order, prefixes.shared, strict=True)
        super().__init__([lengths[document] - n for document, n in steps], cp_size, **options)
        path, first = [], 0
        for shared, own, padded in zip(prefixes.shared, self.lengths, self.padded, strict=True):
            path = path[:shared] + list(range(first, first + own))
            self.paths.append(path)
            first += padded

    @classmethod
    def drawn(cls, seed, cp_size, **options):
        draw, unit = random.Random(seed), 2 * cp_size if cp_size > 1 else 1
        lengths, shared = [], []
        for _ in range(draw.randint(3, 9)):
            most = lengths[-1] - 1 if lengths else 0
            start = draw.choice([most, most, *shared[-1:], draw.randint(0, most), 0])
            shared.append(start - start % unit)
            lengths.append(shared[-1] + draw.choice([1, 2, 9, 19, 30]))
        order = draw.sample(range(len(lengths)), len(lengths))
        lengths = [lengths[order.index(document)] for document in range(len(order))]
        return cls(lengths, Prefixes(order, shared), cp_size, seed=seed, **options)

    def layout(self, group, backend=None):
        padded = [n + -n % self.unit for n in self.whole]
        return PackLayout(self.whole, padded, group, self.device, backend, prefixes=self.prefixes)

    def rows(self, group):
        return torch.from_numpy(self.layout(group).sharding.indices(group.index)).to(self.device)

    def expected(self):
        dtype = torch.promote_types(self.dtype, torch.float32)
        qkv = [t.to(dtype, copy=True).requires_grad_() for t in self.qkv]
        out = torch.zeros_like(self.dout, dtype=dtype)
        for path, shared in zip(self.paths, self.prefixes.shared, strict=True):
            q, k, v = (t[path].transpose(0, 1) for t in qkv[:3])
            k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
            result = dense_attention(q, k, v, *qkv[3:], **self.options)
            out[path[shared:]] = result.transpose(0, 1)[shared:]
        return [out.detach(), *torch.autograd.grad(out, qkv, self.dout.to(dtype))]


def verify_trees(seeds, two_level=False):
    size = dist.get_world_size()
    group = two_level_groups(2)[size] if two_level else group_of(size)
    for seed in seeds:
        options = {} if two_level else LAYERS[seed % len(LAYERS)]
        attend = recomputed(reentrant=False) if seed % 5 == 0 else attention
        Tree.drawn(seed, size, widths=(8, 4), **options).verify(group, attend=attend)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_trees_match_the_reference_under_every_mask(ranks, size):
    ranks.run(size, verify_trees, range(12 * size, 12 * size + 12))


def test_a_two_level_ring_takes_trees(ranks):
    ranks.run(4, verify_trees, range(3), two_level=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "options"), [(1, {}), (2, {}), (1, {"window": 11})])
def test_flash_attention_takes_trees(device, size, options):
    with cuda_kernel_on_cpu() if device == "cpu" else contextlib.nullcontext():
        verify_group(Tree.drawn(1, size, dtype=torch.bfloat16, device=device, **options), size)


@pytest.mark.parametrize("options", [{}, {"window": 11}])
def test_attention_over_a_tree_can_be_kept(options):
    Tree.drawn(2, 1, **options).verify(ALONE, attend=under("keep"))


@pytest.mark.slow
def test_one_graph_serves_packs_with_and_without_prefixes():
    torch.compiler.reset()
    compiled = torch.compile(under("keep"), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for pack in Pack([21, 9], 1), Tree.drawn(1, 1), Tree.drawn(2, 1):
            pack.verify(ALONE, attend=compiled)


def test_a_chat_of_many_turns_takes_few_blocks_and_no_pair_twice():
    turns = 100
    lengths = [10 * turn + 11 for turn in range(turns)]
    prefixes = Prefixes(range(turns), range(0, 10 * turns, 10))
    tree = PackLayout(lengths, lengths, ALONE, prefixes=prefixes).sharding
    blocks = ancestor_blocks(tree, torch.device("cpu"))
    assert len(blocks) <= 8
    pairs = [zip(b.queries.lengths, b.keys.lengths, strict=True) for b in blocks]
    rectangles = sum(queries * keys for block in pairs for queries, keys in block)
    squares = sum(n**2 - shared**2 for n, shared in zip(lengths, prefixes.shared, strict=True))
    assert 2 * rectangles + (tree.padded_lengths**2).sum() == squares


def test_our_ring_runs_a_tree_in_place_of_transformer_engine():
    tree = Tree.drawn(1, 1, dtype=torch.bfloat16)
    with transformer_engine() as backend:
        assert tree.layout(ALONE, backend).engine is None
        tree.verify(ALONE, backend)


def test_what_needs_whole_documents_is_refused():
    layout = Tree.drawn(1, 1).layout(ALONE)
    for use in Stretch.of, lambda each: each.cu_seqlens, lambda each: each.cu_seqlens_padded:
        with pytest.raises(InputError, match="cannot share prefixes"):
            use(layout)
    pair = type(ALONE)((0, 1), 0, None)
    with pytest.raises(InputError, match="shares 6 tokens, but a group of 2 needs a multiple of 4"):
        PackLayout([8, 8], [8, 8], pair, prefixes=Prefixes([0, 1], [0, 6]))
