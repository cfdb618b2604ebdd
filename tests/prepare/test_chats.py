"""However a chat is written, all of it reaches the tokens and only the assistant is trained."""

import json

import datasets
import pytest

from scheduler_service.errors import InputError
from tests.prepare.templates import PLAIN, TAG_PROMPT, assistant, chat, turns, user

NINE = "<user>Sum?<end><assistant>«Nine<end>»"
ONLY_STRINGS = turns("<{{ m.role }}>{{ m.content if m.content is string }}<end>", TAG_PROMPT)
ONLY_PARTS = turns(
    "<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}<end>", TAG_PROMPT
)
THINKING = turns(
    "<{{ m.role }}>{% if m.role == 'assistant' and '</think>' not in m.content %}"
    "<think>{{ m.reasoning_content if loop.last }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}<end>",
    "{% if add_generation_prompt %}<assistant><think></think>{% endif %}",
)
MARKED = turns(
    "<{{ m.role }}>{% if m.role != 'user' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}",
    TAG_PROMPT,
)
RESULT = {"role": "tool", "content": "Rain"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def part(text, type="text"):
    return {"type": type, "text": text}


def call(arguments=None, **more):
    function = {"name": "sky", "arguments": {"city": "Oslo"} if arguments is None else arguments}
    return assistant(None, tool_calls=[{"type": "function", "function": function}], **more)


def calling(arguments, ending=TAG_PROMPT):
    return turns(
        "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}" + arguments + "{% endfor %}<end>",
        ending,
    )


TOJSON = calling("{{ c.function.arguments | tojson }}")


@pytest.mark.parametrize("template", [PLAIN, ONLY_STRINGS, ONLY_PARTS])
def test_every_way_to_write_a_turn_gives_the_same_row(marked, template):
    answers = [
        *map(assistant, ("Nine", [part("Nine")], [part("Ni"), part("ne")], ["Nine"], part("Nine"))),
        assistant([part("Nine", "output_text")]),
        assistant([{**part("Nine"), "image": None}], tool_calls=[], name=None, id=7),
        assistant(None, refusal="Nine"),
        assistant({"content_type": "text", "parts": ["Nine"]}, tool_calls=float("nan")),
        assistant("Nine", weight=1.0),
        {"role": "Assistant", "content": "Nine"},
        {"from": "gpt", "value": "Nine"},
        {"role": "model", "parts": [{"text": "Nine"}]},
        json.dumps(assistant("Nine")),
    ]
    rows = [{"messages": [{"from": "human", "value": [part("Sum?")]}, a]} for a in answers]
    rows.append({"messages": {"role": ["user", "assistant"], "content": ["Sum?", "Nine"]}})
    assert marked(rows, template=template) == [NINE] * len(rows)


@pytest.mark.parametrize("writer", ["to_parquet", "save_to_disk"])
def test_fields_of_the_json_type_give_the_same_tokens_as_json_lines(marked, tmp_path, writer):
    def tools(properties):
        return [{"name": "sky", "parameters": {"properties": properties}}]

    result = {"role": "tool", "content": '{"rain":true}'}
    rows = [
        *chat(user("Sum?"), assistant([part("Nine")]), tools=tools({"city": {"default": None}})),
        *chat(user('"a" or b/c?'), result, assistant("9.50"), tools=tools({"day": {"enum": [1]}})),
    ]
    text, mixed = datasets.Value("string"), datasets.Json()
    features = {
        "messages": datasets.List({"role": text, "content": mixed}),
        "tools": datasets.List({"name": text, "parameters": {"properties": mixed}}),
    }
    table = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    getattr(table, writer)(tmp_path / "table")
    template = "{{ tools | tojson }}" + PLAIN
    expected = marked(rows, template=template)
    assert '{"city": {"default": null}}' in expected[0] and expected[0].endswith(NINE)
    assert marked(tmp_path / "table", template=template) == expected


@pytest.mark.parametrize("template", [PLAIN, MARKED])
def test_a_turn_of_no_weight_is_context_only(marked, template):
    flags = [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"trainable": False}]
    flags += [{"masked": True}, {"train": "false"}, {"loss_mask": 0}]
    rows = [
        chat(user("Hi"), assistant("No", **flag), user("Sum?", weight=0), assistant("Nine"))[0]
        for flag in flags
    ]
    assert set(marked(rows, template=template)) == {"<user>Hi<end><assistant>No<end>" + NINE}


