"""Unmodified transformers causal language models on packed microbatches. Needs the `hf` extra."""

from .packed import PackedCausalLM, PackedOutput
from .saving import save_with_tokenizer
from .token_loss import TokenLoss

__all__ = ["PackedCausalLM", "PackedOutput", "TokenLoss", "save_with_tokenizer"]
