"""Well-known models, for a dry run that needs no download."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from scheduler_service.costs.shape import ModelShape


class Preset(NamedTuple):
    hub_name: str
    config: Mapping[str, Any]  # the part of its config.json that matters here


def _preset(hub_name: str, family: Mapping[str, Any], *sizes: int, **more: int) -> Preset:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
    own = dict(zip((*names, "intermediate_size"), sizes, strict=True))
    return Preset(hub_name, {**family, **own, **more})


def _family(model_type: str, vocab_size: int, context: int, **more: Any) -> dict[str, Any]:
    basics = {"vocab_size": vocab_size, "max_position_embeddings": context}
    return {"model_type": model_type, **basics, **more}


_LLAMA = _family("llama", 128256, 131072)
_QWEN3 = _family("qwen3", 151936, 40960, head_dim=128)
_QWEN3_MOE = _QWEN3 | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}
_DEEPSEEK = _family(
    *("deepseek_v3", 129280, 163840),
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    n_routed_experts=256,
    n_shared_experts=1,
    num_experts_per_tok=8,
    moe_intermediate_size=2048,
    first_k_dense_replace=3,
)
_GPT_OSS = _family(
    "gpt_oss", 201088, 131072, head_dim=64, sliding_window=128, num_experts_per_tok=4
)
_GEMMA3 = _family("gemma3_text", 262208, 131072, sliding_window=1024)
_QWEN3_5 = _family(
    *("qwen3_5_text", 248320, 262144),
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
_QWEN3_5_MOE = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEMOTRON_H = _family(
    *("nemotron_h", 131072, 8192),
    hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    head_dim=128,
    mamba_num_heads=128,
    mamba_head_dim=64,
    ssm_state_size=128,
    n_groups=8,
)

# The sizes are layers, hidden size, query heads, key and value heads, and the MLP's width.
PRESETS = {
    "llama3-8b": _preset("meta-llama/Llama-3.1-8B", _LLAMA, 32, 4096, 32, 8, 14336),
    "llama3-70b": _preset("meta-llama/Llama-3.1-70B", _LLAMA, 80, 8192, 64, 8, 28672),
    "llama3-405b": _preset("meta-llama/Llama-3.1-405B", _LLAMA, 126, 16384, 128, 8, 53248),
    "qwen3-8b": _preset("Qwen/Qwen3-8B", _QWEN3, 36, 4096, 32, 8, 12288),
    "qwen3-32b": _preset("Qwen/Qwen3-32B", _QWEN3, 64, 5120, 64, 8, 25600),
    "qwen3-30b-a3b": _preset(
        "Qwen/Qwen3-30B-A3B", _QWEN3_MOE, 48, 2048, 32, 4, 6144, moe_intermediate_size=768
    ),
    "qwen3-235b-a22b": _preset(
        "Qwen/Qwen3-235B-A22B", _QWEN3_MOE, 94, 4096, 64, 4, 12288, moe_intermediate_size=1536
    ),
    "deepseek-v3": _preset("deepseek-ai/DeepSeek-V3", _DEEPSEEK, 61, 7168, 128, 128, 18432),
    "gpt-oss-20b": _preset(
        "openai/gpt-oss-20b", _GPT_OSS, 24, 2880, 64, 8, 2880, num_local_experts=32
    ),
    "gpt-oss-120b": _preset(
        "openai/gpt-oss-120b", _GPT_OSS, 36, 2880, 64, 8, 2880, num_local_experts=128
    ),
    "gemma3-12b": _preset("google/gemma-3-12b-pt", _GEMMA3, 48, 3840, 16, 8, 15360, head_dim=256),
    "gemma3-27b": _preset("google/gemma-3-27b-pt", _GEMMA3, 62, 5376, 32, 16, 21504, head_dim=128),
    "qwen3.5-9b": _preset("Qwen/Qwen3.5-9B", _QWEN3_5, 32, 4096, 16, 4, 12288),
    "qwen3.5-35b-a3b": _preset("Qwen/Qwen3.5-35B-A3B", _QWEN3_5_MOE, 40, 2048, 16, 2, 512),
    "nemotron-h-8b": _preset("nvidia/Nemotron-H-8B-Base-8K", _NEMOTRON_H, 52, 4096, 32, 8, 21504),
}

MODELS: Mapping[str, ModelShape] = MappingProxyType(
    {name: ModelShape.from_config(preset.config) for name, preset in PRESETS.items()}
)
