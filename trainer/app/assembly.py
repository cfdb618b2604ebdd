"""Builds everything that a run needs from its config, refusing early what cannot work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service.costs import HARDWARE, derive_cost, forward_only, load_cost_file
from scheduler_service.job import JobSpec

from ..agreement import Agreement
from ..attention import select_backend
from ..groups import CpGroups, ranks_per_node, wait_seconds
from ..loader import Loader
from . import checkpoint_files, performance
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
    metrics: Metrics | None  # on rank 0


@contextmanager
def assemble(config: TrainerConfig, device: torch.device) -> Iterator[Run]:
    """Collective over the world. A fault on one rank is raised on all of them."""
    timeout, checkpoints = config.collective_timeout, config.checkpoints
    agreement = Agreement(wait_seconds(timeout))
    agreement.require_same(config.shared_flags)
    mesh = Mesh(config.settings, device, timeout)
    with agreement.together():
        blueprint = blueprint_of(config)
        spec = _job_spec(config, blueprint, mesh)
    agreement.require_same({"topology": vars(spec.topology)}, fix="nodes must be equal in size")
    resumed = checkpoint_files.find(checkpoints, agreement)
    groups = CpGroups(spec.topology.cp_sizes, device, domains=mesh.domains, timeout=timeout)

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
            "run %s: %d ranks on %s, CP sizes %s, %s plans",
            *(loader.run_id, dist.get_world_size(), device.type),
            *(list(spec.topology.cp_sizes), spec.topology.sync),
        )

        engine = _engine(config, blueprint, mesh, [loader, *validation.values()], agreement)
        optimizer_config = config.optimizer.over(loader.iterations)
        optimizer = Optimizer(engine.model, engine.gradients, optimizer_config)
        checkpointer = Checkpointer(
            checkpoints, engine.model, blueprint.identity(), optimizer, loader, agreement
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
        yield Run(agreement, loader, validation, engine, optimizer, checkpointer, metrics)
    groups.close()
    agreement.close()


def _job_spec(config: TrainerConfig, blueprint: Blueprint, mesh: Mesh) -> JobSpec:
    settings = mesh.settings
    if config.loader.cost_file:
        cost = load_cost_file(config.loader.cost_file)
    else:
        hardware = config.hardware or _detect_hardware(mesh.device)
        cost = derive_cost(blueprint.shape, hardware, tensor_parallel_size=settings.tensor)
    return config.job.spec(
        ranks=mesh.domain.size(),
        cost=cost,
        ranks_per_node=mesh.places_per_node(ranks_per_node()),
        sync=settings.sync,
        pipeline_stages=settings.pipeline,
        sample_multiple=settings.sample_multiple,
        pack_multiple=settings.pack_multiple,
    )


def _detect_hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    name = torch.cuda.get_device_name(device).lower()
    return next((preset for preset in HARDWARE if preset in name), "h100")


def _validation_spec(spec: JobSpec) -> JobSpec:
    return replace(spec, batch=replace(spec.batch, epochs=1), cost=forward_only(spec.cost))


def _engine(
    config: TrainerConfig,
    blueprint: Blueprint,
    mesh: Mesh,
    loaders: list[Loader],
    agreement: Agreement,
) -> Engine:
    shape, peers = blueprint.shape, mesh.tensor.size()
    backend = select_backend(
        config.attention_backend,
        loaders[0].groups,
        dtype=mesh.compute_dtype,
        heads=shape.heads // peers,
        kv_heads=shape.kv_heads // peers,
        head_dim=shape.head_dim,
        value_dim=shape.value_dim,
    )
    for loader in loaders:
        loader.attention_backend = backend
    longest_sample = max(loader.info.longest_sample for loader in loaders)
    topology = loaders[0].spec.topology
    model = blueprint.build(Site(mesh, topology, loaders[0].groups, agreement, longest_sample))
    if config.performance_mode:
        performance.log_choices(mesh.settings)
    overlap = config.performance_mode and performance.overlaps_reduction(mesh.settings)
    return Engine(model, mesh, overlap=overlap)
