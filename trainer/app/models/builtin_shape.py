"""The built-in model's sizes, and which layouts they allow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from scheduler_service.costs import ModelShape
from scheduler_service.costs.settings import Settings
from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of

from ...losses.terms import RouterLossConfig
from ..config import BUILT_IN, SHAPE_FIELDS


@dataclass(frozen=True)
class BuiltinShape:
    """Fields are named after their flags."""

    seed: int
    num_layers: int = 2
    hidden_size: int = 64
    ffn_hidden_size: int = 0  # 0 means 3 × hidden_size
    num_attention_heads: int = 4
    num_query_groups: int = 2
    vocab_size: int = 256
    num_experts: int = 0
    moe_router_topk: int = 2
    mtp_num_layers: int = 0
    mtp_loss_scaling_factor: float = 0.1
    router_losses: RouterLossConfig = field(default_factory=RouterLossConfig)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ffn_hidden_size", self.ffn_hidden_size or 3 * self.hidden_size)
        heads = self.num_attention_heads
        self._require_multiple("num_attention_heads", self.num_query_groups, "--num-query-groups")
        self._require_multiple("hidden_size", 2 * heads, "twice --num-attention-heads,")
        if 0 < self.num_experts < self.moe_router_topk:
            raise InputError(
                f"--moe-router-topk {self.moe_router_topk} is above --num-experts "
                f"{self.num_experts}; lower it"
            )

    def check_layout(self, settings: Settings) -> None:
        tensor = settings.tensor, "--tensor-model-parallel-size"
        self._require_multiple("num_query_groups", *tensor)
        self._require_multiple("ffn_hidden_size", *tensor)
        self._require_multiple("num_layers", settings.pipeline, "--pipeline-model-parallel-size")
        self._require_multiple("num_experts", settings.expert, "--expert-model-parallel-size")
        if settings.expert > 1 and not self.num_experts:
            raise InputError("--expert-model-parallel-size needs --num-experts")
        if self.num_experts and settings.tensor > 1 and not settings.sequence_parallel:
            raise InputError(
                "with experts, tensor peers would each route the same tokens; "
                "add --sequence-parallel"
            )
        if self.mtp_num_layers and settings.pipeline > 1:
            raise InputError(
                "--mtp-num-layers does not combine with --pipeline-model-parallel-size, since "
                "the last stage holds no embedding; drop one of them"
            )

    def _require_multiple(self, name: str, divisor: int, divisor_name: str) -> None:
        if (value := getattr(self, name)) % divisor:
            raise InputError(
                f"{flag_of(name)} {value} is not a multiple of {divisor_name} {divisor}; "
                "change one of them"
            )

    @property
    def mtp_depths(self) -> int:
        return self.mtp_num_layers

    @property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(
            {
                "num_hidden_layers": self.num_layers + self.mtp_num_layers,
                "hidden_size": self.hidden_size,
                "intermediate_size": self.ffn_hidden_size,
                "num_attention_heads": self.num_attention_heads,
                "num_key_value_heads": self.num_query_groups,
                "vocab_size": self.vocab_size,
                "num_experts": self.num_experts,
                "num_experts_per_tok": self.moe_router_topk,
            }
        )

    def identity(self) -> dict[str, Any]:
        return {"model": BUILT_IN} | {name: getattr(self, name) for name in SHAPE_FIELDS}
