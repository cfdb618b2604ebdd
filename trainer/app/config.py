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
from scheduler_service.data import BatchSpec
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
    lr_decay_style: Literal["constant", "linear", "cosine", "WSD"] = "constant"
    lr_decay_iters: int | None = None  # counts the warm-up too
    lr_wsd_decay_iters: int | None = None  # None is a tenth of `lr_decay_iters`
    start: int = 0  # the iteration that all of these count from

    def __post_init__(self) -> None:
        if self.min_lr > self.lr:
            raise InputError(f"--min-lr {self.min_lr} is above --lr {self.lr}; lower it")
        length, decay = self.lr_decay_iters, self.lr_wsd_decay_iters
        if length and decay and self.lr_warmup_iters + decay > length:
            raise InputError(
                f"--lr-warmup-iters {self.lr_warmup_iters} and --lr-wsd-decay-iters {decay} do not "
                f"fit in the schedule's {length} iterations; lower them"
            )

    def over(self, start: int, stop: int | None) -> ScheduleConfig:
        """The schedule from `start`. It decays until `stop`, unless `lr_decay_iters` is set."""
        length = self.lr_decay_iters or (None if stop is None else stop - start)
        decays = self.lr_decay_style != "constant"
        return replace(self, start=start, lr_decay_iters=length if decays else None)

    @property
    def decay(self) -> range | None:
        """The iterations over which the rate falls."""
        length, first = self.lr_decay_iters, self.lr_warmup_iters
        if self.lr_decay_style == "constant" or length is None:
            return None
        if self.lr_decay_style == "WSD":
            first = max(first, length - (self.lr_wsd_decay_iters or math.ceil(length / 10)))
        return range(self.start + first, self.start + max(length, first + 1))

    def at(self, iteration: int) -> float:
        if iteration - self.start < self.lr_warmup_iters:
            return self.lr * (iteration - self.start + 1) / self.lr_warmup_iters
        if (decay := self.decay) is None or iteration < decay.start:
            return self.lr
        done = min((iteration - decay.start) / len(decay), 1.0)
        left = (1 + math.cos(math.pi * done)) / 2 if self.lr_decay_style == "cosine" else 1 - done
        return self.min_lr + (self.lr - self.min_lr) * left


@dataclass(frozen=True)
class OptimizerConfig:
    schedule: ScheduleConfig
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    clip_grad: float = 1.0  # 0 turns clipping off
    fused: bool = False
    max_non_finite: int = 0  # the run stops after skipping this many non-finite gradients

    def __post_init__(self) -> None:
        if self.eps <= 0:
            raise InputError("--adam-eps must be above 0, or a weight with no gradient turns NaN")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"Adam's betas must be at least 0 and below 1, got {self.betas}")


@dataclass(frozen=True)
class ValidationConfig:
    loaders: Mapping[str, LoaderConfig]  # by the set's name
    interval: int | None = None  # None validates only at the end
    seq_length: int | None = None
    global_batch_size: int | None = None

    def batches(self, training: BatchSpec) -> BatchSpec:
        """One pass over each sample. With --eval-seq-length, the same one in every stage."""
        batch = replace(training, blend_by="samples", long_rows_above=None, long_rows_weight=1.0)
        batch = replace(batch, epochs=1, train_tokens=None)
        if self.global_batch_size:
            batch = replace(
                batch, global_batch_size=self.global_batch_size, global_batch_tokens=None
            )
        if self.seq_length:
            own: dict[str, Any] = {"seq_length": self.seq_length, "overlong": "truncate"}
            batch = replace(batch, seed=BatchSpec.seed, shuffle=True, **own)
        return batch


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
    new_stage: bool = False
    retain_interval: int | None = None
    command: str | None = None  # for a shell, after each save
    command_timeout: timedelta = timedelta(minutes=60)

    def __post_init__(self) -> None:
        for flag, given in (
            ("--save-interval", self.interval),
            ("--keep-checkpoints", self.keep),
            ("--async-save", self.background),
            ("--save-retain-interval", self.retain_interval),
            ("--after-save-command", self.command),
        ):
            if given and not self.save:
                raise InputError(f"{flag} needs --save DIR")
        if self.new_stage and not self.load:
            raise InputError("--new-stage needs --load DIR, with the stage before it")
        if self.new_stage and self.finetune:
            raise InputError(
                "--new-stage carries on the optimizer and the data, and --finetune starts them "
                "anew; drop one"
            )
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
    save: Path | None = None  # launches with one --save folder are one run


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
