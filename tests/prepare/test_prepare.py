import json

import datasets
import pyarrow as pa
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from scheduler_service.errors import InputError
from tests.data.files import load, targets_of, tokens_of, write_arrow
from tests.prepare.templates import CHATML, PROMPT, turns

CHAT = [
    {"role": "user", "content": "Say: Paris"},
    {"role": "assistant", "content": "Paris"},
    {"role": "user", "content": "assistant\nParis? 日本?"},
    {"role": "assistant", "content": "Oui, café 日本"},
]
# Drops the reasoning of earlier turns, and gives the last turn an empty one if it has none.
REASONING = turns(
    "<|start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<|end|>{{ '\\n' }}",
    PROMPT + "{% if add_generation_prompt and thinking is false %}<think></think>{% endif %}",
)
TOOLS = "{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}" + turns(
    "<|start|>{{ m.role + '\\n' + m.content }}"
    "{% if 'tool_calls' in m %}call {{ m.tool_calls[0].name }}{% endif %}<|end|>"
)


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (CHATML, "Paris<|end|>Oui, café 日本<|end|>"),
        (REASONING, "Paris<|end|><think></think>Oui, café 日本<|end|>"),
        (
            turns("<|start|>{{ m.role + '\\n' + m.content }}<|end|>", ""),  # no prompt at all
            "Paris<|end|>Oui, café 日本<|end|>",
        ),
        (
            turns(  # closes the whole chat as well
                "<|start|>{{ m.role + '\\n' + m.content }}<|end|>",
                PROMPT + "{% if not add_generation_prompt %}<|eos|>{% endif %}",
            ),
            "Paris<|end|>Oui, café 日本<|end|>",
        ),
        (
            turns(  # moves the system prompt to the last question
                "{% if m.role == 'user' %}[INST]{{ 'Be kind. ' if loop.revindex <= 2 }}"
                "{{ m.content }}[/INST]{% else %} {{ m.content | trim }}<|eos|>{% endif %}",
                "",
            ),
            " Paris<|eos|> Oui, café 日本<|eos|>",
        ),
        (
            turns(  # no special tokens
                "{{ m.role }}: {{ m.content + '\\n' }}",
                "{% if add_generation_prompt %}assistant:{% endif %}",
            ),
            " Paris\n Oui, café 日本\n",
        ),
        (
            turns(
                "<|start|>{% if m.role == 'assistant' %}"
                "{% generation %}{{ m.content }}{% endgeneration %}"
                "{% else %}{{ m.content }}{% endif %}<|end|>"
            ),
            "Paris<|end|>Oui, café 日本<|end|>",  # the markers leave out where to stop
        ),
    ],
)
def test_only_assistant_turns_are_targets(prepare, tokenizer, template, trained):
    dataset = prepare([{"messages": CHAT}], template=template)
    expected = tokenizer.apply_chat_template(CHAT, chat_template=template, return_dict=False)
    assert tokens_of(dataset) == [expected]
    assert tokenizer.decode(targets_of(dataset)[0]) == trained


def test_template_arguments_come_from_the_flag_and_from_each_row(prepare, tokenizer):
    thought = [*CHAT[:1], {"role": "assistant", "content": "<think>hm</think>Paris"}]
    rows = [
        {"messages": CHAT[:2]},
        {"messages": CHAT[:2], "chat_template_kwargs": {"thinking": True}},
        {"messages": thought + thought, "chat_template_kwargs": {"thinking": True}},
    ]
    dataset = prepare(rows, "--chat-template-kwargs", '{"thinking": false}', template=REASONING)
    assert list(map(tokenizer.decode, targets_of(dataset))) == [
        "Paris<|end|>",
        "<think></think>Paris<|end|>",
        "Paris<|end|><think>hm</think>Paris<|end|>",
    ]


@pytest.mark.parametrize("writer", ["to_json", "to_parquet", "save_to_disk"])
def test_tool_calls_are_targets_in_every_input_format(prepare, tokenizer, tmp_path, writer):
    chat = [
        CHAT[0],
        {"role": "assistant", "content": None, "tool_calls": [{"name": "map"}]},
        {"role": "tool", "content": "Paris"},
        CHAT[1],
    ]
    table = pa.Table.from_pylist([{"messages": chat, "tools": json.dumps([{"name": "map"}])}])
    getattr(datasets.Dataset(table), writer)(tmp_path / "input")
    dataset = prepare(tmp_path / "input", template=TOOLS)
    assert tokenizer.decode(tokens_of(dataset)[0]).startswith("[map]<|start|>user")
    assert tokenizer.decode(targets_of(dataset)[0]) == "call map<|end|>Paris<|end|>"


def test_texts_end_with_one_eos_and_are_never_cut(prepare, tokenizer, capsys):
    texts = ["日本 " * 50, None, "Paris<|eos|>", ""]
    dataset = prepare([{"text": text} for text in texts])
    assert list(map(tokenizer.decode, targets_of(dataset))) == [texts[0] + "<|eos|>", texts[2]]
    assert dataset.locate(1) == "out.arrow, row 2"
    assert "empty or null rows, which training skips: 2" in capsys.readouterr().out
    dataset = prepare([{"body": "Paris"}], "--column", "body", "--no-eos", "--overwrite")
    assert tokenizer.decode(tokens_of(dataset)[0]) == "Paris"


