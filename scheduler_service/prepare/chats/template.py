"""A chat template, and the forms of messages that it takes, which small probe chats reveal."""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
import jinja2.meta
from transformers.utils.chat_template_utils import render_jinja_template

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import REASONING_KEYS, Message, is_parts, text_of

Span = tuple[int, int]

_MARKER = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
_SOUGHT = re.compile(
    r"""(?:split|startswith|endswith|replace|find)\(\s*['"]([^'"]+)"""
    r"""|['"]([^'"]+)['"]\s+(?:not )?in\b"""
)
_STAND_INS = {"developer": "system", "function": "tool", "observation": "tool", "ipython": "tool"}

# Probe chats are made of these words, which no template treats specially.
ASKED, SAID, NAME, VALUE, RESULT = "Qzasked", "Qzsaid", "Qzname", "Qzvalue", "Qzresult"
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": SAID}
_ID = "Qzcallid0"  # Mistral's templates insist on nine characters
_FUNCTION = {"name": NAME, "arguments": {"key": VALUE}}
_CALL = {"type": "function", "id": _ID, "function": _FUNCTION}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
TOOL_RESULT: Message = {"role": "tool", "name": NAME, "tool_call_id": _ID, "content": RESULT}


class TemplateFault(InputError):
    """The template raised an error, or has a bug."""


