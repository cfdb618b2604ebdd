"""The loader that takes the place of Megatron's data loader and packing scheduler."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from types import TracebackType
from typing import Any, NamedTuple, Self, cast

import torch

from scheduler_service.data import BatchSpec
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from scheduler_service.planning import CostModel

from ..groups import WAIT_SECONDS, require_process_group
from ..loader import Loader
from ..loader.opening import PlanSource
from ..loader.step import Step
from ..runtime import set_up
from .batches import MegatronMicrobatch, MegatronPacker
from .grid import MegatronGroups, check_config, needs_tp_cp_groups, read_model, read_topology

_LOADER_OPTIONS = (
    *("train_iters", "vocab_size", "read_row", "path_map", "cache_dir"),
    *("prefetch", "timeout", "run_id"),
)


class MegatronStep(NamedTuple):
    """One iteration: the four results of Megatron's `wrap_data_iterator`, in their order.

    Attributes:
        data_iterator: For `forward_backward_func`; under a virtual pipeline, one for each stage.
        num_microbatches: The same on every rank.
        tokens: The sum of the real lengths of the iteration's samples.
        squared_tokens: The sum of their squares.
    """

    data_iterator: Any
    num_microbatches: int
    tokens: float
    squared_tokens: float


class MegatronLoader:
    """Yields one `MegatronStep` per iteration.

    Every rank creates it, iterates over it and closes it, tensor and pipeline peers included.

    Attributes:
        topology: What was read from Megatron's config and groups.
    """

    def __init__(
        self,
        config: Any,
        pg_collection: Any,
        batch: BatchSpec,
        source: PlanSource,
        *,
        cost: CostModel | None = None,
        datasets: Sequence[str] = (),
        weights: Sequence[float] = (),
        sharded: bool = True,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        """Opens the job.

        Args:
            config: The model's `TransformerConfig`.
            pg_collection: The model's `ProcessGroupCollection`.
            batch: The batch size, seed and length policy.
            source: A service's client, or datasets to plan in this process.
            cost: For the whole model, on one DP×CP rank. By default it is derived from `config`.
            datasets: The service's names for the data, if it has several.
            weights: One for each dataset of a blend.
            sharded: Yield each rank's shard, for our `get_batch`. False yields whole packs on
                tensor rank 0 alone, for Megatron's own function to shard and broadcast.
            device: Where tensors go; by default the current GPU under NCCL, or else the CPU.
            options: `train_iters`, `vocab_size`, `read_row`, `path_map`, `cache_dir`, `prefetch`,
                `timeout` and `run_id`, as for `Loader`.
        """
        require_process_group()
        params_type, self._replayable = _megatron_types()
        if unknown := sorted(set(options) - set(_LOADER_OPTIONS)):
            raise InputError(
                f"MegatronLoader has no option {unknown[0]}; it passes on only "
                + ", ".join(_LOADER_OPTIONS)
            )
        check_config(config, sharded=sharded)
        groups = MegatronGroups(config, pg_collection, device)
        self.topology = read_topology(config, groups.domain, groups.handles)
        self._stages: int = config.virtual_pipeline_model_parallel_size or 1
        self._reads = sharded or pg_collection.tp.rank() == 0
        self._runtime = runtime = set_up(
            *(() if cost else read_model(config, options.get("vocab_size") or 0)),
            cost=cost,
            attention_backend=None,
            timeout=options.get("timeout", WAIT_SECONDS),
            groups=groups,
            **asdict(self.topology),
        )
        spec = JobSpec(batch, self.topology, runtime.cost, tuple(datasets), tuple(weights))
        packer = MegatronPacker(
            self.topology,
            groups.device,
            sharded=sharded,
            cp_groups=groups.handles if config.dynamic_context_parallel else {},
            tp_cp_groups=pg_collection.dynamic_tp_cp if needs_tp_cp_groups(config) else {},
            params_type=params_type,
        )
        self._loader = Loader(spec, source, runtime=runtime, packer=packer, **options)

    @property
    def iteration(self) -> int:
        """The next iteration to train. A step counts as trained once it is yielded."""
        return self._loader.iteration

    def __iter__(self) -> Iterator[MegatronStep]:
        for step in self._loader:
            iterators = [self._iterator(step) for _ in range(self._stages)]
            yield MegatronStep(
                iterators if self._stages > 1 else iterators[0],
                len(step),
                float(step.tokens),
                float(step.squared_tokens),
            )

    def state_dict(self) -> dict[str, Any]:
        """The cursor, exactly as `Loader` stores it."""
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, new_stage: bool = False) -> None:
        """Carry on from a `state_dict`, under any layout, as `Loader` does."""
        self._loader.load_state_dict(state, new_stage=new_stage)

    def close(self) -> None:
        self._loader.close()
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._loader.__exit__(kind, error, trace)
        self._runtime.__exit__(kind)

    def _iterator(self, step: Step) -> Any:
        if not self._reads:
            return None
        batches = [dict(cast(MegatronMicrobatch, mb).batch) for mb in step.microbatches]
        for batch in batches:  # Megatron writes to both, and virtual stages must not see that
            if "packed_seq_params" in batch:
                batch["packed_seq_params"] = copy.copy(batch["packed_seq_params"])
        return self._replayable(iter(batches))


def _megatron_types() -> tuple[Any, Any]:
    try:
        from megatron.core.packed_seq_params import PackedSeqParams
        from megatron.core.rerun_state_machine import RerunDataIterator
    except ImportError as error:
        raise InputError(f"{error}; install megatron-core 0.21 or newer") from error
    if not hasattr(PackedSeqParams, "tp_cp_group"):
        raise InputError("this megatron-core predates 0.21, whose batches we make; upgrade it")
    return PackedSeqParams, RerunDataIterator
