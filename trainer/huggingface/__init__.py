"""Unmodified transformers causal language models on packed microbatches. Needs the `hf` extra."""

from .packed import PackedCausalLM, PackedOutput

__all__ = ["PackedCausalLM", "PackedOutput"]
