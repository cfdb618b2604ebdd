"""Tokenizes texts and chats with a Hugging Face tokenizer."""

from __future__ import annotations

import bisect
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.prepare.chat_format import ChatFormat
from scheduler_service.prepare.chats.messages import Message
from scheduler_service.prepare.chats.rendering import ChatRenderer
from scheduler_service.prepare.chats.template import Span, Template, variables_of
from scheduler_service.prepare.examples import Example, Text

_RESERVED_ARGUMENTS = (
    *("conversation", "chat_template", "tokenize", "add_generation_prompt", "tokenizer_kwargs"),
    *("continue_final_message", "padding", "truncation", "max_length", "sanitize_control_tokens"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "messages", "conversations"),
)
_REMEMBERED_TEMPLATES = 64
_NEEDS_FAST = "masking needs a fast tokenizer; use one with a tokenizer.json"


class SetupError(InputError):
    """The tokenizer or a flag is at fault, so skipping rows would not help."""


def load_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load the tokenizer {name!r} ({cause}); "
            "pass a model's name on the hub, or a folder written by save_pretrained"
        ) from None


@dataclass(frozen=True)
class Passage:
    """Text that is ready for the tokenizer. With `targets` None, every token is one.

    Attributes:
        is_framed: Whether the tokenizer adds its own special tokens to a chat, as to a text.
    """

    text: str
    targets: list[Span] | None
    is_chat: bool = False
    is_framed: bool = False

    @property
    def is_bare(self) -> bool:
        """Whether the tokenizer adds nothing, as a template has its own special tokens."""
        return self.is_chat and not self.is_framed

    @property
    def prompt(self) -> str:
        """The text before the first target."""
        return self.text[: self.targets[0][0]] if self.targets else ""


