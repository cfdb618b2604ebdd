"""What a Hugging Face config rules out for packed training. It needs no weights and no torch.

The trainer and the dry run both ask here. The trainer then also tries the model itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import advice
from .costs.configs import text_config
from .errors import InputError

Config = Mapping[str, Any]  # the contents of a config.json

_LAYER_KINDS = {
    *("full_attention", "sliding_attention", "chunked_attention", "attention"),
    *("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"),
    *("dense", "sparse", "moe", "mlp"),
}
_OTHER_RECURRENCES = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba", "zamba"), "Mamba-1"),
    "minimax": "lightning attention",
    "recurrent_gemma": "RG-LRU",
    "rwkv": "RWKV",
    "xlstm": "xLSTM",
}
# Published configs list no layers here, and transformers fills in this kind.
_UNLISTED_KINDS = {
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "mistral_large4"), "indexed_attention"),
    "deepseek_v4": "heavily_compressed_attention",
}
_POSITION_TABLES = ("gpt2", "gpt_bigcode", "opt", "biogpt", "gptj", "codegen", "ctrl")
# The ring has no dropout, and its members would skip different layers.
_NEVER_RANDOM = {
    "attention_dropout": "attention dropout",
    "attn_pdrop": "attention dropout",
    "layerdrop": "layerdrop",
}
_RANDOM = {
    **dict.fromkeys(("dropout", "hidden_dropout", "residual_dropout", "resid_pdrop"), "dropout"),
    **dict.fromkeys(("embd_pdrop", "embedding_dropout"), "embedding dropout"),
    **dict.fromkeys(("router_jitter_noise", "input_jitter_noise"), "router jitter"),
}


@dataclass(frozen=True)
class Obstacle:
    """Something that would give a model other gradients on packs than on single documents."""

    feature: str
    fix: str = "choose another model"


BOTH_WAYS_IN_IMAGES = Obstacle(
    "attention that goes both ways inside an image", "train it on text, or choose another model"
)


class Unsupported(InputError):
    """A model's refusal, with all its obstacles."""

    def __init__(self, *obstacles: Obstacle | str) -> None:
        whole = (Obstacle(each) if isinstance(each, str) else each for each in obstacles)
        firsts: dict[str, Obstacle] = {}
        for each in whole:
            firsts.setdefault(each.feature, each)
        self.obstacles = list(firsts.values())
        parts = [f"{each.feature}; {each.fix}" for each in self.obstacles]
        if len(parts) > 1:
            numbered = " ".join(f"({number}) {part}." for number, part in enumerate(parts, 1))
            parts = [f"{len(parts)} obstacles: {numbered[:-1]}"]
        super().__init__(f"cannot train this model on packs, as it has {parts[0]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.obstacles)


@dataclass(frozen=True, order=True)
class LengthLimit:
    """On samples of up to `tokens`, the `feature` changes nothing."""

    tokens: int
    feature: str

    def obstacles(self, longest_sample: int | None) -> Iterator[Obstacle]:
        feature = f"{self.feature} of {self.tokens} tokens"
        if longest_sample is None:
            yield Obstacle(feature, "pass a longest_sample of at most that")
        elif longest_sample > self.tokens:
            yield Obstacle(
                f"{feature}, and a sample has {longest_sample}",
                advice.current().shorten.format(tokens=self.tokens),
            )

    def check(self, longest_sample: int | None) -> None:
        refuse(self.obstacles(longest_sample))


def refuse(found: Iterable[Obstacle]) -> None:
    if listed := list(found):
        raise Unsupported(*listed)


def check(config: Config, longest_sample: int | None = None) -> None:
    """The trainer's verdict. Limits on length count only if `longest_sample` is given."""
    found = [*obstacles(config), *_randomness(text_config(config), _RANDOM)]
    if longest_sample is not None:
        found += [o for limit in length_limits(config) for o in limit.obstacles(longest_sample)]
    refuse(found)


def obstacles(config: Config) -> Iterator[Obstacle]:
    """Those that hold in any training loop, at any length."""
    yield from structural_obstacles(config)
    yield from _randomness(text_config(config), _NEVER_RANDOM)


def structural_obstacles(config: Config) -> Iterator[Obstacle]:
    """Those with which a model might not even run on a pack."""
    text = text_config(config)
    kind = text.get("model_type")
    if config.get("is_encoder_decoder"):
        yield Obstacle("an encoder beside its decoder")
    if kind in _OTHER_RECURRENCES:
        yield Obstacle(f"recurrent layers whose state we cannot pass ({_OTHER_RECURRENCES[kind]})")
    unlisted = [_UNLISTED_KINDS.get(str(kind), "attention")]
    for layer in text.get("layer_types") or text.get("layers_block_type") or unlisted:
        if layer not in _LAYER_KINDS:
            yield Obstacle(f"layers of the kind {layer}")
    if text.get("alibi") or kind in ("bloom", "mpt"):
        yield Obstacle("ALiBi")
    # Gemma 4's "vision" concerns image tokens alone.
    both_ways = text.get("use_bidirectional_attention") not in (None, False, "vision")
    if both_ways or text.get("is_causal") is False:
        yield Obstacle("bidirectional attention")
    if "longrope" in (_rope_type(each) for each in _ropes(text)[1:]):
        yield Obstacle("longrope for one kind of layer", "give it a fixed rope_type, such as yarn")


def image_obstacles(config: Config) -> Iterator[Obstacle]:
    """Those that hold only for samples with images."""
    if not config.get("vision_config"):
        yield Obstacle("no vision tower for the data's images", "choose a vision-language model")
    is_gemma_4 = text_config(config).get("use_bidirectional_attention") == "vision"
    if is_gemma_4 or config.get("model_type") in ("gemma3", "paligemma"):
        yield BOTH_WAYS_IN_IMAGES


def length_limits(config: Config) -> Iterator[LengthLimit]:
    text = text_config(config)
    if positions := _positions(text):
        if any("dynamic" in _rope_type(each) for each in _ropes(text)):
            yield LengthLimit(positions, "length-dependent RoPE (dynamic) beyond a context")
        if text.get("model_type") in _POSITION_TABLES:
            yield LengthLimit(positions, "a position table")


def trained_context(config: Config) -> int | None:
    """In tokens, with whatever YaRN adds."""
    text = text_config(config)
    contexts = [_positions(text) or 0]
    for rope in _ropes(text):
        if _rope_type(rope) == "yarn":
            original = rope.get("original_max_position_embeddings") or contexts[0]
            contexts.append(int(original * (rope.get("factor") or 1)))
    return max(contexts) or None


def context_warning(config: Config, longest_sample: int | None) -> str | None:
    context = trained_context(config)
    if context is None or longest_sample is None or longest_sample <= context:
        return None
    words = advice.current()
    return (
        f"a sample has {longest_sample} tokens, beyond the model's trained context of {context}; "
        f"extend its RoPE ({words.set_config.format(key='rope_parameters', value='...')}), or "
        + words.shorten.format(tokens=context)
    )


def _randomness(text: Config, fields: Mapping[str, str]) -> Iterator[Obstacle]:
    for name, feature in fields.items():
        if value := text.get(name):
            how = advice.current().set_config.format(key=name, value=0.0)
            fix = f"set {name} to 0 in its config ({how})"
            yield Obstacle(f"{feature} of {value}", fix)


def _positions(text: Config) -> int | None:
    positions = text.get("max_position_embeddings") or text.get("n_positions")
    return positions if isinstance(positions, int) and positions > 0 else None


def _ropes(text: Config) -> list[Config]:
    """The model's RoPE settings, then those that it has for each kind of layer."""
    outer = text.get("rope_scaling") or text.get("rope_parameters")
    if not isinstance(outer, Mapping):
        return []
    return [outer, *(each for each in outer.values() if isinstance(each, Mapping))]


def _rope_type(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")
