"""The flags that say how a job trains, shared by the trainer and `dyncp plan`."""

from __future__ import annotations

import argparse
import json
from typing import Any, get_args

from scheduler_service.costs.settings import (
    SHARDING_FLAGS,
    AttentionKernel,
    Fp8Recipe,
    Lora,
    RecomputePolicy,
    Settings,
    Sharding,
    VisionTower,
)
from scheduler_service.errors import InputError
from scheduler_service.flags import positive_float, positive_int

_COUNT: dict[str, Any] = {"type": positive_int, "metavar": "N"}


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `settings_from_args` reads."""
    add = parser.add_argument_group("parallelism and memory").add_argument
    add("--tensor-model-parallel-size", default=1, **_COUNT)
    add("--sequence-parallel", action="store_true", help="tensor peers split the tokens too")
    add("--pipeline-model-parallel-size", default=1, **_COUNT)
    add("--expert-model-parallel-size", default=1, **_COUNT)
    add("--use-distributed-optimizer", action="store_true", help="shard the optimizer's state")
    add("--use-torch-fsdp2", "--fsdp", action="store_true", help="shard weights and optimizer")
    add("--hybrid-sharding", action="store_true", help="FSDP inside a node, replicas across nodes")
    add("--recompute-activations", action="store_true", help="run each layer again in backward")
    add(
        "--recompute-policy",
        choices=get_args(RecomputePolicy),
        help="full is --recompute-activations; keep-attention repeats each layer but not its "
        "attention; planned lets each microbatch repeat only as much as it must to fit",
    )

    group = parser.add_argument_group("arithmetic")
    precision = group.add_mutually_exclusive_group().add_argument
    precision("--bf16", action="store_true", help="compute in bfloat16 (always so on a GPU)")
    precision("--fp64", action="store_true", help="compute in float64, on a CPU")
    group.add_argument("--fp8-recipe", choices=get_args(Fp8Recipe), help="linear layers in FP8")
    group.add_argument("--compile", action="store_true", help="compile each layer as one graph")
    group.add_argument(
        "--use-liger-kernel", action="store_true", help="fuse norms, RoPE and MLPs with no compiler"
    )
    group.add_argument(
        "--attention-kernel",
        choices=get_args(AttentionKernel),
        help="force FlashAttention 2, 3, 3 from the Hugging Face hub, or 4, or Transformer Engine "
        "(cudnn). By default a job takes the fastest that is installed, and a dry run prices fa2",
    )

    parser.add_argument_group("images").add_argument(
        "--vision-tower",
        choices=get_args(VisionTower),
        help="for data with images: whether the tower and its projector learn, or get adapters",
    )

    add = parser.add_argument_group("LoRA").add_argument
    add("--lora-rank", help="freeze the model, and train adapters of this rank", **_COUNT)
    add("--lora-alpha", type=positive_float, metavar="X", help="scales adapters by X ÷ rank")
    add(
        "--lora-target-modules",
        nargs="+",
        default=[],
        metavar="NAME",
        help="such as q_proj v_proj (default: every linear layer but the head)",
    )


def settings_from_args(args: argparse.Namespace) -> Settings:
    return Settings(
        tensor=args.tensor_model_parallel_size,
        pipeline=args.pipeline_model_parallel_size,
        expert=args.expert_model_parallel_size,
        sequence_parallel=args.sequence_parallel,
        sharding=_sharding(args),
        recompute=args.recompute_activations,
        recompute_policy=args.recompute_policy,
        lora=_lora(args),
        fp8_recipe=args.fp8_recipe,
        compile=args.compile,
        liger=args.use_liger_kernel,
        precision="fp64" if args.fp64 else "bf16" if args.bf16 else "auto",
        attention_kernel=args.attention_kernel,
        vision_tower=args.vision_tower,
        share_prefixes=getattr(args, "share_prefixes", False),  # one of the job's flags
    )


def check_tower_flags(vision_tower: VisionTower | None, has_adapters: bool) -> None:
    if vision_tower == "lora" and not has_adapters:
        raise InputError("--vision-tower lora needs --lora-rank")
    if vision_tower == "trained" and has_adapters:
        raise InputError(
            "--vision-tower trained does not combine with LoRA, as an adapter holds no whole "
            "weights; give lora or frozen"
        )


def add_model_config_argument(parser: argparse._ActionsContainer) -> None:
    """`args.model_config` becomes a list of (key, value)."""
    parser.add_argument(
        "--model-config",
        action="append",
        type=_override,
        default=[],
        metavar="KEY=JSON",
        help="override a value of the model's config.json, as in attention_dropout=0",
    )


def _sharding(args: argparse.Namespace) -> Sharding:
    if args.use_distributed_optimizer and (args.use_torch_fsdp2 or args.hybrid_sharding):
        other = SHARDING_FLAGS["hybrid" if args.hybrid_sharding else "fsdp"]
        raise InputError(f"{other} shards the optimizer too; drop --use-distributed-optimizer")
    if args.hybrid_sharding:
        return "hybrid"
    if args.use_torch_fsdp2:
        return "fsdp"
    return "optimizer" if args.use_distributed_optimizer else "none"


def _lora(args: argparse.Namespace) -> Lora | None:
    if args.lora_rank:
        targets = () if "all-linear" in args.lora_target_modules else args.lora_target_modules
        return Lora(args.lora_rank, args.lora_alpha, tuple(targets))
    if args.lora_alpha or args.lora_target_modules:
        raise InputError("--lora-alpha and --lora-target-modules need --lora-rank")
    return None


def _override(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        if key:
            return key, json.loads(value)
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(
        f"expected KEY=JSON, as in attention_dropout=0 or 'hidden_act=\"silu\"', got {text!r}"
    )
