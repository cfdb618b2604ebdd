"""What a model's config rules out, including what shows only on samples too long to try."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from scheduler_service.errors import InputError

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_PLAIN_LAYERS |= {"dense", "sparse", "moe", "mlp"}
_RECURRENT = "state-space, linear-attention or convolution layers"


class Unsupported(InputError):
    """The model would get other gradients on packs than on one document at a time."""

    def __init__(self, feature: str, fix: str = "choose another model") -> None:
        super().__init__(f"cannot train this model on packs, as it has {feature}; {fix}")


@dataclass(frozen=True, order=True)
class LengthLimit:
    """On samples of up to `tokens`, the `feature` changes nothing."""

    tokens: int
    feature: str

    @classmethod
    def of_window(cls, tokens: int) -> LengthLimit:
        return cls(tokens, "a sliding window")

    def check(self, longest_sample: int | None) -> None:
        feature = f"{self.feature} of {self.tokens} tokens"
        if longest_sample is None:
            raise Unsupported(feature, "pass a longest_sample of at most that")
        if longest_sample > self.tokens:
            raise Unsupported(
                f"{feature}, and a sample has {longest_sample}",
                f"use --seq-length {self.tokens} with --overlong truncate, split or drop",
            )


def check_config(config: Any) -> None:
    """Needs no weights, so a refusal costs no download."""
    if config.get_text_config(decoder=True) is not config or config.is_encoder_decoder:
        raise Unsupported("an encoder beside its decoder", "save its language model alone")
    for kind in _layer_types(config):
        if any(word in kind for word in ("linear", "mamba", "conv", "hybrid", "recurrent")):
            raise Unsupported(f"{_RECURRENT} ({kind})")
        if kind not in _PLAIN_LAYERS:
            raise Unsupported(f"layers of the kind {kind}")
    for kind in _rope_types(getattr(config, "rope_parameters", None) or {}):
        if "dynamic" in kind or kind == "longrope":
            raise Unsupported(
                f"length-dependent RoPE ({kind})",
                "give its config a fixed rope_type, such as yarn or linear",
            )
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        raise Unsupported("ALiBi")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        raise Unsupported("bidirectional attention")
    if getattr(config, "attn_temperature_tuning", False):  # counts places in the pack
        raise Unsupported("length-dependent attention temperature (attn_temperature_tuning)")
    if getattr(config, "layerdrop", 0):  # a ring's members would skip different layers
        raise Unsupported(f"layerdrop of {config.layerdrop}", "set it to 0 in the model's config")


def check_modules(model: nn.Module) -> None:
    """Names the layers of hybrids whose configs do not list them."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d):
            owner = model.get_submodule(name.rpartition(".")[0])
            raise Unsupported(f"{_RECURRENT} ({type(owner).__name__})")


def config_limits(config: Any) -> Iterator[LengthLimit]:
    kinds = _layer_types(config)
    if getattr(config, "sliding_window", None) and (not kinds or "sliding_attention" in kinds):
        yield LengthLimit.of_window(config.sliding_window)
    if getattr(config, "attention_chunk_size", None) and "chunked_attention" in kinds:
        yield LengthLimit(config.attention_chunk_size, "chunked attention")


def position_limits(model: Any) -> Iterator[LengthLimit]:
    rows = getattr(model.config, "max_position_embeddings", None)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if rows and len(tables) > 1 and not getattr(model.config, "rope_parameters", None):
        yield LengthLimit(rows, "a position table")


def _layer_types(config: Any) -> list[str]:
    lists = (getattr(config, name, None) for name in ("layer_types", "layers_block_type"))
    return next(filter(None, lists), [])


def _rope_types(parameters: Mapping[str, Any]) -> Iterator[str]:
    """Some models have one set of parameters for each kind of layer."""
    yield parameters.get("rope_type", "default")
    for value in parameters.values():
        if isinstance(value, Mapping):
            yield from _rope_types(value)