class Encoder:
    """Nothing is ever truncated. `template` replaces the tokenizer's own chat template.

    Attributes:
        settings: The template's variables that a row may set.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        template: str | dict[str, str] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        append_eos: bool = True,
        allowed_losses: Collection[str] = (),
    ) -> None:
        self.tokenizer, self._append_eos, self._allowed = tokenizer, append_eos, allowed_losses
        self._templates = template or tokenizer.chat_template
        self._arguments = dict(template_arguments or {})
        self._special_names = dict(tokenizer.special_tokens_map)
        self._bos, self._eos, self._unknown = (
            (getattr(tokenizer, f"{name}_token"), getattr(tokenizer, f"{name}_token_id"))
            for name in ("bos", "eos", "unk")
        )
        self._renderers: dict[str, ChatRenderer] = {}
        self._backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = tokenizer.split_special_tokens
        alone = self._backend.encode("a").ids if self._backend else tokenizer.encode("a")
        self._adds_eos = alone[-1:] == [self._eos[1]]
        variables = set().union(*map(variables_of, self._sources()))
        self.settings = sorted(variables.difference(self._special_names, _RESERVED_ARGUMENTS))

    def digest(self) -> str:
        """Equal for two encoders that give the same tokens."""
        vocabulary = self._backend.to_str() if self._backend else self.tokenizer.get_vocab()
        state = [
            vocabulary,
            self._templates,
            self._arguments,
            self._special_names,
            self._append_eos,
            self.tokenizer.split_special_tokens,
        ]
        return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()

    def chat_format(self) -> ChatFormat:
        several = isinstance(self._templates, dict) and "default" not in self._templates
        stops = self._renderer({**self._arguments, "tools": several}).stops
        return ChatFormat(self._templates, tuple(stops))

    def passages(self, example: Example) -> tuple[list[Passage], frozenset[str]]:
        """A passage for each side, and notes of what was done to the row."""
        lost, passages = list(example.lost), []
        found = set(example.notes)
        for side in example.sides:
            if isinstance(side, Text):
                targets = [(side.prompt, len(side.text))] if side.prompt else None
                if targets and not self._backend:
                    raise SetupError(_NEEDS_FAST)
                passages.append(Passage(side.text, targets))
            elif side:
                passages.append(self._chat(side, example.template_arguments, lost, found))
            else:
                passages.append(Passage("", None))
            _check_unicode(passages[-1].text)
        if passages[0].prompt != passages[-1].prompt:
            found.add("two prompts")
        for kind, what in lost:
            allowed_as = "media" if kind == "image" else kind
            if allowed_as not in self._allowed:
                # An image's description says how to train on it, which is the better advice.
                advice = "" if kind == "image" else f"; pass --allow-loss {kind} to accept that"
                raise InputError(what + advice)
            found.add(f"lost {allowed_as}")
        return passages, frozenset(found)

    def encode(self, passages: Sequence[Passage]) -> list[Row]:
        """Every row gets a loss mask. Given a whole batch, the tokenizer uses every core."""
        rows = [Row(np.zeros(0, np.int64), np.zeros(0, np.bool_))] * len(passages)
        groups: dict[tuple[bool, bool], list[int]] = {}
        for i, passage in enumerate(passages):
            if passage.text:
                groups.setdefault((passage.is_bare, passage.targets is None), []).append(i)
        for (is_bare, is_whole), members in groups.items():
            texts = [passages[i].text for i in members]
            if self._backend:
                encode = self._backend.encode_batch_fast if is_whole else self._backend.encode_batch
                encodings = encode(texts, add_special_tokens=not is_bare)
            else:
                encodings = self.tokenizer(texts, verbose=False)["input_ids"]
            for i, encoding in zip(members, encodings, strict=True):
                rows[i] = self._row(passages[i], encoding)
        return rows

    def share_prompts(self, passages: Sequence[Passage], rows: Sequence[Row]) -> None:
        """Makes both sides of each pair start their targets after the same tokens, as TRL does.

        `rows` alternate between chosen and rejected. A prompt's last token may merge with one
        answer and not with the other. So the targets of both start at the first token at which
        either side differs from the prompt tokenized alone.
        """
        firsts = [i for i in range(0, len(rows), 2) if passages[i].prompt == passages[i + 1].prompt]
        prompts = [Passage(passages[i].prompt, None, passages[i].is_chat) for i in firsts]
        for i, prompt in zip(firsts, self.encode(prompts), strict=True):
            if len(prompt.tokens):
                masks = [np.asarray(row.loss_mask) for row in rows[i : i + 2]]
                targets = [int(np.append(mask, True).argmax()) for mask in masks]
                shared = [_common_length(prompt.tokens, row.tokens) for row in rows[i : i + 2]]
                for mask, first_target in zip(masks, targets, strict=True):
                    mask[min(*shared, *targets) : first_target] = True

    def has_unknown(self, passage: Passage, row: Row) -> bool:
        """Whether the tokenizer gave its unknown token for some of the text."""
        name, unknown = self._unknown
        if unknown in (None, self._bos[1], self._eos[1]):  # byte-level tokenizers have no real one
            return False
        return bool(np.count_nonzero(row.tokens == unknown) > passage.text.count(name))

    def _row(self, passage: Passage, encoding: Any) -> Row:
        tokens = encoding.ids if self._backend else encoding
        if passage.targets is None:
            mask = np.ones(len(tokens), np.bool_)
        else:
            mask = _overlapping(encoding, passage.targets, passage.is_bare)
        if passage.is_chat:
            return Row(np.array(tokens, np.int64), mask)
        (bos, bos_id), (eos, eos_id) = self._bos, self._eos
        if self._append_eos and eos_id is None:
            raise SetupError("the tokenizer has no end-of-text token to append; pass --no-eos")
        # If the text itself begins with BOS or ends with EOS, the tokenizer's copy is dropped.
        start = int(bool(bos) and tokens[:2] == [bos_id] * 2 and passage.text.startswith(bos))
        ends = bool(eos) and passage.text.rstrip().endswith(eos)
        if ends and tokens[-1:] == [eos_id] and self._adds_eos:
            tokens.pop()
        elif self._append_eos and not ends and tokens[-1:] != [eos_id]:
            tokens.append(eos_id)
        mask = np.append(mask, True)[start : len(tokens)]
        mask[-1:] |= tokens[-1:] == [eos_id]
        return Row(np.array(tokens, np.int64)[start:], mask)

    def _chat(
        self, chat: list[Message], own: dict[str, Any], lost: list[tuple[str, str]], notes: set[str]
    ) -> Passage:
        arguments = {**self._arguments, **own}
        rendered = self._renderer(arguments).render(
            chat, {name: arguments[name] for name in ("tools", "documents") if arguments.get(name)}
        )
        lost += rendered.lost
        notes |= {"chats", *rendered.notes}
        return Passage(rendered.text, rendered.targets, is_chat=True)

    def _renderer(self, arguments: dict[str, Any]) -> ChatRenderer:
        shared = {k: v for k, v in arguments.items() if k not in ("tools", "documents")}
        source = self._templates
        if isinstance(source, dict):
            source = (arguments.get("tools") and source.get("tool_use")) or source.get("default")
        key = repr((id(source), shared))
        if renderer := self._renderers.get(key):
            return renderer
        if reserved := [name for name in _RESERVED_ARGUMENTS if name in arguments]:
            raise (SetupError if reserved[0] in self._arguments else InputError)(
                f"{reserved[0]!r} is not an argument for the chat template, "
                "and prepare sets it itself; leave it out"
            )
        if source is None:
            raise SetupError("the tokenizer has no chat template; pass one with --chat-template")
        if not self._backend:
            raise SetupError(_NEEDS_FAST)
        added = self.tokenizer.added_tokens_decoder.values()
        specials = {token.content for token in added if token.special and token.content in source}
        specials.update(self.tokenizer.all_special_tokens)
        if len(self._renderers) > _REMEMBERED_TEMPLATES:
            self._renderers.clear()
        renderer = ChatRenderer(Template(source, self._special_names | shared, specials))
        self._renderers[key] = renderer
        return renderer

    def _sources(self) -> list[str]:
        templates = self._templates
        return list(templates.values()) if isinstance(templates, dict) else [templates or ""]


def _common_length(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def _overlapping(encoding: Any, spans: list[Span], is_bare: bool) -> NDArray[np.bool_]:
    """Marks each token that overlaps a span, such as a word's with the prompt's last space."""
    mask = np.zeros(len(encoding), np.bool_)
    tokens: Sequence[int] = range(len(mask))
    if not is_bare:  # what the tokenizer adds at either end has no characters
        own = np.flatnonzero(np.logical_not(encoding.special_tokens_mask))
        tokens = range(own[0], own[-1] + 1) if len(own) else range(0)
    characters, first = encoding.token_to_chars, tokens[0] if tokens else 0
    for start, end in spans:
        if start < end:
            low = bisect.bisect_right(tokens, start, key=lambda token: characters(token)[1])
            high = bisect.bisect_left(tokens, end, low, key=lambda token: characters(token)[0])
            mask[first + low : first + high] = True
    return mask


def _check_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.start]
        raise InputError(
            f"the text after {near!r} is not valid Unicode; save the file as UTF-8"
        ) from None