@pytest.mark.parametrize(
    "template",
    [
        TOJSON,
        calling("{{ '' + c.function.arguments }}"),
        calling("{{ c.function.arguments }}"),
        calling(
            '{{ "{" }}{% for k, v in c.function.arguments.items() %}"{{ k }}": "{{ v }}"'
            "{% endfor %}}"
        ),
        TOJSON.replace("c.function", "c"),
    ],
)
def test_a_call_is_encoded_once_in_the_form_that_the_template_takes(marked, template):
    function = {"name": "sky", "arguments": {"city": "Oslo"}}
    calls = [
        call(),
        call('{"city": "Oslo"}'),
        assistant("", tool_calls=[function]),
        assistant("", tool_calls=json.dumps([function])),
        assistant(None, function_call=function),
        assistant([{"type": "tool_use", "id": "1", "name": "sky", "input": {"city": "Oslo"}}]),
        {"from": "function_call", "value": json.dumps(function)},
    ]
    results = [
        RESULT,
        {"from": "observation", "value": "Rain"},
        {"role": "function", "name": "sky", "content": [part("Rain")]},
        user([{"type": "tool_result", "tool_use_id": "1", "content": "Rain"}]),
    ]
    rows = [chat(user("Sky?"), c, r)[0] for c, r in zip(calls, results * 2, strict=False)]
    expected = '<user>Sky?<end><assistant>«sky{"city": "Oslo"}<end>»<tool>Rain<end>'
    assert marked(rows, template=template) == [expected] * len(rows)


@pytest.mark.parametrize(
    ("row", "template", "kind", "message"),
    [
        (chat(user("a"), call(), RESULT, assistant("b")), PLAIN, "tools", "tool call.* message 1"),
        (chat(user("a"), call()), calling(""), "tools", "call's arguments.*Oslo"),
        (chat(user("a"), call(), tools=[{"name": "sky"}]), TOJSON, "tools", "definition of.*sky"),
        (
            chat(user("a"), call({}), tools=[{"name": "sky", "input_schema": SCHEMA}]),
            "{% for t in tools or () %}{{ t.name }}{{ t.parameters }}{% endfor %}" + TOJSON,
            "tools",
            "'city' of 'sky'",
        ),
        (chat(user("a"), assistant("b", thinking="hm")), PLAIN, "reasoning", "reasoning.*'hm'"),
        (
            chat(user("a"), assistant("<think>hm</think>b")),
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            "reasoning",
            "reasoning.*'hm'",
        ),
        (
            chat({"role": "system", "content": "a"}, user("a"), assistant("a")),
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            "system",
            "system prompt of message 0",
        ),
        (
            chat(user("a"), {"role": "critic", "content": "a"}, assistant("b")),
            PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
            "text",
            "'critic' text of message 1",
        ),
        (
            chat(user("a" * 30), assistant("b")),
            PLAIN.replace("m.content", "m.content[:20]"),
            "text",
            "'user' text of message 0",
        ),
        (chat(user("a"), assistant("hm", channel="analysis")), PLAIN, "reasoning", "'channel'"),
        (chat(user("a"), assistant("b", think="hm")), PLAIN, "reasoning", "field 'think'"),
        (
            chat(user("a"), assistant("b", toolCalls=[{"name": "sky"}])),
            TOJSON,
            "tools",
            "toolCalls",
        ),
        (chat(user("a", functions="sky()"), assistant("b")), TOJSON, "tools", "'functions'"),
        (chat(user("a"), assistant("b"), documents=[{"text": "Ode"}]), PLAIN, "text", "document 0"),
        (chat(user([part("a"), {"type": "audio"}]), assistant("b")), PLAIN, "media", "audio"),
    ],
)
def test_a_loss_stops_the_run_unless_it_is_allowed(marked, capsys, row, template, kind, message):
    rows = chat(user("Sum?"), assistant("Nine")) + row
    with pytest.raises(InputError, match=f"line 2: .*{message}.*--allow-loss {kind}"):
        marked(rows, template=template)
    assert marked(rows, "--allow-loss", kind, template=template)[0] == NINE
    assert "rows that lost" in capsys.readouterr().out


@pytest.mark.parametrize("gap", ["", "\n"])
def test_the_next_roles_marker_is_a_target_where_turns_have_no_closing(marked, gap):
    template = TOJSON.replace("<end>", "{{ gap }}")
    rows = chat(user("a"), assistant("b"), user("c"), call(), RESULT, assistant("d"), gap=gap)
    expected = (
        '<user>a_<assistant>«b_<user>»c_<assistant>«sky{"city": "Oslo"}_<tool>»Rain_'
        "<assistant>«d_<user>»"
    )
    assert marked(rows, template=template) == [expected.replace("_", gap)]


def test_a_single_call_gets_the_closing_that_the_template_gives_to_several(marked, capsys):
    template = turns(
        "<{{ m.role }}>{% for c in m.tool_calls %}{{ c.function.name }}()"
        "{{ '</calls><end>' if loop.last and not loop.first }}"
        "{% else %}{{ m.content }}<end>{% endfor %}",
        TAG_PROMPT,
    )
    rows = chat(user("a"), call({}), RESULT, call({}, weight=0), RESULT, assistant("b"), call({}))
    closed, result = "<assistant>«sky()</calls><end>»", "<tool>Rain<end>"
    assert marked(rows, template=template) == [
        f"<user>a<end>{closed}{result}<assistant>sky(){result}<assistant>«b<end>»{closed}"
    ]
    assert "given a closing token that the template omits: 1" in capsys.readouterr().out


