"""Builds everything that a run needs from its flags, refusing early what cannot work."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service.costs import HARDWARE, derive_cost, forward_only, load_cost_file
from scheduler_service.flags import job_spec
from scheduler_service.job import JobSpec
from trainer import checkpoint, flags, performance
from trainer.agreement import Agreement
from trainer.attention import select_backend
from trainer.checkpoint import Checkpointer
from trainer.engine import Engine
from trainer.groups import CpGroups, ranks_per_node, wait_seconds
from trainer.loader import Loader
from trainer.metrics import Metrics
from trainer.models.interface import ModelConfig
from trainer.models.selection import model_config
from trainer.optimizer import Optimizer
from trainer.parallel.fsdp import shard_model
from trainer.parallel.mesh import Mesh

_log = logging.getLogger(__name__)


@dataclass
class Run:
    agreement: Agreement
    loader: Loader
    validation: Loader | None
    engine: Engine
    optimizer: Optimizer
    checkpointer: Checkpointer
    metrics: Metrics | None  # on rank 0


@contextmanager
def assemble(args: argparse.Namespace, device: torch.device) -> Iterator[Run]:
    """Collective over the world. A fault on one rank is raised on all of them."""
    timeout = flags.collective_timeout(args)
    agreement = Agreement(wait_seconds(timeout))
    agreement.require_same(flags.shared_settings(args))
    mesh = Mesh(flags.parallel_config(args), device, timeout)
    with agreement.together():
        config = model_config(args)
        spec = _job_spec(args, config, mesh)
        # Once a fine-tune has saved, a restart of the same command must carry on from there.
        restarted = args.finetune and args.save and checkpoint.saved_in(args.save)
        resumed = checkpoint.find(args.save if restarted else args.load, args.save)
    agreement.require_same(
        {"checkpoint": resumed and resumed.name, "topology": vars(spec.topology)},
        fix="all ranks must see the same --load folder, and nodes must be equal in size",
    )
    groups = CpGroups(spec.topology.cp_sizes, device, domains=mesh.domains, timeout=timeout)

    with ExitStack() as stack:
        options: dict[str, Any] = {
            "groups": groups,
            "vocab_size": config.vocab_size,
            "mtp_depths": config.mtp_depths,
            "pad_for_ddp": False,
            "timeout": agreement.timeout,
        }
        loader = stack.enter_context(Loader.from_args(args, spec=spec, **options))
        loaders, validation = [loader], None
        if args.valid_dataset or args.valid_data_path:
            validation = Loader.from_args(
                _validation_args(args),
                spec=_validation_spec(spec),
                run_id=f"{loader.run_id}/validation",
                **options,
            )
            loaders.append(stack.enter_context(validation))
        _log.info(
            "run %s: %d ranks on %s, CP sizes %s, %s plans",
            *(loader.run_id, dist.get_world_size(), device.type),
            *(list(spec.topology.cp_sizes), spec.topology.sync),
        )

        engine = _engine(args, config, mesh, loaders, agreement)
        optimizer_config = flags.optimizer_config(args, loader.iterations)
        optimizer = Optimizer(engine.model, engine.gradients, optimizer_config)
        checkpointer = Checkpointer(engine.model, config.identity(), optimizer, loader, agreement)
        if resumed is not None and args.finetune and not restarted:
            checkpointer.load_weights(resumed)
        elif resumed is not None:
            checkpointer.load(resumed, override_schedule=args.override_opt_param_scheduler)
        if args.save:
            checkpoint.prepare_folder(args.save, loader.iteration, agreement)
        metrics = None
        with agreement.together():
            if agreement.rank == 0:
                metrics = _metrics(args, loader)
                stack.callback(metrics.close)
        yield Run(agreement, loader, validation, engine, optimizer, checkpointer, metrics)
    groups.close()
    agreement.close()


def _job_spec(args: argparse.Namespace, config: ModelConfig, mesh: Mesh) -> JobSpec:
    parallel = mesh.config
    if args.cost_file:
        cost = load_cost_file(args.cost_file)
    else:
        hardware = args.hardware or _detect_hardware(mesh.device)
        cost = derive_cost(config.shape, hardware, tensor_parallel_size=parallel.tensor)
    return job_spec(
        args,
        ranks=mesh.domain.size(),
        cost=cost,
        ranks_per_node=mesh.places_per_node(ranks_per_node()),
        sync=parallel.sync,
        pipeline_stages=parallel.pipeline,
        sample_multiple=parallel.tensor if parallel.sequence_parallel else 1,
    )


def _detect_hardware(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    name = torch.cuda.get_device_name(device).lower()
    return next((preset for preset in HARDWARE if preset in name), "h100")


def _validation_args(args: argparse.Namespace) -> argparse.Namespace:
    changes = {"train_iters": args.eval_iters, "calibrate": False}
    changes |= {"sft_mock_dataset_config_json": None, "split": None}
    if args.valid_dataset:
        changes |= {"dataset": [args.valid_dataset]}
    else:
        changes |= {"scheduler_addr": None, "dataset": [], "data_path": [args.valid_data_path]}
    return argparse.Namespace(**(vars(args) | changes))


def _validation_spec(spec: JobSpec) -> JobSpec:
    return replace(spec, batch=replace(spec.batch, epochs=1), cost=forward_only(spec.cost))


def _engine(
    args: argparse.Namespace,
    config: ModelConfig,
    mesh: Mesh,
    loaders: list[Loader],
    agreement: Agreement,
) -> Engine:
    weight_dtype = torch.float64 if args.fp64 else torch.float32
    # The GPU's attention kernels take nothing wider.
    bf16 = args.bf16 or (mesh.device.type == "cuda" and not args.fp64)
    compute_dtype = torch.bfloat16 if bf16 else weight_dtype
    shape, peers = config.shape, mesh.tensor.size()
    backend = select_backend(
        args.attention_backend,
        loaders[0].groups,
        dtype=compute_dtype,
        heads=shape.heads // peers,
        kv_heads=shape.kv_heads // peers,
        head_dim=shape.head_dim,
        value_dim=shape.value_dim,
    )
    for loader in loaders:
        loader.attention_backend = backend
    with agreement.together():
        model = config.build(
            mesh,
            weight_dtype,
            recompute=args.recompute_activations,
            longest_sample=max(loader.info.longest_sample for loader in loaders),
        )
    if mesh.config.fsdp:
        shard_model(model, mesh, compute_dtype)
    if args.performance_mode:
        performance.log_choices(mesh.config)
    overlap = args.performance_mode and performance.overlaps_reduction(mesh.config)
    return Engine(model, mesh, compute_dtype, overlap=overlap)


def _metrics(args: argparse.Namespace, loader: Loader) -> Metrics:
    return Metrics(
        loader.iteration,
        loader.iterations,
        log_interval=args.log_interval,
        file=args.metrics_file,
        tensorboard_dir=args.tensorboard_dir,
    )
