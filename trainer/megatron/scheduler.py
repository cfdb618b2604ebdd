"""Our planner in the place of Megatron's own, behind Megatron's data loader and training loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology, plan_batch

from .grid import DEFAULT_COST, read_topology

Round = list[list[int]]  # for each rank of the domain, the ids in its pack
Lengths = Sequence[tuple[int, int]]  # each sample's id and length


class _Pack(NamedTuple):
    cp_size: int
    ids: list[int]


def install_scheduler(cost: CostModel = DEFAULT_COST) -> None:
    """Make `--dynamic-context-parallel` pack by our plans. Call it on every rank before `pretrain`.

    Megatron still reads, exchanges and shards the samples, in training and in evaluation.

    Args:
        cost: For the whole model, on one DP × CP rank.
    """
    try:
        from megatron.core.datasets import data_schedule as theirs
        from megatron.core.datasets.data_schedule_utils import align_sample_id_groups
    except ImportError as error:
        raise InputError(f"{error}; install megatron-core 0.21 or newer") from error

    class Scheduler(theirs.DefaultDynamicCPScheduler):  # type: ignore[misc]
        def run(self, *arguments: Any) -> Any:
            *_, dp_cp_group, _device, config = arguments
            _check_sends(config)
            sizes = [size for size in self.cp_group_sizes if size >= self.min_cp_size]
            self.topology = read_topology(config, dist.get_process_group_ranks(dp_cp_group), sizes)
            return super().run(*arguments)

        def get_groups_and_subsamples(self, samples: Lengths) -> Any:
            def repack(few: Lengths) -> Any:
                plain = theirs.DefaultDynamicCPScheduler(
                    *(self.max_seqlen_per_dp_cp_rank, self.cp_size, self.dp_size, None),
                    pad_sequences=self.pad_sequences,
                    min_cp_size=self.min_cp_size,
                    cp_group_sizes=self.cp_group_sizes,
                )
                return plain.get_groups_and_subsamples(few)

            # Our empty rounds are gone, so under a virtual pipeline some may have to be split.
            return align_sample_id_groups(
                full_rounds(samples, self.topology, cost, repack),
                self.topology.round_multiple,
                cp_group_sizes=self.topology.cp_sizes,
                sample_lengths=dict(samples),
                max_seq_len_per_rank=self.max_seqlen_per_dp_cp_rank,
                pad_sequences=self.pad_sequences,
            )

    theirs.scheduler_map[theirs.PackingSchedulerEnum.DEFAULT_DYNAMIC_CP] = Scheduler


def _check_sends(config: Any) -> None:
    """A stage that is still warming up only sends, while the next exchanges shapes both ways."""
    if config.virtual_pipeline_model_parallel_size is not None and not config.overlap_p2p_comm:
        raise InputError(
            "without overlap_p2p_comm, Megatron's virtual pipeline can hang on a step of few "
            "microbatches, and plans vary their number; remove --no-overlap-p2p-communication"
        )


def full_rounds(
    samples: Lengths, topology: Topology, cost: CostModel, repack: Callable[[Lengths], list[Round]]
) -> list[Round]:
    """The plan's rounds with no rank idle, since Megatron has no microbatch of zero weight.

    `repack` gets the samples of a round that cannot be filled.
    """
    lengths = dict(samples)
    plan = plan_batch([length for _, length in samples], topology, cost)
    planned: dict[int, list[_Pack]] = {}
    for mb in plan.microbatches:
        ids = [samples[index][0] for index in mb.samples]
        planned.setdefault(mb.round, []).append(_Pack(mb.cp_size, ids))
    rounds = []
    for packs in planned.values():
        if filled := _fill(packs, lengths, topology):
            rounds.append([list(pack.ids) for pack in filled for _ in range(pack.cp_size)])
        else:
            rounds += repack([(each, lengths[each]) for pack in packs for each in pack.ids])
    return rounds


def _fill(packs: list[_Pack], lengths: dict[int, int], topology: Topology) -> list[_Pack] | None:
    """Split packs onto the idle ranks, which slows nothing, and failing that widen the smallest."""

    def split(pack: _Pack) -> list[_Pack]:
        ids = sorted(pack.ids, key=lengths.__getitem__)
        return [_Pack(pack.cp_size, ids[start::2]) for start in (0, 1)] if len(ids) > 1 else []

    def widen(pack: _Pack) -> list[_Pack]:
        size = min((size for size in topology.cp_sizes if size > pack.cp_size), default=0)
        tokens = [lengths[each] for each in pack.ids]
        fits = size and topology.pack_length(tokens, size) <= topology.capacity(size)
        return [_Pack(size, pack.ids)] if fits else []

    def ranks(some: list[_Pack]) -> int:
        return sum(pack.cp_size for pack in some)

    while idle := topology.ranks - ranks(packs):
        changes = (
            (pack, parts)
            for change in (split, widen)
            for pack in sorted(packs)
            if (parts := change(pack)) and ranks(parts) - pack.cp_size <= idle
        )
        if (found := next(changes, None)) is None:
            return None
        # Each size divides all larger ones, so from the largest down every group is aligned.
        packs = sorted([*(pack for pack in packs if pack is not found[0]), *found[1]], reverse=True)
    return packs
