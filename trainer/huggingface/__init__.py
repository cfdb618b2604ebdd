"""Unmodified transformers causal language models on packed microbatches. Needs the `hf` extra."""

from .packed import PackedCausalLM, PackedOutput
from .saving import save_with_tokenizer

__all__ = ["PackedCausalLM", "PackedOutput", "save_with_tokenizer"]
