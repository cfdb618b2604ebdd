"""Every chat template that TRL ships. Its marked training versions are the reference."""

import functools
import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from scheduler_service.prepare.chats.messages import read_chat
from scheduler_service.prepare.chats.rendering import ChatRenderer
from scheduler_service.prepare.chats.template import Template, TemplateFault

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
QUICK = ("gemma4", "glm4moe", "gptoss", "mistral_medium_3_5", "qwen3")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def user(text):
    return {"role": "user", "content": f"ask {text}"}


def assistant(text, **more):
    return {"role": "assistant", "content": text and f"say {text}", **more}


def calling(*cities, text="", **more):
    calls = [
        {
            "type": "function",
            "id": f"{city:0<9}",
            "function": {"name": "weather", "arguments": {"city": f"say {city}", "days": 3}},
        }
        for city in cities
    ]
    return assistant(text, tool_calls=calls, **more)


def result(city):
    call = {"name": "weather", "tool_call_id": f"{city:0<9}"}
    return {"role": "tool", **call, "content": f"got {city}"}


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
WEATHER = {"name": "weather", "description": "Forecasts", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
CHATS = {
    "one turn": [user("a"), assistant("b")],
    "system": [{"role": "system", "content": "ask nicely"}, user("a"), assistant("b")],
    "several": [
        user("a"),
        assistant('"b"\n c'),
        user("b"),
        assistant("d"),
        user("e"),
        assistant("f"),
    ],
    "user last": [user("a"), assistant("b"), user("c")],
    "reasoning": [
        *(user("a"), assistant("b", reasoning_content="muse b")),
        *(user("c"), assistant("d", reasoning_content="muse d")),
    ],
    "inline": [user("a"), {"role": "assistant", "content": "<think>\nmuse b\n</think>\n\nsay b"}],
    "call last": [user("a"), calling("Oslo")],
    "result last": [user("a"), calling("Oslo"), result("Oslo")],
    "tool": [user("a"), calling("Oslo"), result("Oslo"), assistant("b"), user("c"), assistant("d")],
    "two calls": [
        user("a"),
        calling("Oslo", "Rome"),
        result("Oslo"),
        result("Rome"),
        assistant("b"),
    ],
    "loop": [
        *(user("a"), calling("Oslo", reasoning_content="muse b"), result("Oslo")),
        *(calling("Rome", text="c"), result("Rome"), assistant("d", reasoning_content="muse d")),
    ],
}
THOUGHTFUL = ("one turn", "reasoning", "inline", "loop")
THOUGHT = r"muse .|</?think>|<\|channel>thought|<channel\|>"
CALLS_END = "<｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
SETTINGS = [{}, {"enable_thinking": False, "thinking": False}, {"enable_thinking": True}]


def cases(*names):
    return [
        pytest.param(
            name, marks=[] if name.removesuffix("_training") in QUICK else pytest.mark.slow
        )
        for name in names
    ]


@functools.cache
def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def without_markers(source):
    """Blocks that do nothing, so that white space is treated as before."""
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1with", source)
    return re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endwith", source)


def renderings(source, labels=CHATS, settings_tried=3):
    """Each chat that the template itself accepts."""
    for settings in SETTINGS[: settings_tried if "thinking" in source else 1]:
        template = Template(source, TOKENS | settings, TOKENS.values())
        renderer = ChatRenderer(template)
        for label in [name for name in labels if not settings or name in THOUGHTFUL]:
            chat = read_chat(CHATS[label], [])
            extras = {"tools": TOOLS} if any("tool_calls" in m for m in chat) else {}
            messages = template.fit(chat)
            try:
                template.render(messages, **extras)
            except TemplateFault:
                assert label != "one turn"
                continue
            yield (
                (label, settings),
                messages,
                TOKENS | settings | extras,
                renderer.render(chat, extras),
            )


def without_added_closing(rendered, text):
    """Takes out the one closing by which the rendering differs from the template's `text`."""
    if rendered.text == text:
        return rendered
    at, size = len(os.path.commonprefix([rendered.text, text])), len(rendered.text) - len(text)  # noqa: RUF071
    at = rendered.text.rindex("<", 0, at + 1)
    assert rendered.text[at : at + size] in (CALLS_END, "<turn|>\n")
    targets = [(a - size * (a > at), b - size * (b > at)) for a, b in rendered.targets]
    return replace(rendered, text=rendered.text[:at] + rendered.text[at + size :], targets=targets)


def characters(spans):
    return {at for start, end in spans for at in range(start, end)}


def picked(text, spans):
    return [text[start:end].strip() for start, end in spans]


@pytest.mark.parametrize("name", cases(*(n for n in NAMES if not n.endswith("_training"))))
def test_no_template_is_refused_and_only_the_assistant_is_trained(name):
    for case, _, _, rendered in renderings(source_of(name)):
        trained = "|".join(picked(rendered.text, rendered.targets))
        assert not re.search(r"\b(ask|got) [a-z]\b|ask nicely|got [OR]|Forecasts", trained), case
        for word in (r"\bsay [a-f\"OR]", r"\bmuse [bd]"):
            assert re.findall(word, trained) == re.findall(word, rendered.text), case
        assert "not closed" not in rendered.notes, case
        if case[0] in ("one turn", "several", "user last"):
            assert not rendered.lost, case


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3_v3_training"])
def test_a_single_call_is_closed_as_several_are(name):
    labels = ["call last", "result last", "tool", "two calls", "loop"]
    for case, _, _, rendered in renderings(source_of(name), labels, 1):
        calls = [turn for turn in picked(rendered.text, rendered.targets) if "weather" in turn]
        assert calls and all(turn.endswith(CALLS_END) for turn in calls), case
        assert rendered.text.count(CALLS_END) == len(calls), case


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3"])
def test_an_empty_question_is_no_part_of_the_turn_before_it(name):
    chat = [user("a"), assistant("b"), {"role": "user", "content": ""}, assistant("")]
    rendered = ChatRenderer(Template(source_of(name), TOKENS, TOKENS.values())).render(chat, {})
    turns = picked(rendered.text, rendered.targets)
    assert len(turns) == 2 and "user" not in "".join(turns)


@pytest.mark.parametrize("name", QUICK)
def test_tool_use_loses_nothing(name):
    labels = ["call last", "result last", "tool"]
    assert [found.lost for *_, found in renderings(source_of(name), labels, 1)] == [[]] * 3


@pytest.mark.parametrize("name", cases(*(n for n in NAMES if n.endswith("_training"))))
def test_targets_found_without_markers_are_what_the_markers_say(name):
    source = source_of(name)
    for case, messages, arguments, rendered in renderings(without_markers(source)):
        (text,), (marks,) = render_jinja_template(
            [messages], chat_template=source, return_assistant_tokens_mask=True, **arguments
        )
        rendered = without_added_closing(rendered, text)
        assert rendered.text == text, case
        ours, theirs = ("".join(picked(text, spans)) for spans in (rendered.targets, marks))
        # TRL leaves reasoning untrained where the prompt holds an empty block, and we do not.
        assert set(re.findall("muse .", ours)) == set(re.findall("muse .", text)), case
        ours, theirs = (re.sub(rf"{THOUGHT}|\s", "", trained) for trained in (ours, theirs))
        # Phi's chats end in an end-of-text token, after the one at which generation stops.
        assert ours == theirs.removesuffix("</s>" * name.startswith("phi")), case


@pytest.mark.parametrize("name", cases(*(n for n in NAMES if n.endswith("_training"))))
def test_sound_markers_are_followed_exactly(name):
    source = source_of(name)
    for case, messages, arguments, rendered in renderings(source, ["several", "tool"], 1):
        (text,), (marks,) = render_jinja_template(
            [messages], chat_template=source, return_assistant_tokens_mask=True, **arguments
        )
        rendered = without_added_closing(rendered, text)
        assert rendered.text == text, case
        assert characters(rendered.targets) == characters(marks), case