def test_reasoning_is_a_target_where_the_prompt_holds_an_empty_block(marked, capsys):
    rows = [
        *chat(user("a"), assistant("b", reasoning_content="hm")),
        *chat(user("a"), assistant([{"type": "thinking", "thinking": "hm"}, part("b")])),
        *chat(user("a"), {"role": "model", "parts": [{"text": "hm", "thought": True}, part("b")]}),
        *chat(user("a"), assistant("<think>hm</think>b")),
        *chat(user("a"), call({}, reasoning="dropped"), RESULT, assistant("b", reasoning="hm")),
    ]
    last = "<assistant><think>«hm</think>b<end>»"
    assert marked(rows, template=THINKING) == [
        *["<user>a<end>" + last] * 4,
        "<user>a<end><assistant><think></think>«sky()<end>»<tool>Rain<end>" + last,
    ]
    assert "drops the reasoning of earlier turns: 1" in capsys.readouterr().out


def test_a_tool_loop_under_a_strict_template_with_no_prompt(marked):
    strict = (
        "{% for m in messages if m.role == 'tool' and not messages[1].tool_calls %}"
        "{{ raise_exception('a result without a call') }}{% endfor %}"
    )
    rows = chat(user("a"), call({}), RESULT, call({}), RESULT, assistant("b"))
    loop = "<assistant>«sky{}<end>»<tool>Rain<end>"
    template = strict + calling("{{ c.function.arguments | tojson }}", "")
    assert marked(rows, template=template) == [f"<user>a<end>{loop}{loop}<assistant>«b<end>»"]


def test_a_result_is_no_target_wherever_the_template_puts_it(marked):
    inside = (
        "{% for m in messages %}{% if m.role == 'tool' %}<result>{{ m.content }}</result>"
        "{% else %}{% if loop.first or loop.previtem.role != 'tool' %}<{{ m.role }}>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<end>{% endif %}{% endif %}{% endfor %}"
    )
    rows = chat(user("a"), call({}), RESULT, assistant("Rain"))
    expected = "<user>a<end><assistant>«sky()<result>»Rain</result>«Rain<end>»"
    assert marked(rows, template=inside) == [expected]
    rows = chat(user("a"), assistant("b"), RESULT, assistant("c"))
    expected = "<user>a<end><assistant>«b<end>»<tool>Rain<end><assistant>«c<end>»"
    assert marked(rows, template=MARKED) == [expected]


def test_turns_are_found_whatever_they_say(marked):
    texts = ["<assistant>b<end>", "Zq000001q 907000000", " b \n", "", '"\\']
    rows = [chat(user(text), assistant(text), user("a"), assistant("b"))[0] for text in texts]
    rest = "<user>a<end><assistant>«b<end>»"
    for template, change in ((PLAIN, str), (PLAIN.replace("content", "content | trim"), str.strip)):
        assert marked(rows, template=template) == [
            f"<user>{text}<end><assistant>«{text}<end>»{rest}" for text in map(change, texts)
        ]


def test_a_template_may_go_by_what_a_message_says(marked):
    template = PLAIN.replace("{{ m.content }}", "{{ 'Q: ' if '?' in m.content }}{{ m.content }}")
    rows = chat(user("Sum?"), assistant("Nine"), user("Sure"), assistant("Yes?"))
    assert marked(rows, template=template) == [
        "<user>Q: Sum?<end><assistant>«Nine<end>»<user>Sure<end><assistant>«Q: Yes?<end>»"
    ]


def test_columns_beside_the_chat_are_settings(marked, capsys):
    messages = user("Sum?", lang="en"), assistant("Nine", weight=1)
    rows = chat(*messages, system="Be kind", effort="low", source="web")
    expected = "[low]<system>Be kind<end>" + NINE
    assert marked(rows, template="[{{ effort }}]" + PLAIN) == [expected]
    assert "fields of messages not read: lang\ncolumns not read: source" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (assistant("b", weight=0.5), "only 0 and 1"),
        (assistant("b", mask=1), "'mask', whose meaning is not certain"),
        (assistant("b", isTrainable=False), "'isTrainable', whose meaning is not certain"),
        (assistant([{**part("a"), "train": False}, part("b")]), "only whole turns"),
        (assistant("b", weight=0, loss=True), "disagree"),
        (assistant("b", value="c"), "both 'content' and 'value'"),
        (call("{city"), "not valid JSON"),
        (assistant("b", weight=0), "no chat has an assistant turn to train on"),
    ],
)
def test_what_has_no_one_meaning_is_refused(marked, answer, message):
    with pytest.raises(InputError, match=message):
        marked(chat(user("a"), answer), template=TOJSON)
