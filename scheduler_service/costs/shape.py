"""The few numbers of a transformer that decide its cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

from scheduler_service.errors import InputError


@dataclass(frozen=True)
class ModelShape:
    """A decoder with full causal attention in every layer.

    Attributes:
        layers: Transformer layers.
        heads: Query heads.
        kv_heads: Key and value heads, as they travel round the ring.
        head_dim: Width of a query or key head.
        value_dim: Width of a value head.
        active_parameters: Weights that multiply each token: the output layer and the experts
            that it is routed to, but not the embedding table.
    """

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    active_parameters: int

    def __post_init__(self) -> None:
        for field in fields(self):
            _whole(field.name, getattr(self, field.name))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelShape:
        """From the contents of a Hugging Face config.json: dense, MoE or latent attention."""
        if isinstance(config.get("text_config"), Mapping):
            config = config["text_config"]
        read = _Config(config)
        layers = read("num_hidden_layers", "n_layer", "num_layers")
        hidden = read("hidden_size", "n_embd", "d_model")
        heads = read("num_attention_heads", "n_head")
        if config.get("kv_lora_rank"):  # keys and values are expanded before the ring
            kv_heads, value_dim = heads, read("v_head_dim")
            head_dim = read("qk_nope_head_dim") + read("qk_rope_head_dim")
            projections = _latent_projections(read, hidden, heads)
        else:
            kv_heads = read("num_key_value_heads", default=heads)
            head_dim = value_dim = read("head_dim", default=hidden // heads)
            projections = hidden * head_dim * (heads + 2 * kv_heads)
        attention = layers * (projections + heads * value_dim * hidden)
        active = attention + _feed_forward(read, layers, hidden) + hidden * read("vocab_size")
        return cls(layers, heads, kv_heads, head_dim, value_dim, active)


@dataclass(frozen=True)
class _Config:
    """Reads a count that model families spell differently."""

    values: Mapping[str, Any]

    def __call__(self, *names: str, default: int | None = None) -> int:
        for name in names:
            if self.values.get(name):
                return _whole(name, self.values[name])
        if default is None:
            raise InputError(
                f"the model config has no {names[0]}; add it, or give the costs in a cost file"
            )
        return default


def _whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value < 2**63:
        raise InputError(f"the model's {name} is {value!r}; give a whole number of at least 1")
    return value


def _latent_projections(read: _Config, hidden: int, heads: int) -> int:
    plain, rotary = read("qk_nope_head_dim"), read("qk_rope_head_dim")
    query_rank, kv_rank = read("q_lora_rank", default=0), read("kv_lora_rank")
    query_width = heads * (plain + rotary)
    query = query_rank * (hidden + query_width) if query_rank else hidden * query_width
    return query + hidden * (kv_rank + rotary) + kv_rank * heads * (plain + read("v_head_dim"))


_UNGATED = ("gpt2", "gpt_neox", "gptj", "gpt_bigcode", "nemotron", "opt", "phi", "starcoder2")


def _feed_forward(read: _Config, layers: int, hidden: int) -> int:
    """Active weights of all layers' MLPs and routers."""
    per_width = hidden * (2 if read.values.get("model_type") in _UNGATED else 3)
    dense = read("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    experts = read("num_experts", "num_local_experts", "n_routed_experts", default=0)
    if not experts:
        return layers * per_width * dense
    expert = read("moe_intermediate_size", default=dense)
    width = expert * (read("num_experts_per_tok") + read("n_shared_experts", default=0))
    width += read("shared_expert_intermediate_size", default=0)
    step = read("decoder_sparse_step", default=1)
    first = read("first_k_dense_replace", default=0)
    listed = read.values.get("mlp_only_layers")
    exempt = {n for n in listed if isinstance(n, int)} if isinstance(listed, list) else set()
    sparse = max(0, layers // step - first // step)
    sparse -= sum(first <= n < layers and (n + 1) % step == 0 for n in exempt)
    return sparse * (per_width * width + hidden * experts) + (layers - sparse) * per_width * dense


def _preset(
    layers: int, hidden: int, heads: int, kv_heads: int, mlp: int, vocab: int, **more: int
) -> ModelShape:
    return ModelShape.from_config(
        {
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "intermediate_size": mlp,
            "vocab_size": vocab,
            **more,
        }
    )


_QWEN_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
_DEEPSEEK = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
}

MODELS: Mapping[str, ModelShape] = MappingProxyType(
    {
        "llama3-8b": _preset(32, 4096, 32, 8, 14336, 128256),
        "llama3-70b": _preset(80, 8192, 64, 8, 28672, 128256),
        "llama3-405b": _preset(126, 16384, 128, 8, 53248, 128256),
        "qwen3-8b": _preset(36, 4096, 32, 8, 12288, 151936),
        "qwen3-32b": _preset(64, 5120, 64, 8, 25600, 151936, head_dim=128),
        "qwen3-30b-a3b": _preset(48, 2048, 32, 4, 768, 151936, **_QWEN_MOE),
        "qwen3-235b-a22b": _preset(94, 4096, 64, 4, 1536, 151936, **_QWEN_MOE),
        "deepseek-v3": _preset(61, 7168, 128, 128, 18432, 129280, **_DEEPSEEK),
    }
)
