import gzip
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from scheduler_service.errors import InputError
from tests.data.files import ROWS, load, targets_of, tokens_of

LINES = "".join(
    json.dumps({"note": "café", "input_ids": row}, ensure_ascii=False) + "\n" for row in ROWS
)
LENGTHS = [120, 4096, 7]

SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_text_as_people_save_it_reads_like_clean_text(tmp_path, save):
    assert tokens_of(load(saved(tmp_path, "d.jsonl", save(LINES)))) == ROWS
    for text in ("name,length\ncafé,120\nb,4096\nc,7\n", "120\n4096\n7\n"):
        dataset = load(saved(tmp_path, "d.csv", save(text)))
        assert (dataset.lengths.tolist(), dataset.skipped_rows) == (LENGTHS, 0)


@pytest.mark.parametrize(
    "text",
    [
        "length\n120\n4096\n7\n",
        "size\n120\n4096\n7\n",
        "120,4096,7\n",
        "120,\n4096,\n7,\n",
        "id;Seq Len\n1;120,0\n2;4096\n3;7\n",
        "sep=;\nid;length\n1;120\n;\n2;4096\n3;7\n",
        "id\tlength\n1\t120\n2\t 4096 \n3\t7\n",
        "id|length\n1|120\n2|4096\n3|7\n",
        "id length\n1  120\n2 4096\n3    7\n",
        '"text","length"\n"a, b","120"\n"two\n5,5\nlines",4096\n"",7\n',
        'Sequence length report\n""\nlength\n120\n4096\n7\n',
        "# exported today\n1.200000000000000000e+02\n4096.0\n+7\n",
    ],
)
def test_tables_of_lengths(tmp_path, text):
    for name in ("d.csv", "d.txt"):
        dataset = load(saved(tmp_path, name, text))
        assert (dataset.lengths.tolist(), dataset.skipped_rows) == (LENGTHS, 0)


def test_csv_from_pandas_and_polars(tmp_path):
    pd.Series(LENGTHS).to_csv(tmp_path / "a.csv")
    pd.DataFrame({"num_tokens": [*LENGTHS, None]}).to_csv(tmp_path / "b.csv")
    pl.DataFrame({"id": [1, 2, 3], "len": LENGTHS}).write_csv(tmp_path / "c.csv", separator=";")
    assert [load(path).lengths.tolist() for path in tmp_path.iterdir()] == [LENGTHS] * 3
    assert load(tmp_path / "b.csv").skipped_rows == 1


def test_a_csv_column_is_chosen_by_name_or_number(tmp_path):
    assert load(saved(tmp_path, "d.csv", "a,b\n1,5\n2,6\n"), "b").lengths.tolist() == [5, 6]
    dataset = load(saved(tmp_path, "d.csv", "1,5\n\n2,6\n"), "2")
    assert (dataset.lengths.tolist(), dataset.locate(1)) == ([5, 6], "d.csv, line 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("length\n5\n\nfive\n", "line 4: 'five' is not a length"),
        ("about 120\n5\n", "line 1: 'about 120' is not a length"),
        ("inf\n5\n", "line 1: 'inf' is not a length"),
        ("5\n-3\n", "line 2: '-3' is not a length"),
        ("5\n2.5\n", "line 2: '2.5' is not a length"),
        ("5\n1.05E+06\n", "line 2: .* is not a length"),
        ("5\n99999999999\n", "line 2: .* is not a length"),
        ("5\n1.000\n", "line 2: '1.000' is ambiguous"),
        ("5\n1,024\n", "line 2: 2 cells where the first row has 1"),
        ("1,024\n", "line 1: .*thousands separators"),
        ("1,5\n2,6\n", "line 1: .*--column"),
        ("len,length\n1,2\n", "line 1: several columns could be meant: len, length"),
        ("id,length\na,5\nb\n", "line 3: 1 cells"),
        ('id,length\n"a,5\nb,6\n', "line 2: .*check the quotes"),
        ("id,length\na,5\nb,6\nTotal,11\n", "line 4: 'Total' looks like a summary"),
        ("length\n", "no usable rows"),
    ],
)
def test_a_csv_that_could_be_misread_is_refused_with_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(saved(tmp_path, "d.csv", text))


