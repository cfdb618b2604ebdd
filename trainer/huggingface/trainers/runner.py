"""Runs a trainer's own model on microbatches, and leaves it an ordinary model in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.costs import HARDWARE, Lora, ModelShape, Settings, derive_cost
from scheduler_service.planning import CostModel, Topology

from ...attention import select_backend
from ..interface import IMPLEMENTATION, implemented_by
from ..packed import PackedCausalLM
from .feed import Feed


class Runner:
    """Make it on every rank, once the trainer has placed or sharded the model.

    Attributes:
        packed: Its `router_loss` has a coefficient of 1, or is 0 without `balance`.
        cost: Of a pass with backward.
    """

    def __init__(self, trainer: Any, feed: Feed, longest_sample: int, *, balance: bool) -> None:
        # A peft model goes in whole, since FSDP's root must be called first.
        self._model = model = trainer.model
        own = model.config._attn_implementation
        if isinstance(model, FSDPModule):
            # The trial runs where it finds the embedding, and a shard may be offloaded to the host.
            embedding = trainer.model.get_input_embeddings()
            (embedding if isinstance(embedding, FSDPModule) else model).unshard()
        with _replaced(model.config.get_text_config(), "router_aux_loss_coef", 1.0):
            self.packed = PackedCausalLM(
                model,
                longest_sample=longest_sample,
                balance="seq_aux_loss" if balance else "none",
                groups=feed.groups,
            )
        model.set_attn_implementation(own)
        is_mixed = trainer.accelerator.mixed_precision == "bf16"
        feed.backend = select_backend(
            "auto",
            feed.groups,
            dtype=torch.bfloat16 if is_mixed else model.dtype,
            layers=self.packed.attention_layers,
        )
        self.cost = _cost(trainer, feed.topology, feed.groups.device)

    def packing(self) -> AbstractContextManager[None]:
        """Around backward too, which may run the layers again."""
        return implemented_by(self._model, IMPLEMENTATION)


def through(wrapper: nn.Module, tokens: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    """`forward()` as the wrapper's own pass, since DDP reduces only what it has seen computed."""
    if not isinstance(wrapper, DistributedDataParallel):
        return forward()
    model, own = wrapper.module, wrapper.module.forward

    def diverted(_tokens: Tensor) -> Tensor:
        with _replaced(model, "forward", own):
            return forward()

    with _replaced(model, "forward", diverted):
        loss: Tensor = wrapper(tokens)
    return loss


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _cost(trainer: Any, topology: Topology, device: torch.device) -> CostModel:
    model, hardware = trainer.model, "cpu"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device).lower()
        hardware = next((preset for preset in HARDWARE if preset in name), "h100")
    ranks = [getattr(config, "r", 0) for config in getattr(model, "peft_config", {}).values()]
    settings = Settings(
        sharding="fsdp" if trainer.is_fsdp_enabled else "none",
        recompute=model.is_activation_checkpointing
        or (
            trainer.is_fsdp_enabled
            and trainer.accelerator.state.fsdp_plugin.activation_checkpointing
        ),
        lora=Lora(max(ranks)) if any(ranks) else None,
    )
    shape = ModelShape.from_config(model.config.to_dict())
    return derive_cost(shape, hardware, settings=settings, topology=topology)
