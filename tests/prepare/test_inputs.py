"""The layouts and files that people have."""

import gzip
import itertools
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scheduler_service.cli import main
from scheduler_service.errors import InputError
from scheduler_service.prepare import records
from tests.data.files import load, tokens_of
from tests.prepare.conftest import mark
from tests.prepare.templates import PLAIN, assistant, chat, user

NINE = "<user>Sum?<end><assistant>«Nine<end>»"
NAN = float("nan")
EARLIER = "<user>Hi<end><assistant>Yes<end>"
HISTORY = [user("Hi"), assistant("Yes"), user("Sum?")]
SHARE_GPT = [{"from": "human", "value": "Sum?"}, {"from": "gpt", "value": "Nine"}]


def table_of(path):
    return pa.ipc.open_stream(path).read_all()


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"conversations": SHARE_GPT}, "", NINE),
        ({"conversations": json.dumps(SHARE_GPT)}, "", NINE),
        ({"instruction": "Sum?", "input": "", "output": "Nine"}, "", NINE),
        (
            {"instruction": "Sum?", "input": "4+5", "output": 9},
            "",
            NINE.replace("?", "?\n\n4+5").replace("Nine", "9"),
        ),
        (
            {"instruction": "Sum?", "output": "Nine", "system": "Add", "history": [["Hi", "Yes"]]},
            "",
            "<system>Add<end>" + EARLIER + NINE,
        ),
        ({"question": "Sum?", "answer": "Nine"}, "", NINE),
        ({"instruction": "Sum?", "input": NAN, "system": NAN, "output": "Nine"}, "", NINE),
        ({"prompt": "Sum?", "completion": " Nine"}, "", "Sum?« Nine<|eos|>»"),
        ({"prompt": "Sum?", "completion": " Nine"}, "--no-eos", "Sum?« Nine»"),
        ({"prompt": "Sum?", "completion": "Nine"}, "--as-chat", NINE),
        ({"prompt": HISTORY, "completion": [assistant("Nine")]}, "", EARLIER + NINE),
        ({"prompt": HISTORY, "completion": "Nine"}, "", EARLIER + NINE),
        ({"q": "Sum?", "a": "Nine"}, "--prompt-column q --column a --as-chat", NINE),
        ({"prompt": "Sum?", "messages": SHARE_GPT}, "", NINE),
        (
            {"question": "Sum?", "context": "4+5", "answer": "Nine"},
            "",
            NINE.replace("?", "?\n\n4+5"),
        ),
        ({"prompt": "Sum?", "completion": SHARE_GPT}, "", NINE),
        ({"prompt": HISTORY, "completion": [*HISTORY, assistant("Nine")]}, "", EARLIER + NINE),
        ({"prompt": json.dumps(SHARE_GPT[:1]), "completion": json.dumps(SHARE_GPT[1:])}, "", NINE),
        ({"dialog": json.dumps(SHARE_GPT)}, "--column dialog", NINE),
        ({"messages": SHARE_GPT, "label": False, "weight": 0}, "--keep label,weight", NINE),
        ({"messages": SHARE_GPT, "loss": 0.7, "ignore": False}, "", NINE),
    ],
)
def test_prompts_are_masked_in_every_layout(marked, tmp_path, row, flags, expected):
    assert marked([row], *flags.split(), template=PLAIN) == [expected]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert marked(tmp_path / "rows.parquet", *flags.split(), template=PLAIN) == [expected]


@pytest.mark.parametrize(
    ("prompt", "side", "expected"),
    [
        ({"prompt": "Sum?"}, " {}".format, "Sum?« Nine<|eos|>»"),
        ({}, "Sum? {}".format, "Sum?« Nine<|eos|>»"),
        ({"prompt": "Sum?"}, "Sum? {}".format, "Sum?« Nine<|eos|>»"),
        ({"prompt": "Sum?\n"}, "Sum? {}".format, "Sum?« Nine<|eos|>»"),
        ({"prompt": "N"}, str, "N«Nine<|eos|>»"),
        ({"question": "Sum?"}, str, NINE),
        ({"prompt": HISTORY}, lambda word: [assistant(word)], EARLIER + NINE),
        ({}, lambda word: [*HISTORY, assistant(word)], EARLIER + NINE),
        ({"prompt": "Sum?"}, lambda word: [user("Sum?"), assistant(word)], NINE),
        ({"prompt": "Sum?\n"}, lambda word: json.dumps([user("Sum?"), assistant(word)]), NINE),
        ({"conversations": SHARE_GPT[:1]}, lambda word: {"from": "gpt", "value": word}, NINE),
    ],
)
def test_a_pair_is_one_row_with_both_answers(run, tokenizer, prompt, side, expected):
    output = run([{**prompt, "chosen": side("Nine"), "rejected": side("Nil")}], template=PLAIN)
    (row,) = table_of(output).to_pylist()
    assert len(row) == 4 and len(load(output)) == 2
    for name, word in (("chosen", "Nine"), ("rejected", "Nil")):
        found = mark(tokenizer, row[f"{name}_input_ids"], row[f"{name}_loss_mask"])
        assert found == expected.replace("Nine", word)


