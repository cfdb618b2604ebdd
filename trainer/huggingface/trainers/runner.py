"""Runs a trainer's own model on microbatches, and leaves it an ordinary model in between."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.costs import Lora, Settings
from scheduler_service.costs.settings import RecomputePolicy

from ...groups import CpGroups
from ...patching import replaced
from ...runtime import EntryPoint, Runtime
from ..interface import IMPLEMENTATION, implemented_by, set_implementation
from ..limits import check_before_data
from ..packed import PackedCausalLM

_log = logging.getLogger(__name__)


def set_up_for(trainer: Any, groups: CpGroups | None = None) -> Runtime:
    """`set_up`, for the model and the arguments that a trainer has now."""
    model, args = trainer.model, trainer.args
    check_before_data(model.config)
    dtype = torch.bfloat16 if trainer.accelerator.mixed_precision == "bf16" else model.dtype
    precisions: dict[torch.dtype, Any] = {torch.bfloat16: "bf16", torch.float64: "fp64"}
    lora_ranks = [getattr(config, "r", 0) for config in getattr(model, "peft_config", {}).values()]
    compiles = trainer._compiler is not None
    if compiles and args.use_liger_kernel and trainer.is_world_process_zero():
        _log.warning("use_liger_kernel is left off, as torch_compile fuses the same operations")
    settings = Settings(
        sharding="fsdp" if trainer.is_fsdp_enabled else "none",
        recompute_policy=_recompute_policy(trainer),
        lora=Lora(max(lora_ranks)) if any(lora_ranks) else None,
        precision=precisions.get(dtype, "auto"),
        attention_kernel=trainer.attention_kernel,
        compile=compiles,
        liger=args.use_liger_kernel and not compiles,
        vision_tower=trainer._vision_tower,
        share_prefixes=trainer._shares_prefixes,
    )
    padding = getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1
    entry = EntryPoint(
        agreement=trainer._agreement,
        reserved_bytes=trainer._reserved_bytes(),
        teacher=trainer._teacher_or_reference(),
        liger_options=args.liger_kernel_config,
    )
    return entry.set_up(
        model,
        settings,
        max_tokens_per_rank=trainer.max_tokens_per_rank,
        cost=trainer.cost_file,
        dtype=dtype,
        device=args.device,
        timeout=trainer._agreement.timeout,
        groups=groups,
        pack_multiple=math.lcm(padding, settings.pack_multiple),
    )


def _recompute_policy(trainer: Any) -> RecomputePolicy | None:
    """The `recompute_policy` argument, or else the trainer's own checkpointing as a policy."""
    policy: RecomputePolicy | None = trainer.recompute_policy
    if policy is not None:
        return policy
    if trainer.model.is_activation_checkpointing:
        is_selective = (trainer.args.activation_checkpointing_kwargs or {}).get("selective")
        return "keep-attention" if is_selective else "full"
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    return "full" if plugin and plugin.activation_checkpointing else None


def take_over_compiling(trainer: Any) -> TorchDynamoPlugin | None:
    """Turns off accelerate's compiling, and returns the settings that it had, if any.

    It would compile the whole model for each shape, where we compile each layer once.
    """
    state = trainer.accelerator.state
    asked: TorchDynamoPlugin = state.dynamo_plugin
    state.dynamo_plugin = TorchDynamoPlugin(backend="no")
    return None if asked.backend == "NO" else asked


class Runner:
    """Holds a trainer's `PackedCausalLM`. Make it on every rank, after the model is sharded.

    Attributes:
        packed: Its `router_loss` has a coefficient of 1, or is 0 without `balance`.
        adapter: What `packed` runs the model through. It also gives per-token readings.
    """

    def __init__(
        self,
        model: Any,
        runtime: Runtime,
        longest_sample: int,
        *,
        balance: bool,
        compiler: TorchDynamoPlugin | None,
    ) -> None:
        # A peft model goes in whole, since FSDP's root must be called first.
        self._model: Any = model
        self._backend = compiler.backend.value.lower() if compiler else "inductor"
        own = model.config._attn_implementation
        if isinstance(model, FSDPModule):
            # The start-up check runs on the embedding's device, but shards may be on the host.
            embedding = self._model.get_input_embeddings()
            (embedding if isinstance(embedding, FSDPModule) else model).unshard()
        with (
            replaced(model.config.get_text_config(), "router_aux_loss_coef", 1.0),
            self._compiling(),
        ):
            self.packed = PackedCausalLM(
                model,
                longest_sample=longest_sample,
                balance="seq_aux_loss" if balance else "none",
                runtime=runtime,
            )
        self.adapter = self.packed._adapter
        set_implementation(model, own)

    @contextmanager
    def packing(self) -> Iterator[None]:
        """Switches the model to our attention. Include backward, which may recompute layers."""
        with implemented_by(self._model, IMPLEMENTATION), self._compiling():
            yield

    def close(self) -> None:
        self.adapter.undo_transforms()

    def _compiling(self) -> AbstractContextManager[Any]:
        if self._backend == "inductor":
            return nullcontext()
        stance: AbstractContextManager[Any] = torch.compiler.set_stance(force_backend=self._backend)
        return stance


def through(wrapper: nn.Module, tokens: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    """Runs `forward()` inside DDP's own forward, or DDP would not reduce its gradients."""
    if not isinstance(wrapper, DistributedDataParallel):
        return forward()
    model, own = wrapper.module, wrapper.module.forward

    def diverted(_tokens: Tensor) -> Tensor:
        with replaced(model, "forward", own):
            return forward()

    with replaced(model, "forward", diverted):
        loss: Tensor = wrapper(tokens)
    return loss
