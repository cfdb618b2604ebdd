from dataclasses import astuple

import pytest

from scheduler_service.costs import DEFAULT_COST, MODELS, ModelShape, derive_cost, forward_only
from scheduler_service.errors import InputError

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "tie_word_embeddings": False,
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 24},
    "gpt_neox": {},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": MOE | {"num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "deepseek_v3": MOE
    | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 12, "kv_lora_rank": 8, "num_key_value_heads": 4, "n_group": 1}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "topk_group": 1},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_active_parameters_equal_those_of_the_real_model(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    active = sum(
        weight.numel() // (8 // 2 if ".experts." in name else 1)
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight is not model.get_input_embeddings().weight
    )
    assert ModelShape.from_config(config.to_dict()).active_parameters == active


def test_latent_attention_sends_expanded_keys_and_narrower_values():
    shape = MODELS["deepseek-v3"]
    assert (shape.kv_heads, shape.head_dim, shape.value_dim) == (128, 192, 128)


def test_an_8b_llama_on_h100_matches_the_arithmetic():
    kv_bytes = 32 * 8 * 2 * 128 * 2
    expected = [6 * 7.5e9 / 500e12, 7 * 4096 * 32 / 550e12, 0.01, 0.003]
    expected += [3 * kv_bytes / 200e9, 3 * kv_bytes / 40e9]
    assert list(astuple(DEFAULT_COST)[:6]) == pytest.approx(expected, rel=1e-3)


def test_tensor_peers_split_the_work_but_keep_a_whole_kv_head():
    split = derive_cost(MODELS["llama3-8b"], "h100", tensor_parallel_size=16)
    pairs = zip(astuple(DEFAULT_COST)[:6], astuple(split)[:6], strict=True)
    ratios = [whole / part for whole, part in pairs]
    assert ratios == pytest.approx([16, 16, 1, 1, 8, 8])


def test_a_forward_pass_is_a_third_of_the_matmuls_and_two_sevenths_of_attention():
    forward = forward_only(DEFAULT_COST)
    assert forward.per_token == pytest.approx(2 * 7.5e9 / 500e12, rel=1e-3)
    assert forward.per_token_squared == pytest.approx(2 * 4096 * 32 / 550e12)


def test_bad_choices_are_refused():
    with pytest.raises(InputError, match="choose from a100"):
        derive_cost(MODELS["llama3-8b"], "tpu")
    with pytest.raises(InputError, match="3 does not divide the model's 32"):
        derive_cost(MODELS["llama3-8b"], "h100", tensor_parallel_size=3)
    with pytest.raises(InputError, match="no num_hidden_layers"):
        ModelShape.from_config({})
    with pytest.raises(InputError, match="hidden_size is '32'"):
        ModelShape.from_config(SMALL | {"hidden_size": "32"})
