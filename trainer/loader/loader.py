"""The loader that a training loop iterates over: plans in, packed microbatches out."""

from __future__ import annotations

import argparse
import functools
import json
import logging
import socket
import sys
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from scheduler_service.calibration import CostFit
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST, Settings, load_cost_file
from scheduler_service.costs.settings import RecomputePolicy
from scheduler_service.data import Dataset, DataSource, open_dataset, reopen_dataset
from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.errors import InputError, OutdatedServiceError
from scheduler_service.flags import JobConfig, job_spec
from scheduler_service.job import Job, JobSpec, Member, PlanSlice
from scheduler_service.planning import CostModel, Sync
from scheduler_service.prepare.chat_format import chat_format_of
from scheduler_service.schedule import LocalJob, Schedule
from scheduler_service.stages import Launch
from scheduler_service.text import dataset_names

from ..agreement import Agreement, RankError
from ..attention import Backend
from ..groups import WAIT_SECONDS, CpGroups, ranks_per_node, require_process_group
from ..runtime import Runtime, require_agreeing_rounds, set_up
from .core import LoaderCore, ReadSamples
from .cursor import Cursor, revisions_to_json, saved_revisions
from .empty_steps import EmptySteps
from .flags import LoaderConfig
from .packing import Packer
from .profile import profile_cost
from .revisions import Adoption, Revision, Revisions
from .rows import ReadRow, RowReader
from .skipping import IterationSet, Skipped
from .step import Step

PlanSource = SchedulerClient | Sequence[DataSource]

_log = logging.getLogger(__name__)
_CLOSE_AFTER_FAULT_SECONDS = 2.0
_VOCABULARY_OF_ANY_MODEL = 2


