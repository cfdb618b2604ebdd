"""The flags of `dyncp plan`, and the trainer's command line that they amount to."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from scheduler_service import architectures
from scheduler_service.cli.dry_run.comparison import (
    Candidate,
    CpComparison,
    Workload,
    compare,
    compare_at_best,
)
from scheduler_service.costs import HARDWARE, MODELS, Settings, load_cost_file
from scheduler_service.costs.configs import apply_overrides
from scheduler_service.costs.derivation import adapted_cost, cost_of
from scheduler_service.costs.files import load_model_config, shape_of
from scheduler_service.costs.fitting import (
    flags_of,
    largest_budget,
    with_patch_budget,
    with_recompute_choices,
)
from scheduler_service.costs.hardware import GIB
from scheduler_service.costs.presets import PRESETS
from scheduler_service.costs.setup import Setup
from scheduler_service.data import (
    Batch,
    Dataset,
    DataSource,
    add_source_arguments,
    source_from_args,
)
from scheduler_service.errors import InputError
from scheduler_service.flags import (
    JobConfig,
    add_job_arguments,
    batch_spec,
    flag_of,
    positive_int,
    split_blend,
)
from scheduler_service.job import JobSpec
from scheduler_service.planning import CostModel, Topology
from scheduler_service.planning.geometry import domain_ranks_per_node
from scheduler_service.settings_flags import (
    add_model_config_argument,
    add_settings_arguments,
    check_tower_flags,
    settings_from_args,
)
from scheduler_service.text import plain

_DEFAULT_MODEL = "llama3-8b"
_ANY_SAMPLE = 2**31 - 1  # stands for a budget that is still to be chosen
_CHOSEN = {"max_seqlen_per_dp_cp_rank", "recompute_activations", "recompute_policy", "ring"}
_CHOSEN |= {"use_distributed_optimizer", "use_torch_fsdp2", "hybrid_sharding"}
_CHOSEN |= {"sequence_packing_scheduler", "context_parallel_size", "dynamic_context_parallel"}
_CHOSEN |= {"min_dynamic_context_parallel_size", "max_dynamic_context_parallel_size"}
_REPEATED = {"mask_column", "ignore_column"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", nargs="*", metavar="DATASET", help="a dataset, or a blend such as 0.7 A 0.3 B"
    )
    _add_trainer_arguments(parser)

    add = parser.add_argument_group("cluster").add_argument
    count: dict[str, Any] = {"type": positive_int, "metavar": "N"}
    add("--ranks", required=True, help="GPUs, divided by the tensor and pipeline sizes", **count)
    add("--ranks-per-node", default=8, help="GPUs in a node (default 8)", **count)
    add(
        "--sync",
        choices=["free", "lockstep", "pipeline"],
        help="when ranks wait for each other (default: as the parallelism demands)",
    )

    group = parser.add_argument_group("time and memory")
    add = group.add_argument
    add(
        "--model",
        help=f"a config.json, a name on the hub, or one of {', '.join(MODELS)} "
        f"(default {_DEFAULT_MODEL})",
    )
    add_model_config_argument(group)
    add("--hardware", choices=list(HARDWARE), help="(default h100)")
    add("--gpu-memory-gib", help="of one GPU (default: the hardware's)", **count)
    add("--cost-file", metavar="FILE", help="constants to use in place of derived ones")
    add("--recommend", action="store_true", help="find the fastest setting that fits")

    add = parser.add_argument_group("output").add_argument
    add("--iterations", default=10, help="how many to plan, from the first (default 10)", **count)
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--svg", type=Path, metavar="FILE", help="draw one step as ranks by time")
    add("--trace", type=Path, metavar="FILE", help="write the same step for ui.perfetto.dev")


def _add_trainer_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_job_arguments(parser)
    add_settings_arguments(parser)


@dataclass(frozen=True)
class DryRunConfig:
    """What the flags say.

    Attributes:
        spec: Of the job as given. Where the budget is still to be chosen, any sample fits it.
        setup, model_config: None with a cost file and no model.
    """

    sources: tuple[DataSource, ...]
    spec: JobSpec
    fixed_cp: bool
    setup: Setup | None
    model_config: Mapping[str, Any] | None
    measured_cost: CostModel | None
    auto_budget: bool
    recommend: bool

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        job, settings = JobConfig.from_args(args), settings_from_args(args)
        auto_budget = job.max_tokens_per_rank is None
        _check_cost_file(args, auto_budget)
        if args.recommend and args.sync:
            raise InputError("--recommend chooses the sharding, which decides --sync; drop --sync")
        if auto_budget or args.recommend:
            job = replace(job, max_tokens_per_rank=_ANY_SAMPLE)
        paths, weights = split_blend(args.dataset)
        spec = replace(_spec(args, job, settings), weights=weights)
        config = setup = None
        if args.model or not args.cost_file:
            config = load_model_config(args.model or _DEFAULT_MODEL)
            config = apply_overrides(config, args.model_config)
            if any(architectures.structural_obstacles(config)):  # its layers may have no price
                architectures.check(config)
            if settings.vision_tower:
                check_tower_flags(settings.vision_tower, settings.lora is not None)
                architectures.refuse(architectures.image_obstacles(config))
            setup = _setup(args, config, settings, spec.topology)
        return cls(
            sources=tuple(source_from_args(path, args) for path in paths or [None]),
            spec=spec,
            fixed_cp=job.fixed_cp,
            setup=setup,
            model_config=config,
            measured_cost=load_cost_file(args.cost_file) if args.cost_file else None,
            auto_budget=auto_budget,
            recommend=args.recommend,
        )

    def compare(self, work: Workload) -> CpComparison:
        topology, fixed_size = self.spec.topology, None
        if self.fixed_cp:
            fixed_size = topology.min_cp_size
            topology = replace(topology, min_cp_size=1, max_cp_size=None)
        if self.setup is None:
            cost = self.measured_cost or self.spec.cost
            return compare(work, Candidate(topology, cost), fixed_size)
        setup = replace(self.setup, topology=topology)
        if self.recommend:
            return compare_at_best(work, setup, fixed_size)
        if self.auto_budget:
            setup = largest_budget(setup, sum(work.longest))
        setup = with_recompute_choices(with_patch_budget(setup))
        if work.job:
            work.job.check_room(setup.topology)
        cost = adapted_cost(self.measured_cost, setup) if self.measured_cost else cost_of(setup)
        return compare(work, Candidate(setup.topology, cost, setup), fixed_size)


def training_command(args: argparse.Namespace, setup: Setup) -> str | None:
    """Trains this job under `setup`. The trainer cannot split a pretrained model's layers."""
    launcher = _launcher(args, setup.settings)
    if setup.settings.tensor * setup.settings.pipeline > 1:
        return None
    topology, words = setup.topology, [*_trainer_words(args), *flags_of(setup)]
    if topology.ring == "flat":
        words += ["--ring", "flat"]
    if topology.min_cp_size == topology.max_cp_size:
        words += ["--sequence-packing-scheduler", "dp_balanced"]
        words += ["--context-parallel-size", str(topology.min_cp_size)]
    else:
        if topology.min_cp_size > 1:
            words += ["--min-dynamic-context-parallel-size", str(topology.min_cp_size)]
        if topology.max_cp_size:
            words += ["--max-dynamic-context-parallel-size", str(topology.max_cp_size)]
    return f"{launcher} -m dyncp.train {shlex.join(words)}"


