"""Builds everything that a run needs from its config, refusing early what cannot work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service.costs import forward_only, load_cost_file
from scheduler_service.costs.derivation import cost_of
from scheduler_service.costs.fitting import BUDGETS
from scheduler_service.costs.hardware import Hardware
from scheduler_service.costs.setup import Setup
from scheduler_service.job import JobSpec

from ..agreement import Agreement
from ..attention import AttentionLayer, expected_kernel, select_backend
from ..groups import CpGroups, ranks_per_node, wait_seconds, warm_world
from ..loader import Loader
from . import checkpoint_files, estimates, performance
from .checkpoint import Checkpointer
from .config import TrainerConfig
from .engine import Engine
from .metrics import Metrics
from .models.interface import Blueprint, Site
from .models.selection import blueprint_of
from .optimizer import Optimizer
from .parallel.mesh import Mesh

_log = logging.getLogger(__name__)


@dataclass
class Run:
    agreement: Agreement
    loader: Loader
    validation: dict[str, Loader]
    engine: Engine
    optimizer: Optimizer
    checkpointer: Checkpointer
    usage: estimates.Usage
    metrics: Metrics | None  # on rank 0


@contextmanager
def assemble(config: TrainerConfig, device: torch.device) -> Iterator[Run]:
    """Collective over the world. A fault on one rank is raised on all of them."""
    timeout, checkpoints = config.collective_timeout, config.checkpoints
    agreement = Agreement(wait_seconds(timeout))
    agreement.require_same(config.shared_flags)
    mesh = Mesh(config.settings, device, timeout)
    hardware = estimates.find_hardware(config.hardware, device, ranks_per_node(), agreement)
    resumed = checkpoint_files.find(checkpoints, agreement)
    with agreement.together():
        blueprint = blueprint_of(config)
        spec, setup = _job_spec(config, blueprint, mesh, hardware, resumed)
    agreement.require_same({"topology": vars(spec.topology)}, fix="nodes must be equal in size")
    groups = CpGroups(
        spec.topology.cp_sizes,
        device,
        domains=mesh.domains,
        timeout=timeout,
        topology=spec.topology,
    )
    warm_world(device)

    with ExitStack() as stack:
        options: dict[str, Any] = {
            "groups": groups,
            "vocab_size": blueprint.vocab_size,
            "mtp_depths": blueprint.mtp_depths,
            "pad_for_ddp": False,
            "timeout": agreement.timeout,
        }
        loader = stack.enter_context(Loader.from_config(config.loader, spec, **options))
        validation = {}
        for number, (name, source) in enumerate(config.validation.loaders.items()):
            run_id = f"{loader.run_id}/validation{f'-{number + 1}' if number else ''}"
            validation[name] = stack.enter_context(
                Loader.from_config(source, _validation_spec(spec), run_id=run_id, **options)
            )
        _log.info(
            "run %s: %d ranks on %s, CP sizes %s, %s plans, %s ring",
            *(loader.run_id, dist.get_world_size(), device.type),
            *(list(spec.topology.cp_sizes), spec.topology.sync, loader.spec.topology.ring),
        )

        engine = _engine(config, blueprint, mesh, [loader, *validation.values()], agreement)
        if setup.kernel and not (config.loader.cost_file or config.loader.calibrate):
            _warn_if_mispriced(setup.kernel, loader)
        optimizer_config = config.optimizer.over(loader.iterations)
        optimizer = Optimizer(engine.model, engine.gradients, optimizer_config)
        checkpointer = Checkpointer(
            *(checkpoints, engine.model, blueprint.identity(), optimizer, loader, agreement),
            budget=estimates.budget_record(setup),
            overrides=config.model.recorded_overrides,
        )
        if resumed is not None:
            checkpointer.load(resumed)
        if checkpoints.save:
            checkpoint_files.prepare_folder(checkpoints.save, loader.iteration, agreement)
        metrics = None
        with agreement.together():
            if agreement.rank == 0:
                metrics = Metrics(config.metrics, loader.iteration, loader.iterations)
                stack.callback(metrics.close)
        usage = estimates.Usage(setup, device, agreement)
        yield Run(agreement, loader, validation, engine, optimizer, checkpointer, usage, metrics)
    groups.close()
    agreement.close()


def _job_spec(
    config: TrainerConfig,
    blueprint: Blueprint,
    mesh: Mesh,
    hardware: Hardware,
    resumed: checkpoint_files.Found | None,
) -> tuple[JobSpec, Setup]:
    settings, budget = replace(mesh.settings, lora=blueprint.lora), config.job.max_tokens_per_rank
    spec = config.job.spec(
        ranks=mesh.domain.size(),
        ranks_per_node=mesh.places_per_node(ranks_per_node()),
        max_tokens_per_rank=budget or BUDGETS[0],
        sync=settings.sync,
        pipeline_stages=settings.pipeline,
        sample_multiple=settings.sample_multiple,
        pack_multiple=settings.pack_multiple,
    )
    kernel = expected_kernel(config.attention_backend, mesh.device, spec.topology.ring != "flat")
    priced = kernel if kernel in hardware.kernel_flops else None
    setup = Setup(blueprint.shape, hardware, settings, spec.topology, priced)
    if budget is None:
        saved = resumed.manifest.get("budget") if resumed and not resumed.weights_only else None
        setup = estimates.choose_budget(setup, saved)
    elif mesh.device.type == "cuda":
        estimates.warn_if_too_large(setup)
    on_flat_ring = expected_kernel(config.attention_backend, mesh.device)
    if on_flat_ring != kernel and not config.job.ring_given:
        setup = estimates.faster_ring(setup)
    cost = load_cost_file(config.loader.cost_file) if config.loader.cost_file else cost_of(setup)
    return replace(spec, topology=setup.topology, cost=cost), setup


def _warn_if_mispriced(priced: str, loader: Loader) -> None:
    if loader.attention_backend and (kernel := loader.attention_backend.kernel) != priced:
        _log.warning("plans are priced for %s, but %s runs; add --calibrate", priced, kernel)


def _validation_spec(spec: JobSpec) -> JobSpec:
    return replace(spec, batch=replace(spec.batch, epochs=1), cost=forward_only(spec.cost))


def _engine(
    config: TrainerConfig,
    blueprint: Blueprint,
    mesh: Mesh,
    loaders: list[Loader],
    agreement: Agreement,
) -> Engine:
    longest_sample = max(loader.info.longest_sample for loader in loaders)
    topology = loaders[0].spec.topology
    model = blueprint.build(Site(mesh, topology, loaders[0].groups, agreement, longest_sample))
    shape, peers = blueprint.shape, mesh.tensor.size()
    sizes = shape.heads // peers, shape.kv_heads // peers, shape.head_dim, shape.value_dim
    backend = select_backend(
        config.attention_backend,
        loaders[0].groups,
        dtype=mesh.compute_dtype,
        layers=model.attention_layers or [AttentionLayer(*sizes)],
        agreement=agreement,
    )
    for loader in loaders:
        loader.attention_backend = backend
    if config.performance_mode:
        performance.log_choices(mesh.settings)
    overlap = config.performance_mode and performance.overlaps_reduction(mesh.settings)
    return Engine(model, mesh, overlap=overlap)