class Loader:
    """Yields one `Step` per iteration. Every rank creates it, iterates over it and closes it.

    Attributes:
        iteration: The next iteration to train. A step counts as trained once it is yielded.
        stage_settings: JSON of what defines a stage besides its batches, such as the schedule.
            States record it, and `load_state_dict` takes a change in it for a new stage.
        skipped: The iterations skipped so far, with their samples and tokens.
        runtime: The groups, the kernel and the estimates that the job runs with.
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
        runtime: Runtime | None = None,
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
            pad_for_ddp: Append a zero-weight microbatch where DDP's gradient reduction could
                otherwise deadlock with a ring.
            run_name: Shown in the stats beside `run_id`, and may be the same for many launches.
            skip_iterations: Skip these batches without reading their rows.
            pairs: The loop takes preference pairs, and the data must hold them. In a microbatch,
                document 2k is then a chosen sample and document 2k + 1 its rejected one.
            packer: For an adapter that gives microbatches another form.
            runtime: From `set_up`, in place of `groups` and `device`. The caller closes it.
        """
        require_process_group()
        if prefetch < 1:
            raise InputError(f"prefetch must be at least 1, got {prefetch}")
        if spec.share_prefixes and mtp_depths:
            raise InputError(
                "multi-token prediction gives a shared prefix's last rows the labels of several "
                "samples; drop --share-prefixes"
            )
        if spec.stage is not None:
            raise InputError("a loader takes its stage from load_state_dict; give it stage=None")
        if groups := runtime.groups if runtime else groups:
            spec = replace(spec, topology=groups.priced(spec.topology))
        self.iteration = 0
        self.stage_settings: Mapping[str, Any] = {}
        self._prefetch, self._vocab_size = prefetch, vocab_size
        self._skip, self.skipped = IterationSet.of(skip_iterations), Skipped()
        self._agreement = agreement = Agreement(timeout)
        self._empty_steps = EmptySteps(is_speaker=agreement.rank == 0)
        self._owned = ExitStack()  # process groups; destroying them after a fault could hang
        self._owned.callback(agreement.close)

        agreement.require_same(
            asdict(spec)
            | {"train_iters": train_iters, "calibrate": calibrate, "mtp_depths": mtp_depths}
            | {"skip_iterations": str(self._skip)}
        )
        require_agreeing_rounds(spec.topology)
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
                self._reader = RowReader(datasets, vocab_size, read_row)
            self._chat_format = functools.partial(
                chat_format_of, self.info.datasets, path_map, cache_dir
            )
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
            if groups and groups.two_level and spec.topology.ring == "flat":
                groups.flatten()
            self.spec = spec
            self.runtime = runtime or self._owned.enter_context(
                set_up(
                    cost=spec.cost,
                    device=device,
                    timeout=timeout,
                    groups=groups,
                    _agreement=agreement,
                    **asdict(replace(spec.topology, allowed_cp_sizes=self.info.cp_sizes)),
                )
            )
            self._resources: ExitStack | None = resources.pop_all()
        self.groups, self.device = self.runtime.groups, self.runtime.device
        fitter = self._job if isinstance(source, SchedulerClient) else None
        self._core = LoaderCore(
            self.runtime,
            agreement,
            packer or Packer(spec.topology, self.device, None, mtp_depths),
            Revisions(Revision(spec.revision, 0, spec.cost)),
            pad_for_ddp,
            Adoption(spec.topology, member, fitter) if calibrate else None,
            self._job.report,
        )
        self._stream: Generator[PlanSlice, None, None] | None = None
        self._streamed_revision: Revision | None = None
        refs = self.info.datasets
        self._cursor = Cursor(
            Launch(spec.batch, spec.weights, refs, datasets, train_iters, cache_dir)
        )
        self.iterations = _earlier(train_iters, self.info.iterations)

    @classmethod
    def from_args(
        cls,
        args: argparse.Namespace,
        *,
        cost: CostModel | None = None,
        sync: Sync | None = None,
        spec: JobSpec | None = None,
        model: Any = None,
        settings: Settings | None = None,
        recompute_policy: RecomputePolicy | None = None,
        **options: Any,
    ) -> Self:
        """The loader that the flags of `add_loader_arguments` describe.

        Given a `model` and its `settings`, it runs `set_up` for them, which chooses the kernel and
        derives the cost. `cost` overrides that, and `--cost-file` overrides both. Under FSDP, say
        so in `settings`, or pass `sync="lockstep"`. `recompute_policy` sets that field of
        `settings`. A `spec` replaces the one made from the job flags, and other keywords go to the
        constructor.
        """
        require_process_group()
        config, ranks = LoaderConfig.from_args(args), dist.get_world_size()
        sync = sync or (settings or Settings()).sync
        if recompute_policy is not None:
            settings = (settings or Settings.for_sync(sync)).with_policy(recompute_policy)
        cost = load_cost_file(args.cost_file) if args.cost_file and not spec else cost
        if model is None and settings is None:
            cost, per_node = cost or DEFAULT_COST, ranks_per_node()
            spec = spec or job_spec(
                args, ranks=ranks, ranks_per_node=per_node, sync=sync, cost=cost
            )
            return cls.from_config(config, spec, **options)
        if spec is not None:
            raise InputError("`spec` already has a topology and a cost; leave it or `model` out")
        job = JobConfig.from_args(args)
        if job.share_prefixes:
            settings = replace(settings or Settings.for_sync(sync), share_prefixes=True)
        shared = {
            name: options[name] for name in ("device", "timeout", "groups") if name in options
        }
        runtime = set_up(model, settings, cost=cost, sync=sync, **shared, **job.limits(ranks))
        spec = job.spec_on(runtime.topology, runtime.cost)
        loader = cls.from_config(config, spec, runtime=runtime, **options)
        loader._owned.enter_context(runtime)
        return loader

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
        with closing(self.with_skipped()) as steps:
            yield from (step for step in steps if step is not None)

    def with_skipped(self) -> Generator[Step | None, None, None]:
        """Like iterating over the loader, but yields None for each skipped iteration.

        This lets a loop handle a signal during a long span of skipped iterations.
        """
        if self._resources is None:
            raise InputError("the loader is closed; make a new one")
        stop = sys.maxsize if self.iterations is None else self.iterations
        iterations, core = range(self.iteration, stop), self._core
        with closing(core.steps(iterations, self._plan, self._prefetch, self._end_stream)) as steps:
            for step in steps:
                self.iteration = step.iteration + 1
                self._cursor.advance(step.iteration, step.summary, short=self._is_cut_short(step))
                if step.iteration in self._skip:
                    self.skipped = self.skipped.including(step.iteration, step.summary)
                    _log.warning(
                        "skipped iteration %d: %d samples, %d tokens",
                        *(step.iteration, step.summary.samples, step.tokens),
                    )
                    yield None
                else:
                    self._empty_steps.count(step)
                    yield step
                core.finish(step)

    @property
    def attention_backend(self) -> Backend | None:
        """What `attention` runs on; set it before iterating. None is our ring."""
        return self.runtime.backend

    @attention_backend.setter
    def attention_backend(self, backend: Backend | None) -> None:
        self.runtime.backend = backend

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for the next step, and returns whether it can be taken at once.

        So a loop that must answer a signal need not block on a service that is down.
        """
        return self.iteration == self.iterations or self._core.wait(seconds)

    def state_dict(self) -> dict[str, Any]:
        """The cursor, as JSON. Take it after the optimizer's step; any rank's will do."""
        first_cost = self.runtime.comparable(self.spec.cost)
        return (
            self._cursor.to_json(self.iteration, self._settings_as_stored())
            | {"iterations": self.iterations, "skipped": self.skipped.to_json()}
            | revisions_to_json(first_cost, self._core.revisions.since(self.iteration))
        )

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False, new_stage: bool = False
    ) -> None:
        """Carry on from a `state_dict`, on any number of ranks. Call it before iterating.

        With `new_stage`, this job's datasets, weights and batches may differ from the saved ones,
        and each dataset goes on from its cursor. If the state is of this stage already, the stage
        resumes. If it is of a later stage, the loader yields nothing.
        """
        cursor = self._cursor.loaded(
            state,
            self._settings_as_stored(),
            new_stage=new_stage,
            allow_changed_data=allow_changed_data,
        )
        history, train_iters = cursor.history, cursor.launch.train_iters
        iteration = history.iteration
        if cursor.past_stage is not None:
            self.iterations = iteration
            if self._agreement.rank == 0:
                _log.warning(
                    "this job is stage %d, which ended before iteration %d; the saved run is at "
                    "stage %d, so there is nothing to train",
                    *(cursor.past_stage + 1, history.end_of(cursor.past_stage)),
                    len(history.stages),
                )
        else:
            if (stage := history.stage()) != self.spec.stage:
                self._core.require_idle()
                self._job.begin(stage)
                self.spec, self.info = replace(self.spec, stage=stage), self._job.info
            self.iterations = end = _earlier(train_iters, self.info.iterations)
            is_empty = stage is not None and end == stage.first_iteration
            if end is not None and (iteration > end or is_empty):
                raise InputError(
                    f"the saved job has trained {iteration} iterations, and this one ends at "
                    f"{end}; --train-iters is the run's total, and --epochs and --train-tokens "
                    "are the stage's, so raise them"
                )
        self._cursor, self.iteration = cursor, iteration
        if revisions := saved_revisions(state, self.runtime.comparable(self.spec.cost)):
            self._core.revisions = revisions.following(self.spec.revision, self.spec.cost)
        self.skipped = Skipped.from_json(state.get("skipped"))

    @property
    def stage(self) -> int:
        """The stage that the run is at, counted from 1."""
        return len(self._cursor.history.stages)

    @property
    def stage_start(self) -> int:
        """That stage's first iteration."""
        return self._cursor.history.current.first_iteration

    @property
    def stage_is_past(self) -> bool:
        """Whether the loaded state is from a later stage, in which case this job has no steps."""
        return self._cursor.past_stage is not None

    @property
    def dataset_use(self) -> dict[str, DatasetUse]:
        """For each dataset, in the job's order: its tokens in this stage, and its epochs so far.

        Empty if the service is too old to count them.
        """
        paths = [ref.source.path for ref in self.info.datasets]
        used = None if self.stage_is_past else self._cursor.history.current.used
        return dict(zip(dataset_names(self.spec.datasets, paths), used or (), strict=False))

    @property
    def revision(self) -> Revision:
        """The cost constants that the next iteration is planned with."""
        return self._core.revisions.since(self.iteration)[0]

    def adopt(self, cost: CostModel) -> None:
        """Plan with rank 0's `cost` from now on. Every rank calls it, before iterating."""
        self._core.require_idle()
        cost = CostModel(**self._agreement.gather(asdict(cost))[0])
        self._core.revisions.add(self.iteration, cost)

    def profile(self, forward_backward: Callable[[Step], object]) -> CostFit:
        """Times a step of synthetic packs, and adopts the cost constants fitted to it.

        Every rank calls it, before iterating. Discard the gradients that it leaves.
        """
        self._core.require_idle()
        fit = profile_cost(
            forward_backward,
            self._core,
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

    def _plan(self, iteration: int, revision: Revision) -> tuple[PlanSlice, ReadSamples | None]:
        """Runs in the prefetch thread, which alone touches the stream of plans."""
        self._core.require_wanted(iteration)
        if self._stream is None or revision != self._streamed_revision:
            self._end_stream()
            self._job.revise(revision.cost, revision.number)
            self._streamed_revision = revision
            self._stream = self._job.plans(iteration, self.iterations)
        plan = next(self._stream, None)
        if plan is None or plan.iteration != iteration:
            raise RankError(f"the stream of plans ended before iteration {iteration}")
        return plan, None if iteration in self._skip else self._reader.read

    def _settings_as_stored(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(dict(self.stage_settings))))

    def _is_cut_short(self, step: Step) -> bool:
        """Whether the step's batch might have been larger with more epochs."""
        batch, is_last = self.spec.batch, step.iteration + 1 == self.info.iterations
        size = step.summary.samples // (1 + self.info.paired)
        return is_last and batch.epochs is not None and size != batch.global_batch_size

    def _end_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _close(self, patience: float) -> None:
        if self._resources is None:
            return
        self._empty_steps.conclude()
        self._core.stop_prefetching(0)
        self._core.finish()
        self._resources.close()  # also ends a wait for a plan
        self._resources = None
        if self._core.stop_prefetching(patience) and patience > _CLOSE_AFTER_FAULT_SECONDS:
            self._owned.close()


def _earlier(*ends: int | None) -> int | None:
    return min((end for end in ends if end is not None), default=None)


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
    """Drops the settings that an old service lacks, if they affect only speed. Otherwise raises."""
    terms = [name.removeprefix("cost.") for name in error.settings if name != "topology.ring"]
    if not set(terms) <= set(asdict(spec.cost)):
        raise error
    cost = replace(spec.cost, **dict.fromkeys(terms, 0))
    return replace(spec, topology=replace(spec.topology, ring="flat"), cost=cost)
