"""Shapes against the models that transformers builds from the same configs."""

import json

import pytest

from scheduler_service.costs import MODELS, Lora, ModelShape
from scheduler_service.costs.configs import apply_overrides
from scheduler_service.costs.presets import PRESETS
from scheduler_service.errors import InputError

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "pad_token_id": 0,
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
DELTA = {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 4}
FAMILIES = {
    "llama": {},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 24},
    "gpt_neox": {"num_key_value_heads": 4},
    "mistral": {"sliding_window": 9, "head_dim": 8},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": MOE | {"num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    "deepseek_v3": MOE
    | LATENT
    | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "q_lora_rank": 12},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 8},
    "gemma3_text": {"head_dim": 8},
    "llama4_text": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 8}
    | {"intermediate_size_mlp": 40, "interleave_moe_layer_step": 2},
    "qwen3_next": MOE | DELTA | {"num_experts": 8, "shared_expert_intermediate_size": 12},
    "qwen3_5_text": DELTA,
    "nemotron_h": MOE
    | {"hybrid_override_pattern": "M-M*EM", "mamba_num_heads": 8, "mamba_head_dim": 6}
    | {"n_groups": 2, "ssm_state_size": 4, "moe_shared_expert_intermediate_size": 12},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"] * 3, "shared_intermediate_size": 12},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 48},
    "lfm2": {"full_attn_idxs": [2], "block_multiple_of": 20},
    "kimi_linear": MOE
    | LATENT
    | {"num_local_experts": 8, "linear_head_dim": 4, "linear_num_heads": 3},
}


def build(config):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def stored(model):
    return json.loads(model.config.to_json_string(use_diff=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_equal_those_of_the_real_model(family):
    model = build({"model_type": family, **SMALL, **FAMILIES[family]})
    matrices = {
        name: weight.numel()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not name.endswith(("bias", "A_log"))
    }
    idle = sum(count * (8 - 2) // 8 for name, count in matrices.items() if ".experts." in name)
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    shape = ModelShape.from_config(stored(model))
    assert shape.decoder.parameters == sum(matrices.values())
    assert shape.active_parameters == sum(matrices.values()) - idle - (0 if tied else 96 * 32)


@pytest.mark.parametrize(
    ("name", "billions", "full", "windows", "recurrent"),
    [
        ("llama3-8b", 8.03, 32, 0, 0),
        ("qwen3-32b", 32.8, 64, 0, 0),
        ("qwen3-30b-a3b", 30.5, 48, 0, 0),
        ("deepseek-v3", 671, 61, 0, 0),
        ("gpt-oss-20b", 20.9, 12, 12, 0),
        ("gpt-oss-120b", 116.8, 18, 18, 0),
        ("gemma3-12b", 11.77, 8, 40, 0),
        ("gemma3-27b", 27.0, 10, 52, 0),
        ("qwen3.5-9b", 8.95, 8, 0, 24),
        ("qwen3.5-35b-a3b", 34.7, 10, 0, 30),
        ("nemotron-h-8b", 8.1, 4, 0, 24),
    ],
)
def test_presets_have_their_published_size_and_layers(name, billions, full, windows, recurrent):
    layers = MODELS[name].decoder.layers
    assert MODELS[name].decoder.parameters == pytest.approx(billions * 1e9, rel=2e-3)
    has_window = [bool(layer.attention.window) for layer in layers if layer.attention]
    assert (has_window.count(False), has_window.count(True)) == (full, windows)
    assert sum(layer.recurrence is not None for layer in layers) == recurrent


@pytest.mark.parametrize(
    "name", ["gpt-oss-20b", "gemma3-12b", "qwen3.5-9b", "qwen3.5-35b-a3b", "nemotron-h-8b"]
)
def test_a_config_that_lists_no_layers_gets_those_of_transformers(name):
    config = pytest.importorskip("transformers").AutoConfig.for_model(**PRESETS[name].config)
    assert ModelShape.from_config(json.loads(config.to_json_string(use_diff=False))) == MODELS[name]


def test_adapters_are_counted_as_peft_makes_them():
    peft = pytest.importorskip("peft")
    for targets in (("q_proj", "down_proj"), ()):
        model = build({"model_type": "qwen3_5_text", **SMALL, **DELTA})
        layers = ModelShape.from_config(stored(model)).decoder.layers
        config = peft.LoraConfig(r=3, target_modules=list(targets) or "all-linear")
        theirs, _ = peft.get_peft_model(model, config).get_nb_trainable_parameters()
        assert sum(layer.adapter_parameters(Lora(3, None, targets)) for layer in layers) == theirs


def test_each_layer_may_have_its_own_width():
    config = {"model_type": "gemma3n_text", **SMALL, "intermediate_size": [48, 16] * 3}
    layers = ModelShape.from_config(config).decoder.layers
    assert [layer.linears[-1].inputs for layer in layers] == [48, 16] * 3


def test_overrides_reach_the_language_model_of_a_multimodal_config():
    config = {"model_type": "gemma3", "text_config": dict(PRESETS["gemma3-12b"].config)}
    changed = apply_overrides(config, [("sliding_window", 64), ("rope_parameters.factor", 8)])
    assert ModelShape.from_config(config) == MODELS["gemma3-12b"]
    assert ModelShape.from_config(changed).decoder.layers[0].attention.window == 64
    assert changed["text_config"]["rope_parameters"] == {"factor": 8}


def test_latent_attention_sends_expanded_keys_and_narrower_values():
    shape = MODELS["deepseek-v3"]
    assert (shape.kv_heads, shape.head_dim, shape.value_dim) == (128, 192, 128)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no num_hidden_layers"),
        (SMALL | {"hidden_size": "32"}, "hidden_size is '32'"),
        (SMALL | {"num_hidden_layers": 10**12}, "at most 10,000"),
        (SMALL | {"layer_types": ["linear_attention"]}, "no ssm_state_size"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        ModelShape.from_config(config)
