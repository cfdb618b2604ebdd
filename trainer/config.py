"""The trainer's settings. Each part checks itself, and none imports torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from scheduler_service.errors import InputError
from scheduler_service.planning import Sync


@dataclass(frozen=True)
class ParallelConfig:
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    sequence_parallel: bool = False
    fsdp: bool = False

    def __post_init__(self) -> None:
        if self.sequence_parallel and self.tensor == 1:
            raise InputError("--sequence-parallel needs --tensor-model-parallel-size 2 or more")
        if self.fsdp and self.pipeline > 1:
            raise InputError(
                "--use-torch-fsdp2 does not combine with --pipeline-model-parallel-size; "
                "drop one of them"
            )

    @property
    def sync(self) -> Sync:
        if self.pipeline > 1:
            return "pipeline"
        return "lockstep" if self.fsdp or self.expert > 1 else "free"

    def domain_size(self, world_size: int) -> int:
        """How many places the DP × CP domain has."""
        copies = self.tensor * self.pipeline
        if world_size % copies:
            raise InputError(
                f"tensor {self.tensor} × pipeline {self.pipeline} = {copies} does not divide the "
                f"{world_size} ranks; launch a multiple of {copies}, or change the sizes"
            )
        domain = world_size // copies
        if domain % self.expert:
            raise InputError(
                f"--expert-model-parallel-size {self.expert} does not divide the DP × CP domain of "
                f"{world_size} ranks ÷ (tensor {self.tensor} × pipeline {self.pipeline}) = {domain}"
            )
        return domain


@dataclass(frozen=True)
class RouterLossConfig:
    """Each weight applies to every layer's loss."""

    balance: Literal["seq_aux_loss", "aux_loss", "none"] = "seq_aux_loss"
    balance_weight: float | None = None  # None leaves it to the model
    z_weight: float = 0.0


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
