"""Reads a decoder's layers from its config.json, as each family of models spells them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from scheduler_service.costs.configs import text_config
from scheduler_service.costs.layers import Attention, Decoder, Experts, Layer, Linear, Recurrence
from scheduler_service.errors import InputError

_MAX_LAYERS = 10_000

# Families are the starts of model types, except in `_UNGATED`.
_UNGATED = {"gpt2", "gpt_neox", "gptj", "gpt_bigcode", "opt", "phi", "starcoder2"}
_UNGATED |= {"nemotron", "nemotron_h"}
_TIED = ("gemma", "cohere", "gpt2", "gpt_bigcode", "lfm2", "opt", "smollm3", "starcoder2")
_GATED_QUERIES = ("qwen3_next", "qwen3_5")
_NORMED_HEADS = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3", "olmoe", "exaone4", "lfm2")
_FOUR_NORMS = ("gemma2", "gemma3", "gemma4", "glm4")
_WIDE_NORMS = ("gemma", "gpt_oss", "olmo2", "olmo3", *_GATED_QUERIES)
_NORMS_LAST = (*_FOUR_NORMS, "olmo2", "olmo3", "exaone4")
# Where a config lists no layers, every so-manieth has full attention.
_FULL_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3": 6, "gemma4": 6, "llama4": 4, "olmo3": 4}
_FULL_EVERY |= {"cohere2": 4, "exaone4": 4, "qwen3_next": 4, "qwen3_5": 4}
# Published configs leave out what equals these defaults of transformers.
_GEMMA3 = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4}
_DEFAULTS = {"gemma3_text": _GEMMA3 | {"head_dim": 256, "sliding_window": 4096}}

_PATTERN = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_RECURRENT = ("linear_attention", "mamba", "conv")


def whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value < 2**63:
        raise InputError(f"the model's {name} is {value!r}; give a whole number of at least 1")
    return value


@dataclass(frozen=True)
class _Config:
    values: Mapping[str, Any]

    def __call__(self, *names: str, default: int | None = None) -> int:
        """A count, under the first of its spellings that is present."""
        for name in names:
            if self.values.get(name):
                return whole(name, self.values[name])
        if default is None:
            raise InputError(
                f"the model config has no {names[0]}; add it, or give the costs in a cost file"
            )
        return default

    def listed(self, name: str) -> list[Any] | None:
        value = self.values.get(name)
        return list(value) if isinstance(value, list | tuple) else None

    def part(self, name: str) -> _Config:
        value = self.values.get(name)
        return _Config(value if isinstance(value, Mapping) else {})

    @property
    def family(self) -> str:
        return str(self.values.get("model_type", ""))

    @property
    def hidden(self) -> int:
        return self("hidden_size", "n_embd", "d_model")


def read_decoder(config: Mapping[str, Any]) -> Decoder:
    text = text_config(config)
    read = _Config({**_DEFAULTS.get(str(text.get("model_type")), {}), **text})
    layers = tuple(_layer(read, number, kind) for number, kind in enumerate(_kinds(read)))
    tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings"))
    tied = read.family.startswith(_TIED) if tied is None else bool(tied)
    return Decoder(
        layers, read.hidden, read("vocab_size"), tied, read.family.startswith(_WIDE_NORMS)
    )


def _kinds(read: _Config) -> list[str]:
    if listed := read.listed("layer_types") or read.listed("layers_block_type"):
        return [str(kind) for kind in listed]
    if pattern := read.values.get("hybrid_override_pattern"):
        return [_PATTERN.get(letter, letter) for letter in str(pattern)]
    count = read("num_hidden_layers", "n_layer", "num_layers")
    if count > _MAX_LAYERS:
        raise InputError(f"the model has {count:,} layers; give at most {_MAX_LAYERS:,}")
    if read.family == "falcon_h1":
        return ["hybrid"] * count
    other, full = _full_layers(read, count)
    return ["full_attention" if number in full else other for number in range(count)]


def _full_layers(read: _Config, count: int) -> tuple[str, list[int] | range]:
    """The kind of the other layers, and the numbers of those with full attention."""
    if (from_one := read.part("linear_attn_config").listed("full_attn_layers")) is not None:
        return "linear_attention", [whole("full_attn_layers", n) - 1 for n in from_one]
    if (numbers := read.listed("full_attn_idxs")) is not None:
        return "conv", numbers
    if read.values.get("mamba_d_state"):
        return "mamba", read.listed("attn_layer_indices") or []
    period = next((n for name, n in _FULL_EVERY.items() if read.family.startswith(name)), 0)
    if period:
        if not isinstance(read.values.get("sliding_window_pattern"), str):
            period = read("full_attention_interval", "sliding_window_pattern", default=period)
        other = "chunked_attention" if read.family.startswith("llama4") else "sliding_attention"
        linear = read.family.startswith(_GATED_QUERIES)
        return "linear_attention" if linear else other, range(period - 1, count, period)
    if read.values.get("use_sliding_window") is False:
        return "sliding_attention", range(count)
    return "sliding_attention", range(read("max_window_layers", default=0))


def _layer(read: _Config, number: int, kind: str) -> Layer:
    norm = Layer(normalized=read.hidden)
    if widths := read.listed("intermediate_size"):  # Gemma 3n has one for each layer
        read = _Config({**read.values, "intermediate_size": widths[min(number, len(widths) - 1)]})
    if read.family == "nemotron_h":  # a block holds a mixer or an MLP, never both
        if kind in ("mlp", "moe"):
            return norm + (_sparse(read) if kind == "moe" else _dense(read))
        return norm + _mixer(read, number, kind)
    feed_forward = _sparse(read) if _is_sparse(read, number) else _dense(read)
    layer = norm + _mixer(read, number, kind) + norm + feed_forward
    if read.family.startswith(_FOUR_NORMS):
        layer += norm + norm
    return replace(layer, ends_in_linear=False) if read.family.startswith(_NORMS_LAST) else layer


def _mixer(read: _Config, number: int, kind: str) -> Layer:
    if kind == "hybrid":
        return _mamba(read) + _attention(read, None)
    if kind == "conv":
        return _short_convolution(read)
    if kind in _RECURRENT:
        if read.values.get("linear_num_value_heads"):
            return _gated_delta_net(read)
        return _kimi_delta(read) if read.family == "kimi_linear" else _mamba(read)
    window = None
    if kind == "sliding_attention":
        window = read("sliding_window", default=0) or None
    elif kind == "chunked_attention":  # a query sees half of its chunk, on average
        window = -(-read("attention_chunk_size", default=0) // 2) or None
    elif read.values.get("global_head_dim"):
        wider = {"head_dim": read("global_head_dim")}
        if read.values.get("attention_k_eq_v") and read.values.get("num_global_key_value_heads"):
            wider["num_key_value_heads"] = read("num_global_key_value_heads")
        read = _Config({**read.values, **wider})
    for key, own in read.part("per_layer_config").values.items():
        if str(key).lstrip("0") == str(number).lstrip("0") and isinstance(own, Mapping):
            read = _Config({**read.values, **own})
    return _latent(read, window) if read.values.get("kv_lora_rank") else _attention(read, window)


def _attention(read: _Config, window: int | None) -> Layer:
    hidden, heads = read.hidden, read("num_attention_heads", "n_head")
    kv_heads = read("num_key_value_heads", default=heads)
    width = read("head_dim", "attention_head_dim", default=hidden // heads)
    gate = heads * width if read.family.startswith(_GATED_QUERIES) else 0
    linears = (
        Linear("q_proj", hidden, heads * width + gate),
        Linear("k_proj", hidden, kv_heads * width, shares_input=True),
        Linear("v_proj", hidden, kv_heads * width, shares_input=True),
        Linear("o_proj", heads * width, hidden),
    )
    normalized = (heads + kv_heads) * width if read.family.startswith(_NORMED_HEADS) else 0
    attention = Attention(heads, kv_heads, width, width, window)
    return Layer(linears, attention, normalized=normalized, inner=2 * gate)


def _latent(read: _Config, window: int | None) -> Layer:
    """Keys and values are expanded before the ring."""
    hidden, heads = read.hidden, read("num_attention_heads")
    plain, rotary, value = read("qk_nope_head_dim"), read("qk_rope_head_dim"), read("v_head_dim")
    query_rank, kv_rank = read("q_lora_rank", default=0), read("kv_lora_rank")
    queries = heads * (plain + rotary)
    query = [Linear("q_proj", hidden, queries)]
    if query_rank:
        query = [Linear("q_a_proj", hidden, query_rank), Linear("q_b_proj", query_rank, queries)]
    linears = (
        *query,
        Linear("kv_a_proj_with_mqa", hidden, kv_rank + rotary, shares_input=True),
        Linear("kv_b_proj", kv_rank, heads * (plain + value)),
        Linear("o_proj", heads * value, hidden),
    )
    attention = Attention(heads, heads, plain + rotary, value, window)
    return Layer(linears, attention, normalized=query_rank + kv_rank)


def _recurrent(
    linears: tuple[Linear, ...], recurrence: Recurrence, outputs: int, normalized: int
) -> Layer:
    """Kept for backward: the convolution's input and output, the scan's output and its gate."""
    inner = 2 * recurrence.channels + 2 * outputs
    return Layer(linears, recurrence=recurrence, normalized=normalized, inner=inner)


def _mamba(read: _Config) -> Layer:
    hidden, heads = read.hidden, read("mamba_num_heads", "mamba_n_heads", "num_heads", default=0)
    width = heads * read("mamba_head_dim", default=0) or read(
        "mamba_d_ssm", default=read("mamba_expand", "expand", default=2) * hidden
    )
    state = read("ssm_state_size", "mamba_d_state", "state_size")
    channels = width + 2 * state * read("n_groups", "mamba_n_groups", default=1)
    linears = Linear("in_proj", hidden, width + channels + heads), Linear("out_proj", width, hidden)
    taps = read("conv_kernel", "mamba_d_conv", default=4)
    return _recurrent(linears, Recurrence(channels, taps, width * state), width, width)


def _gated_delta_net(read: _Config) -> Layer:
    hidden, heads, key = read.hidden, read("linear_num_value_heads"), read("linear_key_head_dim")
    values = heads * read("linear_value_head_dim")
    channels = 2 * read("linear_num_key_heads") * key + values
    widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if read.family == "qwen3_next":
        widths = {"qkvz": channels + values, "ba": 2 * heads}
    linears = (
        *(Linear(f"in_proj_{n}", hidden, size, "qkv" not in n) for n, size in widths.items()),
        Linear("out_proj", values, hidden),
    )
    recurrence = Recurrence(channels, read("linear_conv_kernel_dim", default=4), values * key)
    return _recurrent(linears, recurrence, values, values)


def _kimi_delta(read: _Config) -> Layer:
    hidden, nested = read.hidden, read.part("linear_attn_config")
    heads = nested("num_heads", default=0) or read("linear_num_heads")
    head = nested("head_dim", default=0) or read("linear_head_dim")
    width = heads * head
    linears = (
        *(Linear(f"{name}_proj", hidden, width, name != "q") for name in "qkv"),
        *(Linear(f"{name}_a_proj", hidden, head, shares_input=True) for name in "fg"),
        *(Linear(f"{name}_b_proj", head, width) for name in "fg"),
        Linear("b_proj", hidden, heads, shares_input=True),
        Linear("o_proj", width, hidden),
    )
    taps = nested("short_conv_kernel_size", default=read("linear_conv_kernel_dim", default=4))
    return _recurrent(linears, Recurrence(3 * width, taps, width * head), width, width)


def _short_convolution(read: _Config) -> Layer:
    hidden = read.hidden
    linears = Linear("in_proj", hidden, 3 * hidden), Linear("out_proj", hidden, hidden)
    return _recurrent(linears, Recurrence(hidden, read("conv_L_cache", default=3), 0), hidden, 0)


def _mlp(read: _Config, width: int) -> Layer:
    hidden = read.hidden
    down = Linear("down_proj", width, hidden)
    if read.family in _UNGATED:
        return Layer((Linear("up_proj", hidden, width), down), inner=width)
    up = Linear("up_proj", hidden, width, shares_input=True)
    return Layer((Linear("gate_proj", hidden, width), up, down), inner=3 * width)


def _dense(read: _Config) -> Layer:
    names = "shared_intermediate_size", "intermediate_size_mlp", "block_ff_dim", "intermediate_size"
    width = read(*names, "n_inner", "ffn_dim", default=4 * read.hidden)
    if read.family == "lfm2" and read.values.get("block_auto_adjust_ff_dim", True):
        width, unit = 2 * width // 3, read("block_multiple_of", default=256)
        if isinstance(factor := read.values.get("block_ffn_dim_multiplier", 1), int | float):
            width = -(-int(factor * width) // unit) * unit
    return _mlp(read, width)


def _expert_count(read: _Config) -> int:
    return read("num_experts", "num_local_experts", "n_routed_experts", default=0)


def _is_sparse(read: _Config, number: int) -> bool:
    if not _expert_count(read):
        return False
    if kinds := read.listed("mlp_layer_types"):
        return kinds[number : number + 1] != ["dense"]
    if (numbers := read.listed("moe_layers")) is not None:
        return number in numbers
    return (
        number >= read("first_k_dense_replace", "num_dense_layers", default=0)
        and (number + 1) % read("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        and number not in (read.listed("mlp_only_layers") or ())
    )


def _sparse(read: _Config) -> Layer:
    hidden, count = read.hidden, _expert_count(read)
    width = read("moe_intermediate_size", "intermediate_size")
    picked = read("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
    shared = read(
        *("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
        "shared_intermediate_size",
        default=width * read("n_shared_experts", "num_shared_experts", default=0),
    )
    if read.family.startswith(("llama4", "gemma4")):
        shared = read("intermediate_size")
    layer = _mlp(read, shared) if shared else Layer()
    if read.values.get("shared_expert_intermediate_size"):
        layer += Layer((Linear("shared_expert_gate", hidden, 1, shares_input=True),), inner=hidden)
    if latent := read("moe_latent_size", default=0):
        down = Linear("fc1_latent_proj", hidden, latent, shares_input=True)
        layer += Layer((down, Linear("fc2_latent_proj", latent, hidden)))
    gated, clamped = read.family not in _UNGATED, read.family == "gpt_oss"
    experts = Experts(count, picked, latent or hidden, width, gated, hidden * count, clamped)
    return layer + Layer(experts=experts, ends_in_linear=False)
