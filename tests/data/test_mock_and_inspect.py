import json
import math
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from scheduler_service.cli import main
from scheduler_service.data import DataSource, check_same_data, open_dataset, reopen_dataset
from scheduler_service.errors import InputError
from tests.data.files import ROWS, tokens_of, write_arrow, write_parquet

LOGNORMAL = {
    "mode": "distribution",
    "type": "lognormal",
    "min_seq_len": 128,
    "max_seq_len": 8192,
    "mean_seq_len": 1024,
    "lognormal_sigma": 1.5,
}


def mock(config):
    return open_dataset(DataSource(mock=json.dumps(config)))


def inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_mock_lengths_are_lognormal_with_the_given_mean_and_then_clipped():
    unclipped = mock({**LOGNORMAL, "min_seq_len": 1, "max_seq_len": 10**9})
    assert unclipped.lengths.mean() == pytest.approx(1024, rel=0.01)
    assert np.median(unclipped.lengths) == pytest.approx(1024 * math.exp(-(1.5**2) / 2), rel=0.01)
    clipped = mock(LOGNORMAL)
    assert np.array_equal(clipped.lengths, unclipped.lengths.clip(128, 8192))
    with pytest.raises(InputError, match="the job started with"):
        check_same_data(clipped.ref, unclipped.ref)


def test_mock_data_is_pinned_and_the_same_on_a_rank():
    dataset = reopen_dataset(mock(LOGNORMAL).ref)
    assert dataset.ref.fingerprint == "04fbaef94ce3b638f073e9f49058b804"
    assert dataset.read(0, 0, 3).tokens.tolist() == [229, 230, 231]
    tokens = dataset.read(0).tokens
    assert len(tokens) == dataset.lengths[0] and set(tokens) == set(range(256))
    assert dataset.read(0, 300, 5).tokens.tolist() == tokens[300:305].tolist()


def test_mock_lengths_come_from_a_file_that_ranks_may_remap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/lengths.csv").write_text("5\n3\n")
    ref = mock({"mode": "file", "path": "a/lengths.csv"}).ref
    (tmp_path / "a").rename(tmp_path / "b")
    dataset = reopen_dataset(ref, path_map=[(str(tmp_path / "a"), str(tmp_path / "b"))])
    assert list(map(len, tokens_of(dataset))) == [5, 3]
    assert dataset.locate(1) == "lengths.csv, line 2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "files"}, 'not "files"'),
        ({"type": "normal"}, 'use "lognormal"'),
        ({"sigma": 1}, '"sigma" is unknown'),
        ({"max_seq_len": 100}, '"max_seq_len" is 100; it must be a whole number from 128'),
        ({"mean_seq_len": "1024"}, '"mean_seq_len" is "1024"'),
        ({"lognormal_sigma": math.nan}, '"lognormal_sigma" is NaN'),
        ({"mode": "file"}, '"path" is missing'),
    ],
)
def test_a_bad_mock_config_names_its_key(change, message):
    with pytest.raises(InputError, match=message):
        mock({**LOGNORMAL, **change})


def test_the_mock_config_is_inline_or_in_a_file(tmp_path, capsys):
    (tmp_path / "mock.json").write_text(json.dumps(LOGNORMAL, indent=2), "utf-8-sig")
    flag = "--sft-mock-dataset-config-json"
    inline = inspect(capsys, flag, json.dumps(LOGNORMAL))
    assert inline == inspect(capsys, flag, tmp_path / "mock.json")
    assert (inline["rows"], inline["max_length"]) == (1_000_000, 8192)


def test_inspect_reports_what_the_data_holds(tmp_path, capsys):
    path = write_parquet(tmp_path / "d.parquet", {"x": [[], *ROWS], "y": [[1]] * 5})
    report = inspect(capsys, path, "--column", "x")
    assert len(report.pop("fingerprint")) == 32
    assert report == {
        "padding_tokens": 0,
        "pairs": 0,
        "visuals": 0,
        "patches": 0,
        "passed_over_columns": ["y"],
        "passed_over_files": {},
        "format": "Parquet",
        "files": 1,
        "columns": ["x"],
        "has_tokens": True,
        "rows": 4,
        "skipped_rows": 1,
        "tokens": 10,
        "min_length": 1,
        "mean_length": 2.5,
        "p50_length": 2,
        "p90_length": 4,
        "p99_length": 4,
        "max_length": 4,
        "longest_row": "d.parquet, row 1",
        "histogram": [
            {"up_to": 1, "rows": 1, "tokens": 1},
            {"up_to": 2, "rows": 1, "tokens": 2},
            {"up_to": 4, "rows": 2, "tokens": 7},
        ],
    }
    assert main(["inspect", str(path), "--column", "x"]) == 0
    assert "4 usable, 1 skipped" in capsys.readouterr().out


def test_inspect_is_exact_over_many_blocks(tmp_path, capsys):
    lengths = np.random.default_rng(0).integers(1, 50_000, 1_200_000)
    lengths[-2] = 2**31 - 1
    np.save(tmp_path / "d.npy", lengths)
    report = inspect(capsys, tmp_path / "d.npy")
    assert (report["tokens"], report["longest_row"]) == (lengths.sum(), "d.npy, row 1199998")
    assert report["p90_length"] == np.percentile(lengths, 90, method="inverted_cdf")


def test_a_split_may_follow_the_path(tmp_path, capsys):
    write_arrow(tmp_path / "d/train.arrow", ROWS)
    write_arrow(tmp_path / "d/test.arrow", ROWS[:1])
    write_arrow(tmp_path / "e@test/a.arrow", ROWS[:2])
    assert inspect(capsys, tmp_path / "d@test")["rows"] == 1
    assert inspect(capsys, tmp_path / "e@test")["rows"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a dataset"),
        (["a", "--sft-mock-dataset-config-json", "{}"], "pass one"),
        (["--sft-mock-dataset-config-json", "absent.json"], "absent.json: No such file"),
    ],
)
def test_inspect_needs_exactly_one_source(capsys, arguments, message):
    assert main(["inspect", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar_that_stays_out_of_the_json(tmp_path):
    path = write_arrow(tmp_path / "[d].arrow", ROWS)
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "scheduler_service.cli", "inspect", str(path), "--json"]
    try:
        output = subprocess.check_output(
            command, stderr=terminal, env={**os.environ, "TERM": "xterm"}
        )
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(reader, 1 << 16)
    finally:
        os.close(reader)
        os.close(terminal)
    assert json.loads(output)["rows"] == 4
    assert b"Indexing [d].arrow" in shown
