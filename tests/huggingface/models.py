"""Tiny random models of real architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scheduler_service.data import Row
from scheduler_service.planning import Topology
from trainer.groups import CpGroup
from trainer.loader.packing import Packer

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # so that attention is far from uniform
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_hidden_layers": 3, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 4,
    "n_routed_experts": 16,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "aux_loss_alpha": 0.02,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS
    | {"num_experts": 16, "mlp_only_layers": [1], "router_aux_loss_coef": 0.03},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 12},
    "phi": {},  # a bias in the output layer
    "granite": {"logits_scaling": 4.0},
    "gemma3_text": {"final_logit_softcapping": 2.0},
}
# Each sparse layer's weight of balance loss. Qwen's coefficient is for k times their mean.
BALANCE = {"qwen3_moe": 0.03 * 2 / 2, "deepseek_v2": 0.02, "deepseek_v3": 0.02}


def make_config(family, **changes):
    settings = SMALL | FAMILIES.get(family, {}) | changes
    return AutoConfig.for_model(family, **{k: v for k, v in settings.items() if v != "unset"})


def make_model(family, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(make_config(family, **changes))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):
                tensor.normal_(std=0.1)
    return model


def save_model(folder, family, dtype=torch.float32, **changes):
    make_model(family, **changes).to(dtype).save_pretrained(folder)
    return folder


def pack_alone(documents):
    """The documents as one microbatch of one rank."""
    rows = [Row(torch.tensor(t).numpy(), torch.tensor(m).numpy()) for t, m in documents]
    packer = Packer(Topology(ranks=1, pack_multiple=8), torch.device("cpu"))
    return packer.pack(rows, CpGroup((0,), 0, None))