@pytest.mark.parametrize("added", ["$A", "<|start|> $A", "<|start|> $A <|eos|>"])
def test_a_text_has_one_bos_and_one_eos(marked, tokenizer_folder, tmp_path, added):
    own = AutoTokenizer.from_pretrained(tokenizer_folder, bos_token="<|start|>")
    specials = [(token, own.convert_tokens_to_ids(token)) for token in ("<|start|>", "<|eos|>")]
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        added, special_tokens=specials
    )
    own.save_pretrained(tmp_path / "own")
    texts = ["<|start|>Paris<|eos|>", "<|start|>Paris", "<|start|>Paris<|eos|>\n"]
    rows = marked([{"text": text} for text in texts], tokenizer=tmp_path / "own")
    assert rows == ["«<|start|>Paris<|eos|>»"] * 2 + ["«<|start|>Paris<|eos|>\n»"]
    rows = [{"prompt": "<|start|>Say:", "completion": end} for end in (" Paris", " Paris<|eos|>")]
    assert marked(rows, tokenizer=tmp_path / "own") == ["<|start|>Say:« Paris<|eos|>»"] * 2


def test_the_output_format_is_pinned_and_a_newer_one_is_refused(prepare, tmp_path):
    prepare([{"messages": CHAT}])
    table = pa.ipc.open_stream(tmp_path / "out.arrow").read_all()
    assert table.schema.metadata[b"dyncp.prepared.version"] == b"1"
    assert dict(zip(table.schema.names, table.schema.types, strict=True)) == {
        "input_ids": pa.large_list(pa.int32()),
        "loss_mask": pa.large_list(pa.bool_()),
    }
    assert len(datasets.Dataset.from_file(str(tmp_path / "out.arrow"))) == 1
    newer = table.replace_schema_metadata({"dyncp.prepared.version": "3"})
    with pytest.raises(InputError, match=r"newer `dyncp prepare`.*upgrade dyncp"):
        load(write_arrow(tmp_path / "newer.arrow", newer))


@pytest.mark.parametrize(
    ("records", "template", "message"),
    [
        ([{"text": "a"}, {"body": "b"}], None, "line 2: it has no 'text'"),
        ([{"text": "a", "messages": CHAT}], None, "both messages and text"),
        ([{"text": 5}], None, "line 1: 'text' is 5"),
        ([{"text": "caf\udce9"}], None, "after 'caf' is not valid Unicode"),
        ([{"text": ""}], None, "no usable rows"),
        ([{"messages": [{"who": "gpt", "says": "a"}]}], None, "line 1: .* is not a message"),
        ([{"messages": [{"role": "asistant", "content": "a"}]}], None, "write 'assistant'"),
        ([{"messages": CHAT[:1]}], None, "no chat has an assistant turn"),
        ([{"messages": CHAT, "chat_template_kwargs": {"truncation": 1}}], None, "'truncation'"),
        ([{"messages": CHAT}], "{{ raise_exception('no way') }}", "line 1: .*no way"),
        ([{"messages": CHAT}], turns("{{ m.content * 2 }}", ""), "limits of message 1"),
    ],
)
def test_bad_input_is_named_and_leaves_no_output(prepare, tmp_path, records, template, message):
    with pytest.raises(InputError, match=message):
        prepare(records, template=template)
    assert not list(tmp_path.glob("*out.arrow*"))


def test_an_existing_output_survives_unless_it_is_to_be_replaced(prepare, tmp_path):
    before = tokens_of(prepare([{"text": "Paris"}]))
    with pytest.raises(InputError, match="pass --overwrite"):
        prepare([{"text": "Oui"}])
    with pytest.raises(InputError, match="line 2"):
        prepare([{"text": "Oui"}, {}], "--overwrite")
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        prepare([{"text": "Oui"}], "--overwrite", tokenizer=tmp_path)
    assert tokens_of(load(tmp_path / "out.arrow")) == before


@pytest.mark.slow
def test_masks_for_a_real_template_equal_those_of_the_same_template_with_markers(prepare):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    real = AutoTokenizer.from_pretrained(name)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    assert turn in real.chat_template and "generation %}" not in real.chat_template
    marked = real.chat_template.replace(
        turn,
        "{% if message['role'] == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
        "{{ message['content'] + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}"
        "{% else %}" + turn + "{% endif %}",
    )
    code = {"role": "assistant", "content": "def f():\n    return '🙂'  \n"}
    chats = [CHAT, [{"role": "system", "content": "Paris"}, *CHAT[:1], code, CHAT[2]]]
    dataset = prepare([{"messages": chat} for chat in chats], tokenizer=name)
    for row, chat in enumerate(chats):
        expected = real.apply_chat_template(
            chat, chat_template=marked, return_assistant_tokens_mask=True
        )
        tokens, mask = dataset.read(row)
        assert tokens.tolist() == real.apply_chat_template(chat, return_dict=False)
        assert mask.tolist() == expected["assistant_masks"]
