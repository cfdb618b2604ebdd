"""What the tests with and without megatron-core share."""

import torch.distributed as dist

from scheduler_service.data import BatchSpec, DataSource
from tests.training.harness import DEAR_RINGS
from trainer.attention import PackLayout
from trainer.groups import CpGroup
from trainer.megatron import MegatronLoader


def open_loader(config, groups, path, samples, **options):
    batch = BatchSpec(global_batch_size=samples)
    return MegatronLoader(
        config, groups, batch, [DataSource(str(path))], cost=DEAR_RINGS, **options
    )


def iterators_of(step):
    return step.data_iterator if isinstance(step.data_iterator, list) else [step.data_iterator]


def layout_of(params, fixed_group=None):
    """What our ring needs, from nothing but what Megatron's attention layer is given."""
    handle = params.cp_group or fixed_group
    ranks = tuple(dist.get_process_group_ranks(handle))
    group = CpGroup(ranks, handle.rank(), handle if len(ranks) > 1 else None)
    lengths, padded = params.cu_seqlens_q.diff(), params.cu_seqlens_q_padded.diff()
    return PackLayout(lengths.tolist(), padded.tolist(), group)


def zigzag(boundaries, size, rank):
    """A rank's indices in a pack, by Transformer Engine's rule."""
    held = []
    for start, stop in zip(boundaries[:-1], boundaries[1:], strict=True):  # noqa: RUF007
        if size == 1:
            held += range(start, stop)
            continue
        chunk, rest = divmod(stop - start, 2 * size)
        assert rest == 0
        held += range(start + rank * chunk, start + (rank + 1) * chunk)
        held += range(stop - (rank + 1) * chunk, stop - rank * chunk)
    return held
