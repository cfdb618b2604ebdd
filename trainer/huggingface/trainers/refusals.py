"""The arguments of a trainer that packed training cannot honour."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from scheduler_service.errors import InputError

from ...compare import LOSS, compare
from ...transform_check import leaving_no_trace

_NO_LOGITS = "needs whole logits, which a packed step never holds"
_FLOAT16 = "float16 would underflow in the chunked loss; use bfloat16"
# Refused whenever they are set.
_ARGUMENTS = {
    "auto_find_batch_size": "memory follows max_tokens_per_rank; lower that instead",
    "dataloader_multiprocessing_context": "only a stream's workers are processes; leave it unset",
    "ddp_static_graph": "the graph changes with each microbatch's group; leave it unset",
    "fp16": _FLOAT16,
    "fp16_full_eval": _FLOAT16,
    "label_smoothing_factor": f"it {_NO_LOGITS}; set it to 0",
    "neftune_noise_alpha": "its noise scales with the padded length, and there is none; unset it",
}


def check(trainer: Any) -> None:
    """Raises one error that lists every unsupported argument, with its fix."""
    found = [
        *_arguments(trainer.args),
        *_speed_ups(trainer),
        *_parallelism(trainer),
        *_loss(trainer),
        *_adapters(trainer),
        *trainer._obstacles(),
    ]
    if found:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in found)
        raise InputError(f"dyncp's {type(trainer).__name__} cannot honour:{lines}")


def check_own_loss(model: Any, device: torch.device) -> None:
    """Refuse a model whose own loss is not the plain cross-entropy, which is what we train on.

    Collective if the model is sharded.
    """
    config = model.config.get_text_config()
    tokens = torch.randint(config.vocab_size, (1, 4), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(device)
    has_balance = getattr(config, "output_router_logits", False)  # we compute our own balance loss
    keywords = {"output_router_logits": False} if has_balance else {}
    with leaving_no_trace(model, device, training=False), torch.no_grad():
        output = model(input_ids=tokens, labels=tokens, use_cache=False, **keywords)
    plain = cross_entropy(output["logits"][0, :-1].float(), tokens[0, 1:])
    theirs = output["loss"]
    if not compare("loss", theirs, plain, LOSS, torch.finfo(theirs.dtype).eps).passed:
        raise InputError(
            f"{type(model).__name__} has a loss of its own ({theirs:.4f} where the cross-entropy "
            f"is {plain:.4f}), which a packed step would leave out; remove it from the model's "
            "loss_function, forward or config, or give the trainer a token_loss"
        )


def _arguments(args: Any) -> Iterator[tuple[str, str]]:
    for name, reason in _ARGUMENTS.items():
        if getattr(args, name):
            yield name, reason
    if not args.average_tokens_across_devices and args.world_size > 1:
        yield "average_tokens_across_devices=False", "no rank has a batch of its own; leave it on"
    if args.train_sampling_strategy == "batch_rebalance":
        yield "train_sampling_strategy='batch_rebalance'", "the planner does that; use 'random'"
    if args.accelerator_config.dispatch_batches:
        yield "dispatch_batches", "each rank reads its own rows; leave it unset"
    if args.label_names not in (None, ["labels"]):
        yield "label_names", "the targets are in 'labels'; leave it unset"
    if args.optim.value.endswith(("lomo", "layerwise")):
        yield f"optim={args.optim.value!r}", "it would step in every microbatch; use another"


def _speed_ups(trainer: Any) -> Iterator[tuple[str, str]]:
    if trainer._compiler is not None and trainer._compiler.mode not in (None, "default"):
        yield "torch_compile_mode", "it tunes or records one shape, and packs differ; unset it"
    options = trainer.args.activation_checkpointing_kwargs or {}
    if trainer.recompute_policy not in (None, "full") or options.get("selective"):
        for name, default in (("every_n_layers", 1), ("offload", False), ("context_fn", None)):
            if options.get(name, default) != default:
                reason = "it works only with full recompute; drop it, or the recompute policy"
                yield f"{name} in activation_checkpointing_kwargs", reason


def _parallelism(trainer: Any) -> Iterator[tuple[str, str]]:
    accelerator = trainer.accelerator
    if dist.is_initialized() and dist.get_world_size() != accelerator.num_processes:
        yield "the process group", "the trainer does not see its ranks; on CPUs, set use_cpu=True"
    if trainer.is_deepspeed_enabled:
        yield "deepspeed", "use fsdp=True to shard the model"
    if trainer.is_fsdp_xla_enabled or (trainer.is_fsdp_enabled and not accelerator.is_fsdp2):
        yield "fsdp_config", "only FSDP2 works; set its 'version' to 2, without 'xla'"
    for kind in ("tp", "cp", "sp"):
        if getattr(trainer, f"get_{kind}_size")() > 1:
            yield f"parallelism_config.{kind}_size", "the planner shares out all ranks; set it to 1"
    if trainer.is_distributed_loading_by_transformers:
        yield "distributed_config", "load the model without it, and set fsdp=True"
    if trainer.is_model_parallel:
        yield "device_map", "a rank holds its model on one device; load it without one"
    if trainer.args.n_gpu > 1:
        yield "several GPUs in one process", "launch with torchrun or accelerate launch"
    if accelerator.mixed_precision not in ("no", "bf16") and not trainer.args.fp16:
        yield f"mixed_precision={accelerator.mixed_precision!r}", "use bf16"
    each = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    if each and not trainer.is_fsdp_enabled:
        yield "sync_each_batch", "DDP ranks differ in their number of microbatches; unset it"


def _loss(trainer: Any) -> Iterator[tuple[str, str]]:
    if trainer.compute_loss_func is not None:
        yield "compute_loss_func", f"it {_NO_LOGITS}; give a token_loss"
    model = trainer.model
    if model.get_output_embeddings() is None or model.config.is_encoder_decoder:
        yield "model", f"{type(model).__name__} is no causal language model; use the original"


def _adapters(trainer: Any) -> Iterator[tuple[str, str]]:
    model = trainer.model
    if not (configs := getattr(model, "peft_config", {})):
        return
    head = model.get_output_embeddings()
    parts = {name.rpartition(".")[2] for name, _ in head.named_modules()} if head else set()
    if {"token_adapter", "modules_to_save"} <= parts:
        yield (
            "trainable_token_indices with the head in modules_to_save",
            "peft cannot run both on a tied head, which learns through the embedding's rows; "
            "remove the head from modules_to_save",
        )
    is_tied = any(getattr(config, "target_modules_to_tie", None) for config in configs.values())
    if is_tied and (trainer.is_fsdp_enabled or not _share_memory(model.parameters())):
        yield (
            "ensure_weight_tying with the embedding in target_modules",
            "peft ties these factors through shared memory, which FSDP and a move to another "
            "device untie; turn it off, or move the embedding to modules_to_save",
        )
    for config in configs.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            yield "peft_config", "this method needs each sample whole on one rank; use plain LoRA"


def _share_memory(parameters: Iterable[torch.Tensor]) -> bool:
    addresses = [parameter.data_ptr() for parameter in parameters if parameter.requires_grad]
    return len(set(addresses)) < len(addresses)
