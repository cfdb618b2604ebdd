"""A model that packing would change is refused, by the name of what is in the way."""

import json
import sys

import pytest
import torch

from scheduler_service import advice, architectures
from scheduler_service.errors import InputError
from tests.huggingface.families import make_family
from tests.huggingface.models import make_model, pack_alone
from tests.rank_pool import shared_groups
from tests.training.harness import make_documents
from trainer.huggingface import PackedCausalLM, interface

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
FEW = {"num_local_experts": 2, "num_experts_per_tok": 1}
GPT2 = {"attn_pdrop": 0.0, "n_positions": 20}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"attention_dropout": 0.1}, "attention dropout of 0.1"),
        ("gpt2", {}, "attention dropout of 0.1"),
        ("llama", {"is_causal": False}, "bidirectional attention"),
        ("mamba", {}, r"state we cannot pass \(Mamba-1\)"),
        ("minimax", FEW, "lightning attention"),
        ("bloom", {}, "ALiBi"),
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
        ("gpt2", GPT2, "a position table"),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 20}, "beyond a context"),
    ],
)
def test_a_limit_on_length_matters_only_where_it_bites(family, changes, feature):
    model = make_model(family, **changes).eval()
    with pytest.raises(InputError, match=f"{feature} of 20 tokens, and a sample has 21; keep"):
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


def test_a_refusal_lists_every_obstacle_and_the_config_alone_gives_the_same():
    changes = {"attention_dropout": 0.1, "is_causal": False, "max_position_embeddings": 20}
    model = make_model("llama", rope_parameters=DYNAMIC, **changes)
    with pytest.raises(InputError, match=r"3 obstacles.*bidirect.*dropout.*RoPE") as refusal:
        PackedCausalLM(model, longest_sample=21)
    with pytest.raises(InputError) as verdict, advice.worded_for(advice.OWN_LOOP):
        architectures.check(json.loads(model.config.to_json_string()), 21)
    assert str(verdict.value) == str(refusal.value) and "\n" not in str(refusal.value)


def test_what_the_check_finds_joins_what_the_config_shows():
    model = make_model("llama", attention_dropout=0.1)
    look_at_the_neighbour(model)
    bend_the_logits(model)
    with pytest.raises(InputError, match=r"3 obstacles.*dropout.*output layer.*mix tokens"):
        PackedCausalLM(model)


def test_one_wrong_row_is_enough_in_float32():
    def double_the_first(_module, _inputs, output):
        return torch.cat([2 * output[:, :1], output[:, 1:]], 1)

    model = make_model("llama")
    model.model.norm.register_forward_hook(double_the_first)
    with pytest.raises(InputError, match="ignore position_ids"):
        PackedCausalLM(model)


def test_a_temperature_that_starts_beyond_the_checks_documents_is_checked_too(monkeypatch):
    model = make_family("llama4_text")
    layer = model.model.layers[1].self_attn
    layer.floor_scale = 8192
    with monkeypatch.context() as patch:
        patch.setattr(interface, "temper_by_position", lambda _layer, q, _positions: q)
        with pytest.raises(InputError, match="ignore position_ids"):
            PackedCausalLM(model)
    PackedCausalLM(model)
    assert layer.floor_scale == 8192


def test_phimoe_gives_each_document_the_amplitude_of_its_own_length():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "short_mscale": 1.0}
    rope |= {"long_mscale": 1.5, "original_max_position_embeddings": 20}
    model = make_model("phimoe", rope_parameters=rope, max_position_embeddings=40, **FEW).eval()
    documents = make_documents([20, 21])
    expected = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens, _ in documents])
    logits = PackedCausalLM(model, balance="none")(pack_alone(documents), returns="logits").logits
    torch.testing.assert_close(logits[:41], expected, rtol=1e-4, atol=1e-4)