def command_problems(
    args: argparse.Namespace, datasets: Sequence[Dataset], first: Batch
) -> Iterator[str]:
    """What a dry run accepts, but would stop the training command or spoil its training."""
    for dataset in datasets:
        if not dataset.has_tokens:
            path = plain(dataset.ref.source.path)
            yield f"{path} holds lengths but no tokens; give --data-path the tokenized data"
    if first.paired:
        yield (
            "the data holds preference pairs, which dyncp.train refuses; use these settings in a "
            "preference trainer, or add --column chosen_input_ids"
        )
    model = Path(args.model or _DEFAULT_MODEL)
    if str(model) not in PRESETS and model.exists():
        folder = model.parent if model.name == "config.json" else model
        if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
            yield f"{plain(str(folder))} holds no weights; give --model a whole checkpoint"
    samples = first.samples
    distinct = np.unique([samples.datasets, samples.rows, samples.starts], axis=1).shape[1]
    sides = 1 + first.paired
    if distinct < max(len(samples), sides * (batch_spec(args).global_batch_size or 0)):
        yield (
            f"the batch is larger than the data, which gives it only {distinct // sides:,} "
            f"different {'pairs' if first.paired else 'samples'}; lower "
            f"--global-batch-{'tokens' if args.global_batch_tokens else 'size'}, or add data"
        )


