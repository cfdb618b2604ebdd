"""Gives an exported model the chat format of the data that it was tuned on."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from scheduler_service.prepare.chat_format import ChatFormat

from .processor_files import OLD_TEMPLATE, install_processor_flags

_log = logging.getLogger(__name__)


def install_chat_format(chat: ChatFormat, folder: Path) -> None:
    """Edits the tokenizer, the config, the generation config and any processor in `folder`."""
    if not (folder / "tokenizer_config.json").exists():
        _log.warning("the export has no tokenizer, so it cannot have the data's chat template")
        return
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    is_new = tokenizer.chat_template != chat.template
    generation = _read(folder / "generation_config.json")
    ends = generation.get("eos_token_id", _read(folder / "config.json").get("eos_token_id"))
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]

    stops = {stop: tokenizer.backend_tokenizer.token_to_id(stop) for stop in chat.stops}
    added = [token for token in stops.values() if token is not None and token not in ends]
    if added:
        generation["eos_token_id"] = [*added, *ends]
    strings = [stop for stop, token in stops.items() if token is None and is_new]
    if strings:
        generation["stop_strings"] = strings
        _log.warning(
            "%r is several tokens, so generate() needs tokenizer= to stop at it", strings[0]
        )
    if added or strings:
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")

    if is_new:
        tokenizer.chat_template = chat.template
        # Some inference servers stop only at the tokenizer's eos_token, so set that too. But not if
        # the template prints eos_token, since the rendered chats would change.
        if added and stops[chat.stops[0]] == added[0] and "eos_token" not in str(chat.template):
            tokenizer.eos_token = chat.stops[0]
            _set_models_eos(folder / "config.json", added[0])
        for stale in folder.glob("additional_chat_templates/*.jinja"):
            stale.unlink()
        tokenizer.save_pretrained(folder)
    # The processor then takes the tokenizer's template. After text in the tokenizer's own template
    # it keeps its own, which may be the only one that shows images.
    if is_new or chat.processor:
        (folder / OLD_TEMPLATE).unlink(missing_ok=True)
    if chat.processor:
        install_processor_flags(chat.processor, folder)


def _set_models_eos(path: Path, token: int) -> None:
    """Sets eos_token_id in config.json, if there is one, and in any text_config."""
    if config := _read(path):
        text = config.get("text_config") or config
        for part in (config, text) if "eos_token_id" in config else (text,):
            ends = part.get("eos_token_id")
            part["eos_token_id"] = (
                list(dict.fromkeys([token, *ends])) if isinstance(ends, list) else token
            )
        path.write_text(json.dumps(config, indent=2) + "\n")


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
