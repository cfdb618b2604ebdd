"""How a job trains: what decides its speed and memory, besides the model and the data."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from scheduler_service.errors import InputError, require_choice
from scheduler_service.planning import Recompute, Sync

Sharding = Literal["none", "optimizer", "fsdp", "hybrid"]
Fp8Recipe = Literal["tensorwise", "mxfp8"]
Precision = Literal["auto", "bf16", "fp64"]
RecomputePolicy = Literal["full", "keep-attention", "planned"]
AttentionKernel = Literal["fa2", "fa3", "fa3-hub", "fa4", "cudnn"]
VisionTower = Literal["trained", "frozen", "lora"]

SHARDING_FLAGS = {
    "optimizer": "--use-distributed-optimizer",
    "fsdp": "--use-torch-fsdp2",
    "hybrid": "--hybrid-sharding",
}
_OPTIONAL_CHOICES = {
    "fp8_recipe": Fp8Recipe,
    "recompute_policy": RecomputePolicy,
    "attention_kernel": AttentionKernel,
    "vision_tower": VisionTower,
}
_FP8_MULTIPLES = {None: 1, "tensorwise": 16, "mxfp8": 32}


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters on a frozen model. With no targets, on every linear layer but the head."""

    rank: int
    alpha: float | None = None
    target_modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    """The same for the trainer and for a dry run.

    Attributes:
        tensor, pipeline, expert: Sizes of those kinds of parallelism.
        sharding: What the DP × CP domain splits: nothing ("none"); master weights and moments
            ("optimizer"); everything ("fsdp"); or everything inside each node ("hybrid").
        recompute: Whether each layer runs again in backward.
        precision: "auto" is bfloat16 on a GPU and float32 on a CPU.
        recompute_policy: "keep-attention" repeats each layer but keeps attention's output.
            "planned" lets the plan choose for each microbatch. "full" is stored as `recompute`,
            so read `policy` to tell all four cases apart.
        attention_kernel: Forces a version of FlashAttention, or with "cudnn" Transformer Engine.
            "fa3-hub" downloads version 3. By default a job takes the fastest that is installed.
        liger: Fuses norms, rotary embeddings and gated MLPs with Liger's kernels, as `compile`
            does with a compiler.
        vision_tower: For a job with images: what becomes of the weights of the model's vision tower
            and projector. With None they are no part of the job, even if the model has them.
        share_prefixes: Leaves room in memory for the attention of packs that share prefixes.
    """

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    sequence_parallel: bool = False
    sharding: Sharding = "none"
    recompute: bool = False
    lora: Lora | None = None
    fp8_recipe: Fp8Recipe | None = None
    compile: bool = False
    precision: Precision = "auto"
    _: KW_ONLY
    recompute_policy: RecomputePolicy | None = None
    attention_kernel: AttentionKernel | None = None
    liger: bool = False
    vision_tower: VisionTower | None = None
    share_prefixes: bool = False

    def __post_init__(self) -> None:
        require_choice("sharding", self.sharding, Sharding)
        for name, choices in _OPTIONAL_CHOICES.items():
            if (value := getattr(self, name)) is not None:
                require_choice(name, value, choices)
        if self.recompute_policy == "full":
            object.__setattr__(self, "recompute", True)
            object.__setattr__(self, "recompute_policy", None)
        elif self.recompute_policy and self.recompute:
            raise InputError(
                "--recompute-activations (recompute=True) means full recompute, which contradicts "
                f"--recompute-policy {self.recompute_policy}; drop one of them"
            )
        if self.vision_tower and self.tensor * self.pipeline > 1:
            raise InputError(
                "images do not combine with tensor or pipeline parallelism; use DDP or FSDP"
            )
        if self.sequence_parallel and self.tensor == 1:
            raise InputError("--sequence-parallel needs --tensor-model-parallel-size 2 or more")
        if self.gathers_every_microbatch and self.pipeline > 1:
            raise InputError(
                f"{SHARDING_FLAGS[self.sharding]} does not combine with "
                "--pipeline-model-parallel-size; drop one of them"
            )
        if self.liger and self.compile:
            raise InputError("Liger and compiling fuse the same operations; choose one of them")
        if self.fp8_recipe and self.precision == "fp64":
            raise InputError("--fp8-recipe does not combine with --fp64; drop one of them")

    @property
    def policy(self) -> RecomputePolicy | None:
        """The recompute policy, however it was given. None if nothing is recomputed."""
        return "full" if self.recompute else self.recompute_policy

    @property
    def gathers_every_microbatch(self) -> bool:
        return self.sharding in ("fsdp", "hybrid")

    @property
    def sync(self) -> Sync:
        if self.pipeline > 1:
            return "pipeline"
        return "lockstep" if self.gathers_every_microbatch or self.expert > 1 else "free"

    @property
    def sample_multiple(self) -> int:
        return self.tensor if self.sequence_parallel else 1

    @property
    def pack_multiple(self) -> int:
        # A compiled layer would be compiled again for a pack of one token.
        rows = max(_FP8_MULTIPLES[self.fp8_recipe], 2 if self.compile else 1)
        return rows * self.sample_multiple if rows > 1 else 1

    def domain_size(self, world_size: int) -> int:
        """How many ranks the DP × CP domain has."""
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


def settings_for_sync(sync: Sync) -> Settings:
    """For a job that says only how its ranks wait. Lockstep is taken to mean FSDP."""
    return Settings(sharding="fsdp" if sync == "lockstep" else "none")


def is_fused(settings: Settings) -> bool:
    return settings.compile or settings.liger


def with_policy(settings: Settings, policy: RecomputePolicy | None) -> Settings:
    return replace(settings, recompute=False, recompute_policy=policy)


def most_recompute(settings: Settings, model_layers: int) -> Recompute:
    """That of every microbatch, or under "planned" of one that fills the token budget."""
    return Recompute(model_layers if settings.policy else 0, settings.policy in ("full", "planned"))