def test_json_lines_may_hold_bare_values_and_untidy_other_fields(tmp_path):
    assert tokens_of(load(saved(tmp_path, "d.jsonl", "[1, 2]\n[3.0]\n"))) == [[1, 2], [3]]
    assert load(saved(tmp_path, "d.jsonl", "5\n6\n")).lengths.tolist() == [5, 6]
    text = '{"meta": 1, "tokens": null}\n{"tokens": [1], "meta": {"a": "\u2028"}}\n'
    assert tokens_of(load(saved(tmp_path, "d.jsonl", text))) == [[1]]


@pytest.mark.parametrize("block_characters", [1, 1 << 20])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [1, 2', "not valid JSON"),
        ('{"input_ids": [1]}{"input_ids": [2]}', "not valid JSON"),
        ('{"input_ids": [1], "input_ids": [2]}', "given twice"),
        ('{"tokens": [1]}', "'input_ids' is missing"),
        ('{"input_ids": "1 2"}', 'is "1 2"; write a list of integers'),
        ('{"input_ids": [1, true]}', "holds true"),
        ('{"input_ids": [1, 1e30]}', "holds 1e\\+30"),
        ('{"input_ids": [2.0, false]}', "holds false"),
        ('{"input_ids": [1, 2.5]}', "holds 2.5"),
        ('{"input_ids": [1, null]}', "holds null"),
        ('{"input_ids": [1, NaN]}', "holds NaN"),
        ('{"input_ids": [1, "2"]}', 'holds "2"'),
        ('{"input_ids": [1, 9223372036854775808]}', "holds 9223372036854775808"),
        ('{"input_ids": [1], "labels": [1]}', "'labels' is (new|missing)"),
        ('"text"', "is not a JSON object"),
    ],
)
def test_a_bad_json_line_is_named(tmp_path, monkeypatch, block_characters, line, message):
    monkeypatch.setattr("scheduler_service.data.formats.text._BLOCK_CHARACTERS", block_characters)
    path = saved(tmp_path, "d.jsonl", f'{{"input_ids": [1]}}\n\n{line}\n')
    with pytest.raises(InputError, match=message) as refusal:
        load(path)
    assert "line 3" in str(refusal.value) or "line 1: 'labels'" in str(refusal.value)


def test_json_lines_are_read_alike_in_clean_and_untidy_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("scheduler_service.data.formats.text._BLOCK_CHARACTERS", 1)
    lines = [
        '{"input_ids": [1, 2], "labels": [-100, 2]}',
        '{"input_ids": [], "labels": []}',
        '{"input_ids": null, "meta": {"\\ud83d": [true]}}',
        '{"labels": [3, -100], "input_ids": [3.0, 4]}',
    ]
    dataset = load(saved(tmp_path, "d.jsonl", "\n".join(lines)))
    assert (targets_of(dataset), dataset.skipped_rows) == ([[2], [3]], 2)


@pytest.mark.parametrize(
    "text", [json.dumps([{"input_ids": [1]}]), json.dumps({"input_ids": [1]}, indent=1), "[5, 6]"]
)
def test_one_json_document_is_not_taken_for_one_row(tmp_path, text):
    with pytest.raises(InputError, match="not JSON Lines"):
        load(saved(tmp_path, "d.json", text))


def test_damaged_and_foreign_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="cut short"):
        load(saved(tmp_path, "d.jsonl.gz", gzip.compress(LINES.encode())[:-12]))
    with pytest.raises(InputError, match="is binary"):
        load(saved(tmp_path, "d.pt", b"\x80\x02\x8a\x00\x00\x01"))