def variables_of(source: str) -> set[str]:
    """The names that a template may take from outside. A broken one fails when it is used."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        return jinja2.meta.find_undeclared_variables(environment.parse(_MARKER.sub("", source)))
    except jinja2.TemplateError:
        return set()


class Template:
    """`arguments` are the same for every chat; tools and documents are given with each."""

    def __init__(self, source: str, arguments: Mapping[str, Any], specials: Iterable[str]) -> None:
        self.source, self._arguments = source, dict(arguments)
        self.eos: str | None = self._arguments.get("eos_token")
        self.has_markers = bool(_MARKER.search(source))
        self.words = frozenset(re.findall(r"\w+", source))
        self._fields = frozenset(re.findall(r"""[.'"](\w+)""", source))
        used = [token for token in specials if token.strip()]
        self.special = _any_of(used)
        self.tag = re.compile(f"{self.special.pattern}|{_TAG}")
        sought = {text for match in _SOUGHT.findall(source) for text in match}
        tags = {text for text in sought if re.fullmatch(r"[<\[/]\S{3,}", text)}
        # What the template looks for inside a message, and so must stay as it is in a skeleton.
        self.sought = re.compile(f"({_any_of({*tags, '<think>', '</think>'}).pattern})")
        self._takes = functools.cache(self._try_content)
        self._call_form = functools.cache(self._try_call_forms)

    def render(self, messages: list[Message], prompt: bool = False, **more: Any) -> str:
        return self.render_marked(messages, False, add_generation_prompt=prompt, **more)[0]

    def render_marked(
        self, messages: list[Message], marked: bool, **more: Any
    ) -> tuple[str, list[Span]]:
        """The text and, if `marked`, what lies between the template's generation markers."""
        try:
            rendered: Any = render_jinja_template(
                conversations=[messages],
                chat_template=self.source,
                return_assistant_tokens_mask=marked,
                **{**self._arguments, **more},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFault(f"the chat template fails on this chat: {error}") from None
        texts, spans = rendered
        return texts[0], list(spans[0]) if marked else []

    def attempt(self, messages: list[Message], prompt: bool = False, **more: Any) -> str:
        """The text of a probe chat, which is empty if the template rejects it."""
        try:
            return self.render(messages, prompt, **more)
        except TemplateFault:
            return ""

    def probe(self, *messages: Message, prompt: bool = False) -> str:
        return self.attempt(self.fit(messages), prompt)

    def shared(self, one: str, other: str) -> int:
        """The length of the texts' common start, without half a tag or half a word."""
        size = len(os.path.commonprefix([one, other]))  # noqa: RUF071  (not paths)
        for text in (one, other):
            for tag in self.tag.finditer(text, max(size - 64, 0), size + 64):
                if tag.start() < size < tag.end():
                    size = tag.start()
        if one[size : size + 1].isalnum() and other[size : size + 1].isalnum():
            while size and one[size - 1].isalnum():
                size -= 1
        return size

    def fit(self, messages: Iterable[Message]) -> list[Message]:
        """The messages as this template takes them. A form that it already takes is kept."""
        return list(map(self._fit_message, messages))

    def fit_tools(self, tools: list[Any]) -> list[Any]:
        if not self._needs_nested_tools:
            return tools
        return [t if "function" in t else {"type": "function", "function": t} for t in tools]

    def reads_field(self, name: str) -> bool:
        """Whether the template's source has this name as an attribute or in quotes."""
        return name in self._fields

    @functools.cached_property
    def renders_calls(self) -> bool:
        return NAME in self.probe(QUESTION, CALLING)

    @functools.cached_property
    def drops_words_before_answered_call(self) -> bool:
        """Whether it treats a tool-calling turn's text as reasoning, which it later drops."""
        calling = {**CALLING, "content": "Qzaside"}
        answered = self.probe(QUESTION, calling, TOOL_RESULT, ANSWER)
        return "Qzaside" in self.probe(QUESTION, calling) and "Qzaside" not in answered

    def _fit_message(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if key != "trained"}
        role, content = message["role"], message["content"]
        if role in _STAND_INS and not re.search(f"""['"]{role}['"]""", self.source):
            role = message["role"] = _STAND_INS[role]
        form = "text" if isinstance(content, str) else "parts" if is_parts(content) else "data"
        if not self._takes(role, form):
            message["content"] = text_of(content)
            if not self._takes(role, "text") and self._takes(role, "parts"):
                message["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            read = self.words.intersection(REASONING_KEYS)
            message.update(dict.fromkeys(sorted(read), message["reasoning_content"]))
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                is_text = isinstance(call.get("function", call)["arguments"], str)
                nested, typed, as_text, blank = self._call_form("function" in call, is_text)
                calls.append(_call_as(call, nested, typed, as_text))
                if blank is None and not message["content"]:
                    message["content"] = None
            message["tool_calls"] = calls
        return message

    def _try_content(self, role: str, form: str) -> bool:
        word = "Qzcontent"
        forms = {"text": word, "parts": [{"type": "text", "text": word}], "data": {"key": word}}
        message = {"role": role, "content": forms[form]}
        chat = [message, *self.fit([QUESTION])] if role == "system" else [message]
        if role == "assistant":
            chat = [*self.fit([QUESTION]), message]
        elif role not in ("user", "system"):
            chat = [*self.fit([QUESTION, CALLING]), {**TOOL_RESULT, **message}]
        text = self.attempt(chat)
        if form == "parts":  # the parts must be read, and not printed as a Python list
            return word in text and not re.search(
                rf"""text\W{{2,9}}{word}""", text.replace("_text", "")
            )
        return word in text and (form == "text" or f"'{word}'" not in text)

    def _try_call_forms(self, nested: bool, as_text: bool) -> tuple[bool, bool, bool, str | None]:
        """The form of a tool call that this template renders, as near as can be to the given one.

        Returns whether the call is nested in "function", whether it needs a "type", whether its
        arguments are JSON text, and what the content of a message with no text must be.
        """

        def render(nested: bool, typed: bool, as_text: bool, blank: str | None) -> str:
            call = _call_as({"id": _ID, "function": _FUNCTION}, nested, typed, as_text)
            calling = {"role": "assistant", "content": blank, "tool_calls": [call]}
            return self.attempt([*self.fit([QUESTION]), calling])

        for blank, nest in itertools.product(("", None), (nested, not nested)):
            of_object, of_text = (render(nest, nest, form, blank) for form in (False, True))
            # Python's own spelling of a dict, as {{ arguments }} gives, is not what was meant.
            takes_object = VALUE in of_object and f"{{'key': '{VALUE}'}}" not in of_object
            takes_text = json.dumps(_FUNCTION["arguments"]) in of_text
            if takes_object or takes_text or NAME in of_object:
                text = takes_text and (not takes_object or (as_text and of_text == of_object))
                whole = of_text if text else of_object
                typed = render(nest, False, text, blank) != whole and '"type"' not in whole
                return nest, nest and typed, text, blank
        return nested, False, as_text, ""

    @functools.cached_property
    def _needs_nested_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"name": NAME, "description": SAID, "parameters": parameters}
        flat, nested = (
            NAME in self.attempt(self.fit([QUESTION]), tools=[form])
            for form in (tool, {"type": "function", "function": tool})
        )
        return nested and not flat


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _call_as(call: dict[str, Any], nested: bool, typed: bool, as_text: bool) -> dict[str, Any]:
    function = dict(call.get("function", call))
    arguments = function["arguments"]
    if as_text and not isinstance(arguments, str):
        function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    elif not as_text and isinstance(arguments, str):
        try:
            function["arguments"] = json.loads(arguments)
        except ValueError as error:
            raise InputError(
                f"the arguments of the call to {function['name']!r} are not valid JSON ({error})"
            ) from None
    if "function" in call:
        outer = {key: value for key, value in call.items() if key != "function"}
        result = {**call, "function": function} if nested else {**outer, **function}
    elif nested:
        outer = {key: function.pop(key) for key in ("type", "id") if key in function}
        result = {**outer, "function": function}
    else:
        result = function
    return {"type": "function", **result} if typed else result
