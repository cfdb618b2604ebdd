"""The trainer's settings. Each part checks itself, and none imports torch."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from scheduler_service.costs.settings import Settings
from scheduler_service.errors import InputError
from scheduler_service.flags import JobConfig, flag_of

from ..loader.flags import LoaderConfig
from ..losses.terms import RouterLossConfig

BUILT_IN = "tiny"
SHAPE_FIELDS = {
    "num_layers": "transformer layers (default 2)",
    "hidden_size": "(default 64)",
    "ffn_hidden_size": "width of an MLP or an expert (default 3 × hidden size)",
    "num_attention_heads": "(default 4)",
    "num_query_groups": "key and value heads (default 2)",
    "vocab_size": "(default 256)",
    "num_experts": "make every MLP a mixture of this many experts",
    "moe_router_topk": "experts for each token (default 2)",
    "mtp_num_layers": "depths of multi-token prediction",
}


@dataclass(frozen=True)
class ModelConfig:
    name: str
    shape: Mapping[str, int]  # those of SHAPE_FIELDS that were given
    router_losses: RouterLossConfig
    mtp_loss_scaling_factor: float = 0.1
    overrides: tuple[tuple[str, Any], ...] = ()  # of a Hugging Face model's config
    export: Path | None = None
    export_merged: bool = False

    def __post_init__(self) -> None:
        if self.name == BUILT_IN and self.export:
            raise InputError("--export is for Hugging Face models; use --save for the built-in")
        if self.name == BUILT_IN and self.overrides:
            raise InputError(
                "--model-config is for Hugging Face models; the built-in has flags of its own, "
                "such as --num-layers"
            )
        if self.export_merged and not self.export:
            raise InputError("--export-merged needs --export DIR")
        for field in self.shape:
            self.require_built_in(flag_of(field))

    @property
    def recorded_overrides(self) -> dict[str, str]:
        """As JSON, for a checkpoint. `dtype` bears only on the export."""
        kept = ((key, value) for key, value in self.overrides if key != "dtype")
        return {key: json.dumps(value, sort_keys=True) for key, value in kept}

    def require_built_in(self, flag: str) -> None:
        if self.name != BUILT_IN:
            raise InputError(
                f"{flag} works only with the built-in model, not with {self.name}; "
                "drop it (--use-torch-fsdp2 shards any model)"
            )


@dataclass(frozen=True)
class ScheduleConfig:
    """The learning rate, as a function of the iteration alone."""

    lr: float
    min_lr: float = 0.0
    lr_warmup_iters: int = 0
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    lr_decay_iters: int | None = None  # counts the warm-up too

    def __post_init__(self) -> None:
        if self.min_lr > self.lr:
            raise InputError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it")

    def at(self, iteration: int) -> float:
        if iteration < self.lr_warmup_iters:
            return self.lr * (iteration + 1) / self.lr_warmup_iters
        if self.lr_decay_style == "constant" or self.lr_decay_iters is None:
            return self.lr
        span = max(self.lr_decay_iters - self.lr_warmup_iters, 1)
        done = min((iteration - self.lr_warmup_iters) / span, 1.0)
        left = 1 - done if self.lr_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_lr + (self.lr - self.min_lr) * left


@dataclass(frozen=True)
class OptimizerConfig:
    schedule: ScheduleConfig
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    clip_grad: float = 1.0  # 0 turns clipping off
    fused: bool = False

    def __post_init__(self) -> None:
        if self.eps <= 0:
            raise InputError("--adam-eps must be above 0, or a weight with no gradient turns NaN")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"Adam's betas must be at least 0 and below 1, got {self.betas}")

    def over(self, iterations: int | None) -> OptimizerConfig:
        """With a decay that spans the run, unless it has a length of its own."""
        decays = self.schedule.lr_decay_style != "constant"
        length = (self.schedule.lr_decay_iters or iterations) if decays else None
        return replace(self, schedule=replace(self.schedule, lr_decay_iters=length))


@dataclass(frozen=True)
class ValidationConfig:
    loaders: Mapping[str, LoaderConfig]  # by the set's name
    interval: int | None = None  # None validates only at the end


@dataclass(frozen=True)
class CheckpointConfig:
    save: Path | None = None
    interval: int | None = None
    load: Path | None = None
    finetune: bool = False
    override_schedule: bool = False
    allow_changed_data: bool = False
    keep: int | None = None
    background: bool = False

    def __post_init__(self) -> None:
        for flag, given in (
            ("--save-interval", self.interval),
            ("--keep-checkpoints", self.keep),
            ("--async-save", self.background),
        ):
            if given and not self.save:
                raise InputError(f"{flag} needs --save DIR")
        if self.finetune and (
            not self.load or self.load.resolve() == (self.save and self.save.resolve())
        ):
            raise InputError("--finetune needs --load DIR, and a folder other than that for --save")


@dataclass(frozen=True)
class WandbConfig:
    project: str
    entity: str | None
    name: str | None
    folder: Path | None
    settings: Mapping[str, Any]  # shown as the run's config


@dataclass(frozen=True)
class MetricsConfig:
    file: Path | None = None
    tensorboard_dir: Path | None = None
    log_interval: int = 1
    wandb: WandbConfig | None = None


@dataclass(frozen=True)
class TrainerConfig:
    job: JobConfig
    loader: LoaderConfig
    model: ModelConfig
    settings: Settings
    optimizer: OptimizerConfig
    validation: ValidationConfig
    checkpoints: CheckpointConfig
    metrics: MetricsConfig
    device: Literal["auto", "cpu", "cuda"]
    hardware: str | None
    attention_backend: str
    performance_mode: bool
    collective_timeout: timedelta
    exit_duration: timedelta | None
    save_cost_file: Path | None
    shared_flags: Mapping[str, Any]  # what must be equal on all ranks

    def __post_init__(self) -> None:
        if self.save_cost_file and not self.loader.calibrate:
            raise InputError("--save-cost-file needs --calibrate, which measures the constants")
        for kind in ("tensor", "pipeline"):
            if getattr(self.settings, kind) > 1:
                self.model.require_built_in(f"--{kind}-model-parallel-size")
        if self.settings.lora and self.model.name == BUILT_IN:
            raise InputError("--lora-rank adapts a pretrained model; name one with --model")
