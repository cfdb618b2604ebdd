"""Tiny random models of the families built for long context, with every feature turned on."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.huggingface.models import SMALL

# On 4 ranks the longest document has chunks of 10 tokens, so this spans several ranks' chunks.
WINDOW = {"sliding_window": 23}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = LINEAR | {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "head_dim": 16}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
GEMMA = MIXED | {"query_pre_attn_scalar": 6, "final_logit_softcapping": 2.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

ATTENTION = {
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5},
    "gemma3_text": GEMMA,
    "gemma4_text": WINDOW
    | {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"], "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4}
    | {"num_kv_shared_layers": 2},
    "mistral": {"sliding_window": 4},
    "olmo3": MIXED,
    "exaone4": MIXED,
    "cohere2": MIXED,
    "qwen2_moe": MIXED | SHARED | {"use_sliding_window": True},  # only its mask has the window
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 8, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 16, "floor_scale": 4, "attn_scale": 0.5},
    "phi3": {"original_max_position_embeddings": 22, "max_position_embeddings": 176}
    | {"rope_parameters": LONGROPE},
}
RECURRENT = {
    "nemotron_h": EXPERTS
    | {"layers_block_type": ["linear_attention", "full_attention", "moe", "linear_attention"]}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4}
    | {"chunk_size": 8, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 8}
    | {"num_hidden_layers": 4},
    "granitemoehybrid": LINEAR | MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 8},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 32, "lm_head_multiplier": 0.5},
    "qwen3_next": DELTA | SHARED,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
    "kimi_linear": LINEAR
    | EXPERTS
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    | {"v_head_dim": 4, "num_local_experts": 4, "linear_head_dim": 4, "linear_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4, "conv_bias": True}
    | {"block_multiple_of": 8},
}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}
VISION |= {"num_attention_heads": 2, "image_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
MULTIMODAL = {
    "gemma3": (GEMMA, VISION),
    "qwen3_5": (DELTA, QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": MROPE}, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "mistral3": ({"sliding_window": None}, VISION),
}
FAMILIES = [*ATTENTION, *RECURRENT, *MULTIMODAL]


def make_family(family, dtype=torch.float64):
    """With eager attention, the only kind in transformers that has sinks and soft caps."""
    # With seed 0, two gradients of qwen3_5 nearly cancel, so transformers' own are imprecise.
    torch.manual_seed(1 if family == "qwen3_5" else 0)
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        settings = {"text_config": SMALL | text, "vision_config": dict(vision)}
        kind = AutoModelForImageTextToText
    else:
        settings, kind = SMALL | (ATTENTION | RECURRENT)[family], AutoModelForCausalLM
    config = AutoConfig.for_model(family, **settings)
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):  # a slow decay, so that state crosses several ranks
                tensor.uniform_(-5, -2)
            elif name.endswith(("bias", "sinks")):
                tensor.normal_(std=0.3)
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in used)
    return model.to(dtype)