@pytest.mark.parametrize("as_chat", [False, True])
def test_both_sides_of_a_pair_are_scored_after_trls_prompt(run, tokenizer, as_chat):
    # Here " Paris" is one token, and " 7" two.
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    texts = itertools.product(["Say: ", "Say:  ", "Say: Par"], *[["Paris", "7", "is", " "]] * 2)
    rows = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts]
    output = run(rows, *["--as-chat"] * as_chat, template=template)
    for given, row in zip(rows, table_of(output).to_pylist(), strict=True):
        text = f"user: {given['prompt']}<|end|>assistant: " if as_chat else given["prompt"]
        sides = [row[f"{side}_input_ids"] for side in ("chosen", "rejected")]
        size = len(os.path.commonprefix([tokenizer.encode(text), *sides]))  # noqa: RUF071
        for side, ids in zip(("chosen", "rejected"), sides, strict=True):
            assert row[f"{side}_loss_mask"] == [False] * size + [True] * (len(ids) - size), given


def test_an_empty_answer_leaves_the_other_sides_prompt_untrained(marked):
    row = {"prompt": "Sum?", "chosen": " Nine", "rejected": ""}
    assert marked([row], "--no-eos") == ["Sum?« Nine»", "Sum?"]


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"prompt": "Sum?", "chosen": "Sum? 9", "rejected": "Sum? 0"}, "was not added again"),
        ({"prompt": "Sum?", "chosen": "Sum? 9", "rejected": " 0"}, "a copy of the prompt"),
        ({"prompt": "Sum?", "completion": "Sum? 9"}, "a copy of the prompt"),
        ({"question": "Sum?", "chosen": "Sum? 9", "rejected": "Sum? 0"}, "a copy of the prompt"),
        ({"chosen": [user("a"), assistant("9")], "rejected": SHARE_GPT}, "differ before their"),
    ],
)
def test_a_repeated_or_unequal_prompt_is_counted(run, capsys, row, notice):
    run([row], template=PLAIN)
    assert re.search(f"{notice}.*: 1$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "a", "output": "b", "text": "ab"}, "--column text .* --column output"),
        ({"prompt": "a", "completion": "b", "label": False}, "an answer to avoid"),
        ({"prompt": "a", "completion": "b", "label": 0}, "an answer to avoid"),
        ({"instruction": "a", "output": NAN}, "'output' is null"),
        ({"messages": [user("a"), assistant(NAN)]}, "is not a message"),
        ({"prompt": "a", "completion": None}, "'completion' is null"),
        ({"prompt": "a", "completion": "b", "response": "c"}, "both completion and response"),
        ({"messages": SHARE_GPT, "label": False}, "an answer to avoid"),
        ({"messages": SHARE_GPT, "loss_mask": [0, 0]}, "'loss_mask' may say what is not to be"),
        ({"instruction": "a", "question": "b", "answer": "c"}, "both question and instruction"),
        ({"prompt": "Q: Sum?", "completion": SHARE_GPT}, "a question of its own"),
        (user("a"), "is one message"),
        ({"\x1b[2J": "a"}, r"only \\x1b\[2J"),
    ],
)
def test_a_row_with_no_one_reading_is_refused(run, row, message):
    with pytest.raises(InputError, match=message):
        run([row])


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"question": "Sum?", "reasoning_content": "4+5", "answer": "Nine"}, "reasoning"),
        ({"instruction": "Sum?", "cot": "4+5", "output": "Nine"}, "reasoning"),
        ({"system": "4+5", "prompt": "Sum?", "completion": "Nine"}, "system"),
        ({"question": "Sum?", "choices": ["4+5"], "answer": "Nine"}, "text"),
        ({"prompt": "Sum?", "context": "4+5", "response": "Nine"}, "text"),
    ],
)
def test_a_column_that_belongs_with_the_answer_is_not_lost_unasked(marked, tmp_path, row, kind):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    for source in ([row], tmp_path / "rows.parquet"):
        with pytest.raises(InputError, match=f"--allow-loss {kind}"):
            marked(source)
    assert "4+5" not in marked([row], "--allow-loss", kind)[0]
    repeated = json.loads(json.dumps(row).replace("Nine", "4+5, so nine"))
    assert "4+5, so nine" in marked([repeated])[0]


