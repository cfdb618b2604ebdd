"""Builds everything that a run needs from its config, refusing early what cannot work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service import advice
from scheduler_service.costs.settings import is_fused
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from scheduler_service.output_locks import OutputLocks

from .. import sizing
from ..agreement import Agreement
from ..groups import wait_seconds, warm_world
from ..loader import Loader
from ..runtime import EntryPoint, Runtime, require_attention, require_room
from . import checkpoint_files, performance, staging
from .checkpoint import Checkpointer
from .config import TrainerConfig
from .engine import Engine
from .metrics import Metrics
from .models.interface import Blueprint, BuildContext
from .models.selection import blueprint_of
from .optimizer import Optimizer
from .parallel.mesh import Mesh
from .resuming import RunRecord

_log = logging.getLogger(__name__)


@dataclass
class Run:
    agreement: Agreement
    loader: Loader
    validation: dict[str, Loader]
    engine: Engine
    optimizer: Optimizer
    checkpointer: Checkpointer
    setup: Setup
    metrics: Metrics | None  # on rank 0
    locks: OutputLocks  # which rank 0 holds


@contextmanager
def assemble(config: TrainerConfig, device: torch.device) -> Iterator[Run]:
    """Collective over the world. A fault on one rank is raised on all of them."""
    agreement = Agreement(wait_seconds(config.collective_timeout))
    agreement.require_same(config.shared_flags)
    with OutputLocks() as locks:
        with agreement.together(wait_forever=True):  # a dead job's locks take a while to expire
            if agreement.rank == 0:
                _lock_outputs(config, locks)
        with _assemble(config, device, agreement, locks) as run:
            yield run
    agreement.close()


def _lock_outputs(config: TrainerConfig, locks: OutputLocks) -> None:
    for flag, folder in (("--save", config.checkpoints.save), ("--export", config.model.export)):
        if folder is not None:
            locks.add_folder(flag, folder)
    if config.metrics.file is not None:
        locks.add_file("--metrics-file", config.metrics.file)
    locks.acquire()


@contextmanager
def _assemble(
    config: TrainerConfig, device: torch.device, agreement: Agreement, locks: OutputLocks
) -> Iterator[Run]:
    timeout, checkpoints = config.collective_timeout, config.checkpoints
    as_sized = partial(performance.as_sized, requested=config.settings)
    if config.performance_mode:
        config = replace(config, settings=performance.with_compiling(config.settings, device.type))
    mesh = Mesh(config.settings, device, timeout)
    resumed = checkpoint_files.find(checkpoints, agreement)
    with agreement.together():
        blueprint = blueprint_of(config)
        shape, limits = blueprint.shape, config.job.limits(mesh.domain.size())
        processor = blueprint.load_processor()
    saved_budget = resumed.manifest.get("budget") if resumed and not resumed.weights_only else None
    entry = EntryPoint(
        domains=mesh.domains,
        agreement=agreement,
        choose_budget=lambda setup: sizing.choose_budget(as_sized(setup), saved_budget),
        placeholders=blueprint.bare_placeholders,
    )
    runtime = entry.set_up(
        shape,
        replace(mesh.settings, lora=blueprint.lora),
        cost=config.loader.cost_file,
        hardware=config.hardware,
        attention_backend=config.attention_backend,
        device=device,
        timeout=agreement.timeout,
        ranks_per_node=mesh.domain_ranks_per_node(),
        **limits,
    )
    spec, setup = config.job.spec_on(runtime.topology, runtime.cost), runtime._setup
    assert setup is not None  # as a model was described
    warm_world(device)

    with ExitStack() as stack:
        options: dict[str, Any] = {
            "runtime": runtime,
            "vocab_size": blueprint.vocab_size,
            "processor": processor,
            "mtp_depths": blueprint.mtp_depths,
            "pad_for_ddp": False,
            "timeout": agreement.timeout,
        }
        loader = stack.enter_context(Loader.from_config(config.loader, spec, **options))
        staging.position_loader(loader, config, resumed, agreement)
        schedule = staging.schedule_of(loader, config, resumed)
        validation = {}
        no_recompute = spec.topology.with_budget(spec.topology.max_tokens_per_rank)
        one_pass = JobSpec(
            config.validation.batches(spec.batch), no_recompute, runtime.forward_cost
        )
        for number, (name, source) in enumerate(config.validation.loaders.items()):
            run_id = f"{loader.run_id}/validation{f'-{number + 1}' if number else ''}"
            with _in_validation_set(name):
                validation[name] = stack.enter_context(
                    Loader.from_config(source, one_pass, run_id=run_id, **options)
                )
        _log.info(
            "run %s: %d ranks on %s, CP sizes %s, %s plans, %s ring",
            *(loader.run_id, dist.get_world_size(), device.type),
            *(list(spec.topology.cp_sizes), spec.topology.sync, loader.spec.topology.ring),
        )

        engine = _engine(config, blueprint, mesh, [loader, *validation.values()], runtime)
        if is_fused(as_sized(setup).settings):
            require_room(runtime, engine.model.settings)
        optimizer_config = replace(config.optimizer, schedule=schedule)
        optimizer = Optimizer(engine.model, engine.gradients, optimizer_config)
        record = RunRecord(
            *(config, engine.model, blueprint.identity(), optimizer_config.schedule),
            *(sizing.record(as_sized(setup)), loader, agreement),
        )
        checkpointer = Checkpointer(
            checkpoints, engine.model, optimizer, loader, agreement, record, locks
        )
        if resumed is not None:
            checkpointer.load(resumed)
        if checkpoints.save:
            checkpoint_files.prepare_folder(checkpoints.save, loader.iteration, agreement)
            locks.is_overtaken = checkpointer.is_overtaken
        metrics = None
        with agreement.together():
            if agreement.rank == 0:
                locks.confirm()
            # Opening the metrics truncates them at this iteration. A stage that is done must
            # not do that, or it would drop what later stages wrote.
            if agreement.rank == 0 and loader.iteration != loader.iterations:
                metrics = Metrics(config.metrics, loader.iteration, loader.iterations)
                stack.callback(metrics.close)
        yield Run(
            agreement, loader, validation, engine, optimizer, checkpointer, setup, metrics, locks
        )
    runtime.close()


@contextmanager
def _in_validation_set(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        note = f". {advice.VALIDATION_LIMIT}" if "--seq-length" in str(error) else ""
        raise InputError(f"in the validation set {name}: {error}{note}") from error


def _engine(
    config: TrainerConfig, blueprint: Blueprint, mesh: Mesh, loaders: list[Loader], runtime: Runtime
) -> Engine:
    longest_sample = max(loader.info.longest_sample for loader in loaders)
    context = BuildContext(
        mesh, loaders[0].spec.topology, runtime.groups, runtime._agreement, longest_sample
    )
    is_validation = config.validation.seq_length and longest_sample > loaders[0].info.longest_sample
    with advice.worded_for(advice.VALIDATION if is_validation else advice.COMMANDS):
        model = blueprint.build(context)
    require_attention(runtime, model.attention_layers)
    if config.performance_mode:
        performance.log_choices(model.settings)
    overlap = config.performance_mode and performance.overlaps_reduction(mesh.settings)
    return Engine(model, mesh, overlap=overlap, datasets=len(loaders[0].info.datasets))
