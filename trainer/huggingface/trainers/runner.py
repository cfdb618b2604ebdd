"""Runs a trainer's own model on microbatches, and leaves it an ordinary model in between."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.costs import Lora, Settings

from ...groups import wait_seconds
from ...runtime import Runtime, set_up
from ..interface import IMPLEMENTATION, implemented_by
from ..limits import check_before_data
from ..packed import PackedCausalLM
from .patching import replaced


def set_up_for(trainer: Any) -> Runtime:
    """`set_up`, for the model and the arguments that a trainer has now."""
    model, args, is_sharded = trainer.model, trainer.args, trainer.is_fsdp_enabled
    check_before_data(model.config)
    dtype = torch.bfloat16 if trainer.accelerator.mixed_precision == "bf16" else model.dtype
    precisions: dict[torch.dtype, Any] = {torch.bfloat16: "bf16", torch.float64: "fp64"}
    lora_ranks = [getattr(config, "r", 0) for config in getattr(model, "peft_config", {}).values()]
    settings = Settings(
        sharding="fsdp" if is_sharded else "none",
        recompute=model.is_activation_checkpointing
        or (is_sharded and trainer.accelerator.state.fsdp_plugin.activation_checkpointing),
        lora=Lora(max(lora_ranks)) if any(lora_ranks) else None,
        precision=precisions.get(dtype, "auto"),
    )
    return set_up(
        model,
        settings,
        max_tokens_per_rank=trainer.max_tokens_per_rank,
        cost=trainer.cost_file,
        dtype=dtype,
        device=args.device,
        timeout=wait_seconds(timedelta(seconds=args.ddp_timeout)),
        pack_multiple=getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1,
    )


class Runner:
    """Make it on every rank, once the trainer has placed or sharded the model.

    Attributes:
        packed: Its `router_loss` has a coefficient of 1, or is 0 without `balance`.
    """

    def __init__(self, model: Any, runtime: Runtime, longest_sample: int, *, balance: bool) -> None:
        # A peft model goes in whole, since FSDP's root must be called first.
        self._model: Any = model
        own = model.config._attn_implementation
        if isinstance(model, FSDPModule):
            # The start-up check runs on the embedding's device, but shards may be on the host.
            embedding = self._model.get_input_embeddings()
            (embedding if isinstance(embedding, FSDPModule) else model).unshard()
        with replaced(model.config.get_text_config(), "router_aux_loss_coef", 1.0):
            self.packed = PackedCausalLM(
                model,
                longest_sample=longest_sample,
                balance="seq_aux_loss" if balance else "none",
                runtime=runtime,
            )
        model.set_attn_implementation(own)

    def packing(self) -> AbstractContextManager[None]:
        """Around backward too, which may run the layers again."""
        return implemented_by(self._model, IMPLEMENTATION)


def through(wrapper: nn.Module, tokens: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    """`forward()` as the wrapper's own pass, since DDP reduces only what it has seen computed."""
    if not isinstance(wrapper, DistributedDataParallel):
        return forward()
    model, own = wrapper.module, wrapper.module.forward

    def diverted(_tokens: Tensor) -> Tensor:
        with replaced(model, "forward", own):
            return forward()

    with replaced(model, "forward", diverted):
        loss: Tensor = wrapper(tokens)
    return loss
