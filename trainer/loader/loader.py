"""The loader that a training loop iterates over: plans in, packed microbatches out."""

from __future__ import annotations

import argparse
import logging
import socket
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from scheduler_service.calibration import CostFit
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST, load_cost_file
from scheduler_service.data import Dataset, DataSource, open_dataset, reopen_dataset
from scheduler_service.errors import InputError, OutdatedServiceError
from scheduler_service.flags import job_spec
from scheduler_service.job import Job, JobSpec, Member
from scheduler_service.planning import CostModel, Sync
from scheduler_service.schedule import LocalJob, Schedule

from ..agreement import Agreement, RankError, collective_timeout
from ..attention import Backend
from ..groups import (
    WAIT_SECONDS,
    CpGroups,
    current_device,
    ranks_per_node,
    require_process_group,
)
from .cursor import load_cursor, save_cursor
from .flags import LoaderConfig
from .packing import Packer
from .prefetch import Prefetcher
from .profile import profile_cost
from .revisions import Adoption, Revision, Revisions
from .rows import ReadRow, RowReader
from .skipping import IterationSet, Skipped
from .step import Step, StepBuilder

PlanSource = SchedulerClient | Sequence[DataSource]

_log = logging.getLogger(__name__)
_CLOSE_AFTER_FAULT_SECONDS = 2.0
_VOCABULARY_OF_ANY_MODEL = 2


