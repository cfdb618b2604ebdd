"""Tokenizes texts and chats with a Hugging Face tokenizer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import AutoTokenizer

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.prepare.assistant_spans import RenderedChat
from scheduler_service.prepare.examples import Example, Message

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_RESERVED_ARGUMENTS = (
    *("conversation", "chat_template", "tokenize", "add_generation_prompt", "tokenizer_kwargs"),
    *("continue_final_message", "padding", "truncation", "max_length", "sanitize_control_tokens"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


def load_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load the tokenizer {name!r} ({cause}); "
            "pass a model's name on the hub, or a folder written by save_pretrained"
        ) from None


class Encoder:
    """Nothing is ever truncated. `template` replaces the tokenizer's own chat template."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        template: str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        append_eos: bool = True,
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._arguments = dict(template_arguments or {})
        self._append_eos = append_eos
        added = (
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        )
        specials = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, specials)) or "(?!)")

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """A row for each example, in order. Texts have no mask."""
        rows = dict.fromkeys(range(len(examples)), Row(np.zeros(0, np.int64), None))
        texts, chats = {}, {}
        for i, example in enumerate(examples):
            if isinstance(example.content, str) and example.content:
                texts[i] = _checked_text(example.where, example.content)
            elif isinstance(example.content, list) and example.content:
                try:
                    chats[i] = self._render(example, example.content)
                except InputError:
                    raise
                except (
                    TemplateError,
                    ValueError,
                    TypeError,
                    LookupError,
                    ArithmeticError,
                ) as error:
                    raise InputError(
                        f"{example.where}: the chat template fails on this chat: {error}"
                    ) from None
        # A batch at a time, the tokenizer uses every core.
        if texts:
            found = self._tokenizer(list(texts.values()), verbose=False)["input_ids"]
            rows.update(zip(texts, map(self._text_row, found), strict=True))
        rendered = {i: chat for i, chat in chats.items() if not isinstance(chat, Row)}
        rows.update({i: chat for i, chat in chats.items() if isinstance(chat, Row)})
        if rendered:
            rows.update(zip(rendered, self._chat_rows(list(rendered.values())), strict=True))
        return list(rows.values())

    def _text_row(self, tokens: list[int]) -> Row:
        eos = self._tokenizer.eos_token_id
        if self._append_eos and eos is None:
            raise InputError("the tokenizer has no end-of-text token to append; pass --no-eos")
        if self._append_eos and tokens[-1:] != [eos]:
            tokens.append(eos)
        return Row(np.array(tokens, np.int64), None)

    def _render(
        self, example: Example, messages: list[Message]
    ) -> Row | tuple[str, list[tuple[int, int]]]:
        """A chat's text and assistant spans; or its finished row, if the template marks them."""
        arguments = {**self._arguments, **example.template_arguments}
        if reserved := [name for name in _RESERVED_ARGUMENTS if name in arguments]:
            raise InputError(
                f"{example.where}: {reserved[0]!r} is not an argument for the chat template, "
                "and prepare sets it itself; leave it out"
            )
        if self._template is None and self._tokenizer.chat_template is None:
            raise InputError("the tokenizer has no chat template; pass one with --chat-template")
        if not self._tokenizer.is_fast:
            raise InputError("masking chats needs a fast tokenizer; use one with a tokenizer.json")
        template = self._tokenizer.get_chat_template(self._template, arguments.get("tools"))

        def apply(messages: list[Message], **options: Any) -> Any:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=template, **arguments, **options
            )

        def render(messages: list[Message], add_generation_prompt: bool) -> str:
            return str(apply(messages, tokenize=False, add_generation_prompt=add_generation_prompt))

        text = _checked_text(example.where, render(messages, False))
        if _GENERATION_MARKER.search(template):
            options = {"return_dict": True, "tokenizer_kwargs": {"verbose": False}}
            marked = apply(messages, return_assistant_tokens_mask=True, **options)
            mask = np.array(marked["assistant_masks"], np.bool_)
            return Row(np.array(marked["input_ids"], np.int64), mask)
        return text, list(
            RenderedChat(messages, text, render, self._special_token).assistant_spans()
        )

    def _chat_rows(self, chats: list[tuple[str, list[tuple[int, int]]]]) -> list[Row]:
        found = self._tokenizer(
            [text for text, _ in chats],
            add_special_tokens=False,  # the template has written them
            return_offsets_mapping=True,
            verbose=False,
        )
        return [
            Row(np.array(tokens, np.int64), _overlapping(offsets, spans))
            for tokens, offsets, (_, spans) in zip(
                found["input_ids"], found["offset_mapping"], chats, strict=True
            )
        ]


def _overlapping(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> NDArray[np.bool_]:
    """The tokens with a character in some span: a word's token takes in the space before it."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    mask = np.zeros(len(offsets), np.bool_)
    for start, end in spans:
        if start < end:
            mask[ends.searchsorted(start, side="right") : starts.searchsorted(end)] = True
    return mask


def _checked_text(where: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.start]
        raise InputError(
            f"{where}: the text after {near!r} is not valid Unicode; save the file as UTF-8"
        ) from None
    return text