def test_samples_beyond_the_trained_context_get_one_warning(caplog):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
    yarn |= {"original_max_position_embeddings": 10}
    packed = PackedCausalLM(make_model("llama", max_position_embeddings=10, rope_parameters=yarn))
    for length in (20, 21, 22):
        packed(pack_alone(make_documents([length])))
    (warning,) = [message for message in caplog.messages if "trained context" in message]
    assert "has 21 tokens, beyond the model's trained context of 20" in warning


def test_recurrent_layers_without_hooks_are_refused_by_name(monkeypatch):
    model = make_family("qwen3_5_text")
    source = sys.modules[type(model).__module__]
    convolve = source.causal_conv1d_forward

    def without_keywords(*inputs, activation=None, **_):
        return convolve(*inputs, activation=activation)

    monkeypatch.setattr(source, "causal_conv1d_forward", without_keywords)
    with pytest.raises(InputError, match=r"GatedDeltaNet\) whose state .* use transformers 5"):
        PackedCausalLM(model)
    monkeypatch.setattr(source, "causal_conv1d_fn", None)
    with pytest.raises(InputError, match=r"GatedDeltaNet\) whose state .* use transformers 5"):
        PackedCausalLM(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def verdict_across_ranks(alter):
    model = make_model("llama")

    def skew(_module, inputs, keywords):
        is_shared = "dyncp_pack" in keywords and keywords["dyncp_pack"].layout.group.index == 1
        return inputs, keywords | {"hidden_states": keywords["hidden_states"] * (1 + is_shared)}

    if alter:
        model.model.layers[1].self_attn.register_forward_pre_hook(skew, with_kwargs=True)
    try:
        PackedCausalLM(model, groups=shared_groups([2, 4]))
    except InputError as error:
        return str(error)


def test_a_model_that_is_right_on_one_rank_only_is_refused_by_all(ranks):
    assert ranks.run(4, verdict_across_ranks, alter=False) == [None] * 4
    for verdict in ranks.run(4, verdict_across_ranks, alter=True):
        assert "right on one rank only: across 2 ranks" in verdict


def add_the_first_token(model):
    """Right in any order, as long as one rank holds the whole document."""

    def mix(_module, inputs, keywords, output):
        pack = keywords.get("dyncp_pack")
        if pack is None:
            return output + 2 * output[:, :1]
        firsts = (pack.lengths[:, None] == pack.lengths) & (pack.positions == 0)
        return output + 2 * firsts.to(output) @ output

    model.model.layers[0].register_forward_hook(mix, with_kwargs=True)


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
        (add_the_first_token, "ignore position_ids or mix tokens outside attention"),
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


@pytest.mark.parametrize("share", [0.03, 0.002])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_leak_that_hides_in_the_rounding_of_bfloat16_is_refused(family, share):
    def add_the_previous_embedding(_module, _inputs, output):
        return output + share * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model = make_model(family, initializer_range=0.02).bfloat16()
    model.model.embed_tokens.register_forward_hook(add_the_previous_embedding)
    with pytest.raises(InputError, match="mix tokens outside attention: when only other tokens"):
        PackedCausalLM(model)


def test_layers_that_share_a_scale_among_tokens_need_only_come_close():
    class Linear8bit(torch.nn.Linear):
        def forward(self, hidden):
            step = hidden.abs().max() / 127
            return super().forward((hidden / step).round() * step)

    model = make_model("llama", initializer_range=0.02).bfloat16()
    model.model.layers[0].mlp.up_proj.__class__ = Linear8bit
    assert PackedCausalLM(model)(pack_alone(make_documents([5]))).loss.isfinite()


def test_routers_that_cannot_be_read_train_only_without_router_losses():
    model = make_model(
        "jetmoe", **FEW, kv_channels=8, num_attention_heads="unset", head_dim="unset"
    )
    with pytest.raises(InputError, match="routers whose logits cannot be read"):
        PackedCausalLM(model, balance_weight=0.01)
    assert PackedCausalLM(model, balance="none")(pack_alone(make_documents([5]))).router_loss == 0
