"""A model that packing would change is refused, by the name of what is in the way."""

import pytest
import torch

from scheduler_service.errors import InputError
from tests.huggingface.models import make_model, pack_alone
from tests.training.harness import make_documents
from trainer.huggingface import PackedCausalLM

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4}
LONG |= {"long_factor": [2.0] * 4, "original_max_position_embeddings": 1024, "factor": 2.0}
FEW = {"num_local_experts": 2, "num_experts_per_tok": 1}
SLIDING = {"use_sliding_window": True, "sliding_window": 20}
GPT2 = {"attn_pdrop": 0.0, "n_positions": 20}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"attention_dropout": 0.1}, "attention dropout of 0.1"),
        ("gpt2", {}, "attention dropout of 0.1"),
        ("llama", {"rope_parameters": DYNAMIC}, r"length-dependent RoPE \(dynamic\)"),
        ("llama", {"rope_parameters": LONG}, r"length-dependent RoPE \(longrope\)"),
        ("llama", {"is_causal": False}, "bidirectional attention"),
        ("mamba", {}, "state-space"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, r"convolution layers \(conv\)"),
        ("minimax", FEW, r"linear-attention .* \(linear_attention\)"),
        ("gpt_oss", FEW, "attention sinks"),
        ("gemma2", {}, "attention soft-capping"),
        ("bloom", {}, "ALiBi"),
        ("llama4_text", FEW | {"intermediate_size_mlp": 8}, "attention temperature"),
        ("opt", {"layerdrop": 0.1, "ffn_dim": 8}, "layerdrop of 0.1"),
        ("doge", {}, "an attention mask of its own"),
        ("xglm", {"ffn_dim": 8}, "bypasses transformers' AttentionInterface"),
    ],
)
def test_a_feature_that_the_ring_lacks(family, changes, message):
    model = make_model(family, **changes)
    implementation = model.config._attn_implementation
    with pytest.raises(InputError, match=message):
        PackedCausalLM(model, longest_sample=16)
    assert model.config._attn_implementation == implementation


@pytest.mark.parametrize(
    ("family", "changes", "feature"),
    [
        ("mistral", {"sliding_window": 20}, "a sliding window"),
        ("qwen2", SLIDING | {"max_window_layers": 1}, "a sliding window"),
        ("gpt2", GPT2, "a position table"),
        (
            "llama4_text",
            FEW
            | {"intermediate_size_mlp": 8, "attn_temperature_tuning": False, "moe_layers": []}
            | {"attention_chunk_size": 20},
            "chunked attention",
        ),
    ],
)
def test_a_limit_on_length_matters_only_where_it_bites(family, changes, feature):
    model = make_model(family, **changes).eval()
    with pytest.raises(InputError, match=f"{feature} of 20 tokens, and a sample has 21; use --seq"):
        PackedCausalLM(model, longest_sample=21)
    with pytest.raises(InputError, match=f"{feature} of 20 tokens; pass a longest_sample"):
        PackedCausalLM(model)

    documents = make_documents([20])
    expected = model(torch.tensor([documents[0][0]])).logits[0]
    packed = PackedCausalLM(model, longest_sample=20)
    logits = packed(pack_alone(documents), returns="logits").logits
    torch.testing.assert_close(logits[:20], expected)
    with pytest.raises(InputError, match="a sample has 21"):
        packed(pack_alone(make_documents([21])))


def test_a_window_that_no_layer_uses_is_no_limit():
    packed = PackedCausalLM(make_model("qwen2", **SLIDING, max_window_layers=2))
    assert packed(pack_alone(make_documents([40]))).loss.isfinite()


def ignore_positions(model):
    def count_from_zero(_module, inputs, keywords):
        return inputs, keywords | {"position_ids": None}

    model.model.register_forward_pre_hook(count_from_zero, with_kwargs=True)


def look_at_the_neighbour(model):
    def mix(_module, _inputs, output):
        return output + 0.5 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.register_forward_hook(mix)


def with_attention_keywords(change):
    def alter(model):
        model.model.layers[1].self_attn.register_forward_pre_hook(
            lambda _module, inputs, keywords: (inputs, change(keywords)), with_kwargs=True
        )

    return alter


def bend_the_logits(model):
    def clamp(_module, _inputs, output):
        output.logits = output.logits.clamp(max=50)

    model.register_forward_hook(clamp)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (ignore_positions, "ignore position_ids or mix tokens outside attention"),
        (look_at_the_neighbour, "ignore position_ids or mix tokens outside attention"),
        (with_attention_keywords(lambda k: k | {"decay": 0.9}), r"unknown .* option \(decay\)"),
        (with_attention_keywords(lambda k: k | {"sliding_window": 4}), "sliding window of 4"),
        (with_attention_keywords(lambda k: k | {"dyncp_pack": None}), "do not pass keywords on"),
        (bend_the_logits, "a step after its output layer"),
    ],
)
def test_what_no_config_shows_is_found_by_trying(alter, message, dtype):
    PackedCausalLM(make_model("llama").to(dtype))
    model = make_model("llama").to(dtype)
    alter(model)
    with pytest.raises(InputError, match=message):
        PackedCausalLM(model, longest_sample=16)


def test_routers_that_cannot_be_read_train_only_without_router_losses():
    model = make_model(
        "jetmoe", **FEW, kv_channels=8, num_attention_heads="unset", head_dim="unset"
    )
    with pytest.raises(InputError, match="routers whose logits cannot be read"):
        PackedCausalLM(model, balance_weight=0.01)
    assert PackedCausalLM(model, balance="none")(pack_alone(make_documents([5]))).router_loss == 0
