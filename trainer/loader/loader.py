"""The loader that a training loop iterates over: plans in, packed microbatches out."""

from __future__ import annotations

import argparse
import functools
import logging
import socket
import sys
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from scheduler_service.calibration import CostFit
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST, Settings, load_cost_file
from scheduler_service.costs.settings import RecomputePolicy, settings_for_sync, with_policy
from scheduler_service.data import reopen_dataset
from scheduler_service.errors import InputError
from scheduler_service.flags import JobConfig, job_spec
from scheduler_service.job import JobSpec, Member, PlanSlice
from scheduler_service.launches import Launch
from scheduler_service.planning import CostModel, Sync
from scheduler_service.prepare.chat_format import chat_format_of

from ..agreement import Agreement, RankError
from ..attention import Backend
from ..groups import WAIT_SECONDS, CpGroups, ranks_per_node, require_process_group
from ..runtime import EntryPoint, Runtime, require_agreeing_rounds, set_up
from .core import LoaderCore, ReadSamples
from .cursor import Cursor
from .empty_steps import EmptySteps
from .flags import LoaderConfig
from .opening import PlanSource, check_pairs, open_job
from .packing import Packer
from .profile import profile_cost
from .revisions import Adoption, Revision, Revisions
from .rows import ReadRow, RowReader
from .skipping import IterationSet
from .step import Step

_log = logging.getLogger(__name__)
_CLOSE_AFTER_FAULT_SECONDS = 2.0
_VOCABULARY_OF_ANY_MODEL = 2
_DECODING_THREADS = 4


class Loader(Cursor):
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
        processor: Any = None,
    ) -> None:
        """Opens the job and builds its groups. A fault on any rank is raised on all of them.

        Args:
            spec: The job. Its topology's `ranks` is the world's size, unless `groups` is given.
            source: A service's client, or datasets to plan in this process.
            train_iters: Stop before this iteration, or with the data if that ends first.
            device: Where tensors go; by default the current GPU under NCCL, or else the CPU.
            vocab_size: Refuse token ids from this one up.
            read_row: Fetches rows in place of the datasets, which then need only hold lengths.
            path_map: (the service's folder, this rank's folder) pairs. They apply to images too.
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
            processor: The model's, for data that was prepared with images.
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
        self._prefetch, self._vocab_size = prefetch, vocab_size
        self._skip = IterationSet.of(skip_iterations)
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
                self._job, spec, datasets = open_job(source, spec, member, cache_dir, resources)
                self.info = self._job.info
                check_pairs(self.info.paired, pairs)
                if isinstance(source, SchedulerClient) and read_row is None:
                    datasets = [
                        reopen_dataset(ref, path_map=path_map, cache_dir=cache_dir)
                        for ref in self.info.datasets
                    ]
                bare = runtime._placeholders if runtime else None
                self._reader = RowReader(datasets, vocab_size, read_row, processor, path_map, bare)
            self._processor = processor
            self._chat_format = functools.partial(chat_format_of, self.info.datasets, path_map)
            for dataset in datasets if agreement.rank == 0 else ():
                for line in dataset.passed_over:
                    _log.warning("%s", line)
            decoding = ThreadPoolExecutor(_DECODING_THREADS, "dyncp-decode")  # they start on demand
            self._owned.callback(decoding.shutdown)
            if processor is not None and agreement.rank == 0 and not spec.cost.per_patch:
                _log.warning(
                    "plans leave out the vision tower's time and memory; give the loader the "
                    "model, and Settings with a vision_tower"
                )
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
                EntryPoint(agreement=agreement).set_up(
                    cost=spec.cost,
                    device=device,
                    timeout=timeout,
                    groups=groups,
                    **asdict(replace(spec.topology, allowed_cp_sizes=self.info.cp_sizes)),
                )
            )
            self._resources: ExitStack | None = resources.pop_all()
        self.groups, self.device = self.runtime.groups, self.runtime.device
        fitter = self._job if isinstance(source, SchedulerClient) else None
        self._core = LoaderCore(
            self.runtime,
            agreement,
            packer
            or Packer(spec.topology, self.device, None, mtp_depths, map_decoding=decoding.map),
            Revisions(Revision(spec.revision, 0, spec.cost)),
            pad_for_ddp,
            Adoption(spec.topology, member, fitter) if calibrate else None,
            self._job.report,
            spec.share_prefixes,
        )
        self._stream: Generator[PlanSlice, None, None] | None = None
        self._streamed_revision: Revision | None = None
        refs = self.info.datasets
        super().__init__(Launch(spec.batch, spec.weights, refs, datasets, train_iters, cache_dir))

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
            settings = with_policy(settings or settings_for_sync(sync), recompute_policy)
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
            settings = replace(settings or settings_for_sync(sync), share_prefixes=True)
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
        with closing(self._with_skipped()) as steps:
            yield from (step for step in steps if step is not None)

    def _with_skipped(self) -> Generator[Step | None, None, None]:
        """Like iterating over the loader, but yields None for each skipped iteration.

        This lets a loop handle a signal during a long span of skipped iterations.
        """
        if self._resources is None:
            raise InputError("the loader is closed; make a new one")
        stop = sys.maxsize if self.iterations is None else self.iterations
        iterations, core = range(self.iteration, stop), self._core
        with closing(core.steps(iterations, self._plan, self._prefetch, self._end_stream)) as steps:
            for step in steps:
                self._advance(step)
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
