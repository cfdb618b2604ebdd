"""Saves the model that a loop of your own has trained, with all that serving it needs."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from ..divergence import DivergenceError
from ..loader import Loader
from .chat_format import install_chat_format
from .processor_files import processor_files
from .source import Source

_log = logging.getLogger(__name__)


def save_with_tokenizer(model: Any, folder: str | Path, loader: Loader | None = None) -> None:
    """`save_pretrained`, for the model and its tokenizer or processor. Call it on one rank.

    Args:
        model: One from `from_pretrained`, and not sharded. Weights that are not finite are refused.
        loader: If `dyncp prepare` made its data from chats, the folder gets their template. If it
            was given a processor, that one is saved.
    """
    for name, weight in model.named_parameters():
        if weight.requires_grad and not weight.isfinite().all():
            raise DivergenceError(
                f"{name} is not finite, so {folder} is left as it was; train with a lower "
                "learning rate"
            )
    model.save_pretrained(folder)
    if loader is not None and loader._processor is not None:
        loader._processor.save_pretrained(folder)
    else:
        source = Source(model.name_or_path) if model.name_or_path else None
        if source is None or (tokenizer := source.load_tokenizer()) is None:
            _log.warning("the model came without a tokenizer, so %s has none", folder)
            return
        tokenizer.save_pretrained(folder)
        for name, content in processor_files(source).items():
            Path(folder, name).write_bytes(content)
    if loader is not None and (chat := loader._chat_format()):
        install_chat_format(chat, Path(folder))