class Loader:
    """Yields one `Step` per iteration. Every rank creates it, iterates over it and closes it.

    Attributes:
        iteration: The next iteration to train. A step counts as trained once it is yielded.
        skipped: The iterations passed over so far, with their samples and tokens.
        groups: This rank's CP groups, all built and warmed.
        attention_backend: What `attention` runs on; set it before iterating. None is our ring.
    """

    def __init__(
        self,
        spec: JobSpec,
        source: PlanSource,
        *,
        train_iters: int | None = None,
        device: torch.device | str | None = None,
        vocab_size: int | None = None,
        read_row: ReadRow | None = None,
        path_map: Sequence[tuple[str, str]] = (),
        cache_dir: Path | None = None,
        calibrate: bool = False,
        prefetch: int = 2,
        timeout: float = WAIT_SECONDS,
        groups: CpGroups | None = None,
        mtp_depths: int = 0,
        pad_for_ddp: bool = True,
        run_id: str | None = None,
        run_name: str = "",
        skip_iterations: Iterable[int | range] = (),
        pairs: bool = False,
        packer: Packer | None = None,
    ) -> None:
        """Opens the job and builds its groups. A fault on any rank is raised on all of them.

        Args:
            spec: The job. Its topology's `ranks` is the world's size, unless `groups` is given.
            source: A service's client, or datasets to plan in this process.
            train_iters: Stop before this iteration, or with the data if that ends first.
            device: Where tensors go; by default the current GPU under NCCL, or else the CPU.
            vocab_size: Refuse token ids from this one up.
            read_row: Fetches rows in place of the datasets, which then need only hold lengths.
            path_map: (the service's folder, this rank's folder) pairs.
            calibrate: Adopt the cost constants that are fitted to the job's timings.
            prefetch: Steps to hold ready.
            timeout: Seconds to wait for a step or for another rank.
            groups: Groups to use in place of new ones over the whole world. Plans are priced for
                their ring, whatever the spec's.
            pad_for_ddp: Make each rank's last backward a safe place to reduce gradients.
            run_name: Shown in the stats beside `run_id`, and may be the same for many launches.
            skip_iterations: Pass over these batches without reading their rows.
            pairs: The loop takes preference pairs, and the data must hold them. In a microbatch,
                document 2k is then a chosen sample and document 2k + 1 its rejected one.
            packer: For an adapter that gives microbatches another form.
        """
        require_process_group()
        if prefetch < 1:
            raise InputError(f"prefetch must be at least 1, got {prefetch}")
        if groups:
            spec = replace(spec, topology=groups.priced(spec.topology))
        self.device = groups.device if groups else current_device(device)
        self.iteration, self._last_batch_full = 0, False
        self.attention_backend: Backend | None = None
        self._prefetch, self._vocab_size = prefetch, vocab_size
        self._pad_for_ddp = pad_for_ddp
        self._own_packer = packer or Packer(spec.topology, self.device, None, mtp_depths)
        self._skip, self.skipped = IterationSet.of(skip_iterations), Skipped()
        self._prefetcher: Prefetcher | None = None
        self._unreported: deque[Step] = deque()
        self._agreement = agreement = Agreement(timeout)

        agreement.require_same(
            asdict(spec)
            | {"train_iters": train_iters, "calibrate": calibrate, "mtp_depths": mtp_depths}
            | {"skip_iterations": str(self._skip)}
        )
        if groups is None and spec.topology.ranks != agreement.size:
            raise InputError(
                f"the topology has {spec.topology.ranks} ranks and the world {agreement.size}; "
                "make them equal"
            )
        self.run_id: str = agreement.gather(run_id or uuid.uuid4().hex[:12])[0]
        rank = groups.rank if groups else agreement.rank
        member = Member(
            self.run_id, rank, agreement.rank, agreement.size, socket.gethostname(), run_name
        )
        with ExitStack() as resources:
            with agreement.together():
                self._job, spec, datasets = _open(source, spec, member, cache_dir, resources)
                self.info = self._job.info
                _check_pairs(self.info.paired, pairs)
                if isinstance(source, SchedulerClient) and read_row is None:
                    datasets = [
                        reopen_dataset(ref, path_map=path_map, cache_dir=cache_dir)
                        for ref in self.info.datasets
                    ]
                self._datasets, self._reader = datasets, RowReader(datasets, vocab_size, read_row)
            for dataset in datasets if agreement.rank == 0 else ():
                for line in dataset.passed_over:
                    _log.warning("%s", line)
            agreement.require_same(
                {
                    "planner version": self.info.planner_version,
                    "group sizes": self.info.cp_sizes,
                    "ring": spec.topology.ring,
                    "cost": asdict(spec.cost),
                    "data fingerprints": [ref.fingerprint for ref in self.info.datasets],
                },
                fix="use one version of dyncp, on the same data, on every replica and rank",
            )
            self.spec, self._owns_groups = spec, groups is None
            self._revisions = Revisions(Revision(spec.revision, 0, spec.cost))
            if groups and groups.two_level and spec.topology.ring == "flat":
                groups.flatten()
            self.groups = groups or CpGroups(
                self.info.cp_sizes,
                self.device,
                timeout=collective_timeout(timeout),
                topology=spec.topology,
            )
            self._resources: ExitStack | None = resources.pop_all()
        self._adoption = Adoption(self._job, spec, member) if calibrate else None
        ends = [end for end in (train_iters, self.info.iterations) if end is not None]
        self.iterations: int | None = min(ends, default=None)

    @classmethod
    def from_args(
        cls,
        args: argparse.Namespace,
        *,
        cost: CostModel = DEFAULT_COST,
        sync: Sync = "free",
        spec: JobSpec | None = None,
        **options: Any,
    ) -> Self:
        """The loader that the flags of `add_loader_arguments` describe.

        `--cost-file` overrides `cost`. Under FSDP, pass `sync="lockstep"`. A `spec` replaces the
        one made from the job flags, and other keywords go to the constructor.
        """
        require_process_group()
        spec = spec or job_spec(
            args,
            ranks=dist.get_world_size(),
            ranks_per_node=ranks_per_node(),
            sync=sync,
            cost=load_cost_file(args.cost_file) if args.cost_file else cost,
        )
        return cls.from_config(LoaderConfig.from_args(args), spec, **options)

    @classmethod
    def from_config(cls, config: LoaderConfig, spec: JobSpec, **options: Any) -> Self:
        timeout = options.get("timeout", WAIT_SECONDS)
        if config.service and config.service.timeout_seconds >= timeout:
            raise InputError(
                f"--scheduler-timeout {config.service.timeout_seconds:g} must be below the "
                f"{timeout:g} s that ranks wait for each other; lower it, or raise the loader's "
                "timeout (--distributed-timeout-minutes, in the trainer)"
            )
        spec = replace(spec, datasets=config.datasets, weights=config.weights)
        flagged: dict[str, Any] = {
            "train_iters": config.train_iters,
            "path_map": config.path_map,
            "cache_dir": config.cache_dir,
            "calibrate": config.calibrate,
            "run_name": config.run_name,
            "skip_iterations": config.skip_iterations.spans,
        }
        with ExitStack() as client:
            source: PlanSource = config.sources
            if config.service:
                source = client.enter_context(SchedulerClient.from_config(config.service))
            loader = cls(spec, source, **(flagged | options))
            if loader._resources is not None:
                client.enter_context(loader._resources)
                loader._resources = client.pop_all()
        return loader

    def __iter__(self) -> Iterator[Step]:
        """The steps from `iteration` on. After a `break`, iterating again carries on."""
        if not self._stop_prefetching(self._agreement.timeout):
            raise RankError("another rank is still in the previous loop over this loader")
        if self._resources is None:
            raise InputError("the loader is closed; make a new one")
        iterations = range(
            self.iteration, sys.maxsize if self.iterations is None else self.iterations
        )
        self._prefetcher = prefetcher = Prefetcher(
            iterations,
            self._job,
            self._revisions,
            self._agreement,
            StepBuilder(self._reader, self._packer(), self.groups, self._pad_for_ddp),
            depth=self._prefetch,
            adoption=self._adoption,
            skip=self._skip,
        )
        try:
            for _ in iterations:
                step = prefetcher.get()
                self.iteration = step.iteration + 1
                size = step.summary.samples // (1 + self.info.paired)
                self._last_batch_full = size == self.spec.batch.global_batch_size
                if step.iteration in self._skip:
                    self.skipped = self.skipped.including(step.iteration, step.summary)
                    _log.warning(
                        "skipped iteration %d: %d samples, %d tokens",
                        *(step.iteration, step.summary.samples, step.tokens),
                    )
                else:
                    yield step
                step.finish()
                self._unreported.append(step)
                self._report()
        finally:
            prefetcher.stop()

    def wait(self, seconds: float) -> bool:
        """Inside a loop: whether its next turn can begin, after waiting up to `seconds` for that.

        So a loop that must answer a signal need not block on a service that is down.
        """
        if not self._prefetcher or self._prefetcher.stopped or self.iteration == self.iterations:
            return True
        return self._prefetcher.wait(seconds)

    def state_dict(self) -> dict[str, Any]:
        """The cursor, as JSON. Take it after the optimizer's step; any rank's will do."""
        return save_cursor(
            self.iteration,
            self.spec,
            self.info,
            self._datasets,
            self._revisions,
            self.skipped,
            last_batch_full=self._last_batch_full,
        )

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False
    ) -> None:
        """Carry on from a `state_dict`, on any number of ranks. Call it before iterating."""
        iteration, revisions = load_cursor(
            state, self.spec, self.info, self._datasets, allow_changed_data=allow_changed_data
        )
        if self.iterations is not None and iteration > self.iterations:
            raise InputError(
                f"the saved job has trained {iteration} iterations, and this one ends at "
                f"{self.iterations}; --train-iters and --epochs are totals, so raise them"
            )
        self.iteration, self._revisions = iteration, revisions or self._revisions
        self.skipped = Skipped.from_json(state.get("skipped"))

    @property
    def revision(self) -> Revision:
        """The cost constants that the next iteration is planned with."""
        return self._revisions.since(self.iteration)[0]

    def adopt(self, cost: CostModel) -> None:
        """Plan with rank 0's `cost` from now on. Every rank calls it, before iterating."""
        if not self._stop_prefetching(self._agreement.timeout):
            raise RankError("another rank is still iterating over this loader")
        self._revisions.add(self.iteration, CostModel(**self._agreement.gather(asdict(cost))[0]))

    def profile(self, forward_backward: Callable[[Step], object]) -> CostFit:
        """Time a step of made-up packs, and adopt the constants that fit it.

        Every rank calls it, before iterating. Discard the gradients that it leaves.
        """
        fit = profile_cost(
            forward_backward,
            self._packer(),
            self.groups,
            self._agreement,
            prior=self.revision.cost,
            longest_sample=self.info.longest_sample,
            vocab_size=self._vocab_size or _VOCABULARY_OF_ANY_MODEL,
        )
        self.adopt(fit.cost)
        return replace(fit, cost=self.revision.cost)

    def close(self) -> None:
        self._close(self._agreement.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After a fault the other ranks may be stuck in a collective until this one exits.
        self._close(self._agreement.timeout if kind is None else _CLOSE_AFTER_FAULT_SECONDS)

    def _packer(self) -> Packer:
        return replace(self._own_packer, backend=self.attention_backend)

    def _close(self, patience: float) -> None:
        if self._resources is None:
            return
        if self._prefetcher is not None:
            self._prefetcher.stop()
        self._report()
        self._resources.close()  # also ends a wait for a plan
        self._resources = None
        if self._stop_prefetching(patience) and patience > _CLOSE_AFTER_FAULT_SECONDS:
            self._agreement.close()
            if self._owns_groups:
                self.groups.close()

    def _stop_prefetching(self, patience: float) -> bool:
        if self._prefetcher is None:
            return True
        self._prefetcher.stop()
        return self._prefetcher.join(patience)

    def _report(self) -> None:
        topology = self.spec.topology
        reduces = self._pad_for_ddp and topology.sync == "free" and topology.ranks > 1
        while self._unreported and (progress := self._unreported[0].progress(reduces)):
            self._job.report(progress)
            if self._adoption is not None:
                self._adoption.record(progress)
            self._unreported.popleft()


def _check_pairs(held: bool, wanted: bool) -> None:
    if held and not wanted:
        raise InputError(
            "the data holds preference pairs, and this loop would learn the rejected answers too; "
            "open it with --column chosen_input_ids, or give a preference loop's Loader pairs=True"
        )
    if wanted and not held:
        raise InputError(
            "this loop takes preference pairs, and the data holds none; give it chosen_input_ids "
            "and rejected_input_ids, as `dyncp prepare` writes them, and no --column"
        )


def _open(
    source: PlanSource, spec: JobSpec, member: Member, cache_dir: Path | None, stack: ExitStack
) -> tuple[Job, JobSpec, list[Dataset]]:
    """This rank's plans, the spec that they follow, and the datasets if it had to open them."""
    if isinstance(source, SchedulerClient):
        try:
            job = source.open_job(spec, member)
        except OutdatedServiceError as error:
            spec = _for_old_service(spec, error)
            if member.world_rank == 0:
                _log.warning(
                    "the service is too old to plan with %s, so this job runs a flat ring on "
                    "simpler costs, and may be slower; upgrade the service",
                    ", ".join(error.settings),
                )
            job = source.open_job(spec, member)
        stack.callback(job.close)
        return job, spec, []
    datasets = [open_dataset(each, cache_dir=cache_dir) for each in source]
    return LocalJob(Schedule(datasets, spec, cache_dir=cache_dir), member.rank), spec, datasets


def _for_old_service(spec: JobSpec, error: OutdatedServiceError) -> JobSpec:
    """Does without the settings that change only speed. Any other would change the data."""
    terms = [name.removeprefix("cost.") for name in error.settings if name != "topology.ring"]
    if not set(terms) <= set(asdict(spec.cost)):
        raise error
    cost = replace(spec.cost, **dict.fromkeys(terms, 0))
    return replace(spec, topology=replace(spec.topology, ring="flat"), cost=cost)