def _check_cost_file(args: argparse.Namespace, auto_budget: bool) -> None:
    if not args.cost_file:
        return
    if args.recommend:
        raise InputError(
            "a cost file holds for one setting, and --recommend compares several; drop one of them"
        )
    describes = args.hardware or args.gpu_memory_gib or args.model_config or args.attention_kernel
    if not args.model and (describes or auto_budget or args.recompute_policy == "planned"):
        raise InputError(
            "--cost-file replaces --model and --hardware for times; to estimate memory beside "
            "it, give --model"
        )


def _spec(args: argparse.Namespace, job: JobConfig, settings: Settings) -> JobSpec:
    tensor, stages = settings.tensor, settings.pipeline
    if args.attention_kernel == "cudnn" and args.ring == "two_level":
        raise InputError("cudnn runs in Transformer Engine, whose ring is flat; drop --ring")
    if args.attention_kernel == "cudnn" and settings.recompute_policy:
        raise InputError(
            f"--recompute-policy {settings.recompute_policy} cannot keep the output of Transformer "
            "Engine's attention; use full, or another --attention-kernel"
        )
    spec = job.spec(
        ranks=settings.domain_size(args.ranks * tensor * stages),
        ranks_per_node=domain_ranks_per_node(args.ranks_per_node, args.ranks, tensor, stages),
        sync=args.sync or settings.sync,
        pipeline_stages=stages,
        sample_multiple=settings.sample_multiple,
        pack_multiple=settings.pack_multiple,
    )
    # `spec` chooses a flat ring if none of its groups spans nodes. Other CP sizes are compared too.
    return replace(spec, topology=replace(spec.topology, ring=job.ring))


def _setup(
    args: argparse.Namespace, config: Mapping[str, Any], settings: Settings, topology: Topology
) -> Setup:
    shape = shape_of(config, args.model or _DEFAULT_MODEL)
    experts = max((layer.experts.count for layer in shape.each_layer if layer.experts), default=1)
    if experts % settings.expert:
        raise InputError(
            f"--expert-model-parallel-size {settings.expert} does not divide the model's "
            f"number of experts ({experts if experts > 1 else 'none'}); change or drop it"
        )
    hardware = HARDWARE[args.hardware or "h100"]
    if settings.fp8_recipe and settings.fp8_recipe not in hardware.fp8_speedup:
        raise InputError(
            f"the {args.hardware or 'h100'} has no kernels for --fp8-recipe {settings.fp8_recipe}; "
            "drop it, or name other --hardware"
        )
    if args.gpu_memory_gib:
        hardware = replace(hardware, memory_bytes=args.gpu_memory_gib * GIB)
    return Setup(shape, hardware, settings, topology).with_kernel(settings.attention_kernel)


def _launcher(args: argparse.Namespace, settings: Settings) -> str:
    gpus, per_node = args.ranks * settings.tensor * settings.pipeline, args.ranks_per_node
    if gpus <= per_node:
        return f"torchrun --nproc-per-node {gpus}"
    if gpus % per_node:
        raise InputError(
            f"{gpus} GPUs do not fill nodes of {per_node}, and the trainer needs equal nodes; "
            "change --ranks or --ranks-per-node"
        )
    return (
        f"torchrun --nnodes {gpus // per_node} --nproc-per-node {per_node} "
        '--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29500"'
    )


def _trainer_words(args: argparse.Namespace) -> Iterator[str]:
    """The flags that the user gave, less those in `_CHOSEN`, which the recommendation sets."""
    model = args.model or _DEFAULT_MODEL
    folder = model.removesuffix("/config.json") if model != "config.json" else "."
    yield from ("--model", PRESETS[model].hub_name if model in PRESETS else folder)
    for key, value in args.model_config:
        yield from ("--model-config", f"{key}={json.dumps(value)}")
    if args.dataset:
        yield from ("--data-path", *args.dataset)
    shared = argparse.ArgumentParser()
    _add_trainer_arguments(shared)
    for name, default in vars(shared.parse_args([])).items():
        if name in _CHOSEN or (value := getattr(args, name)) == default:
            continue
        if name in _REPEATED:
            yield from (f"{flag_of(name)}={each}" for each in value)
        else:
            yield flag_of(name)
            if value is not True:
                yield from map(str, value if isinstance(value, list) else [value])