def test_json_is_read_however_it_is_laid_out(marked, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 200)  # so that rows straddle blocks
    rows = chat(user("Sum?"), assistant("Nine"), note='}] \\ "[') * 9
    for name, text in {
        "array.json": json.dumps(rows),
        "array.jsonl": json.dumps(rows, indent=2).replace("\n", "\r\n"),
        "array.txt": json.dumps(rows, indent=0),
        "indented.json": "\n".join(json.dumps(row, indent=1) for row in rows),
        "lists.jsonl": "\n".join(json.dumps(row["messages"]) for row in rows),
    }.items():
        (tmp_path / name).write_text(text, "utf-8-sig")
        assert marked(tmp_path / name, template=PLAIN) == [NINE] * 9, name
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode("utf-16")))
    assert marked(tmp_path / "a.json.gz", template=PLAIN) == [NINE] * 9
    for end in (-1, -9):
        (tmp_path / "cut.json").write_text(json.dumps(rows)[:end])
        with pytest.raises(InputError, match=r"cut\.json, line 1: .*cut short"):
            marked(tmp_path / "cut.json", "--skip-bad-rows")


@pytest.mark.parametrize(
    ("unit", "texts"),
    [
        ("file", ["[1] a\n b\n\nc\n", "d"]),
        ("paragraph", ["[1] a\n b", "c", "d"]),
        ("line", ["[1] a", " b", "c", "d"]),
    ],
)
def test_plain_text(marked, tmp_path, capsys, unit, texts):
    (tmp_path / "books").mkdir()
    (tmp_path / "books/2.txt").write_bytes(b"[1] a\r\n b\r\n\r\nc\r\n")
    (tmp_path / "books/10.md.gz").write_bytes(gzip.compress(b"d"))
    for name in ("README.md", "11.html"):
        (tmp_path / "books" / name).write_text("e")
    assert marked(tmp_path / "books", "--text-rows", unit) == [f"«{t}<|eos|>»" for t in texts]
    assert re.search(r"passed over 11\.html .*, README\.md", capsys.readouterr().err)


def test_several_inputs_keep_their_order_and_the_columns_asked_for(run, prepare, tmp_path):
    pq.write_table(pa.table({"text": ["b"], "id": [2], "labels": ["x"]}), tmp_path / "b.parquet")
    first = chat(user("a"), assistant("b"), id=1, labels={"by": "model"})
    output = run(first, tmp_path / "b.parquet", "--keep", "id,labels")
    kept = table_of(output).select(["id", "labels"]).to_pydict()
    assert kept == {"id": [1, 2], "labels": ['{"by": "model"}', "x"]}
    plain = prepare(first, tmp_path / "b.parquet", output="plain.arrow")
    assert tokens_of(load(output)) == tokens_of(plain)
    with pytest.raises(InputError, match="no 'uid' to keep"):
        run(first, "--keep", "uid", "--overwrite")
    with pytest.raises(InputError, match="among the inputs 2 times"):
        run(tmp_path / "b.parquet", tmp_path / "b.parquet", "--overwrite")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"body": 1}\n7\n{"text": "c"}\n'),
        ("a.json", '[{"text": "a"},\n\n{"text": b},\n{"body": 1},\n7,\n{"text": "c"}]'),
    ],
)
def test_a_bad_line_is_named_or_skipped_and_counted(marked, tmp_path, capsys, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}, line 3.*: not valid JSON.*--skip-bad-rows"):
        marked(tmp_path / name)
    assert marked(tmp_path / name, "--skip-bad-rows") == ["«a<|eos|>»", "«c<|eos|>»"]
    printed = capsys.readouterr()
    assert "bad rows, which were skipped: 3" in printed.out
    assert all(f"{name}, line {line}" in printed.err for line in (3, 4, 5))


def test_show_marks_the_targets_and_the_summary_counts_them(
    run, tokenizer_folder, tmp_path, capsys
):
    rows = chat(user("\x1b[2J[b]"), assistant("b")) + chat(user("a")) + chat(user("z"))
    masks = table_of(run(rows, "--show", "2", template=PLAIN))["loss_mask"].to_pylist()
    printed = capsys.readouterr().out
    assert "<user>\\x1b[2J[b]<end><assistant>⟦b<end>⟧\n" in printed
    assert "line 2" in printed and "line 3" not in printed
    assert f"3 rows, {sum(map(len, masks))} tokens, 2 of them targets" in printed
    assert "rows with no target: 2" in printed
    preview = [f"{tmp_path}/input.jsonl", f"--tokenizer={tokenizer_folder}", "--show=1"]
    assert main(["prepare", *preview]) == 0
    assert "⟦b<|end|>⟧" in capsys.readouterr().out


def test_empty_files_are_not_passed_over_in_silence(run, tmp_path, capsys):
    (empty := tmp_path / "empty.jsonl").touch()
    run([{"text": "a"}], empty)
    assert f"no rows in {empty}" in capsys.readouterr().out
    with pytest.raises(InputError, match="no usable rows"):
        run(empty, "--show=1", output="other.arrow")
    with pytest.raises(InputError, match=r"template\.jinja is empty"):
        run(chat(user("a"), assistant("b")), template="\n", output="other.arrow")
