import json
import os
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from scheduler_service.cli import main
from scheduler_service.data import Batches, BatchSpec
from scheduler_service.data.changes import change_since, record_of
from tests.data.files import ROWS, load, tokens_of, write_arrow, write_parquet

BY_SAMPLES, BY_TOKENS = BatchSpec(3), BatchSpec(global_batch_tokens=6)


def run(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 1
    return capsys.readouterr().err


@pytest.fixture
def folder(tmp_path):
    write_arrow(tmp_path / "d/a.arrow", [[], [1, 2]])
    write_arrow(tmp_path / "d/b.arrow", ROWS)
    return tmp_path / "d"


def test_batch_lists_files_and_rows_as_the_files_count_them(folder, capsys):
    flags = "--global-batch-size 3 --no-shuffle --seq-length 3 --overlong split --iteration 0"
    assert main(["batch", str(folder), *flags.split()]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "iteration 0: 3 samples, 6 tokens, 1 split rows",
        "2 tokens a.arrow, row 1",
        "3 tokens b.arrow, row 0",
        "1 tokens b.arrow, row 0, from token 3",
    ]


def test_batch_takes_its_settings_from_the_newest_checkpoint(folder, tmp_path, capsys):
    paths = [folder, folder / "b.arrow"]
    datasets, spec = list(map(load, paths)), BatchSpec(global_batch_tokens=20, seed=5)
    state = {"batch": asdict(spec), "weights": [1, 3], "datasets": list(map(record_of, datasets))}
    for name, text in {"iter_0000009": "", "iter_0000010": json.dumps({"loader": state})}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "dyncp.json").write_text(text)
    flags = ["--iteration", 40, "--load", tmp_path]
    listed = run(capsys, "batch", *paths, *flags)["samples"]
    trained = Batches(datasets, [1, 3], spec).batch(40).samples
    assert [(each["dataset"], each["row"]) for each in listed] == [
        (str(paths[number]), row)
        for number, row in zip(trained.datasets, trained.rows, strict=True)
    ]
    assert "seed = 5, not 6" in refusal(capsys, "batch", *paths, *flags, "--seed", 6)
    assert "read 2 datasets, not 1" in refusal(capsys, "batch", folder, *flags)
    assert "cannot take settings" in refusal(
        capsys, "batch", *paths, *flags[:3], tmp_path / "iter_0000009"
    )
    write_arrow(folder / "b.arrow", ROWS[1:])
    assert "had 4 usable rows and has 3" in refusal(capsys, "batch", *paths, *flags)


def test_batch_reads_a_checkpoint_of_format_1(folder, capsys):
    checkpoint = Path(__file__).parents[1] / "training/format_1"
    error = refusal(capsys, "batch", folder, "--iteration", 1, "--load", checkpoint)
    assert "is not the checkpoint's data" in error


@pytest.mark.parametrize(
    ("rows", "spec", "keeps_order", "told"),
    [
        ([[5, 6, 7, 0], *ROWS[1:]], BY_TOKENS, True, "every row has the length that it had"),
        ([[5], *ROWS[1:]], BY_SAMPLES, True, "the rows line up"),
        ([[5], *ROWS[1:]], BY_TOKENS, False, "moves the ends of batches"),
        ([[5], *ROWS[1:]], BatchSpec(3, seq_length=3, overlong="drop"), None, "--overlong drop"),
        ([[], *ROWS[1:]], BY_SAMPLES, False, "b.arrow had 4 usable rows and has 3"),
    ],
)
def test_repaired_data_keeps_the_order_where_the_rows_line_up(
    folder, rows, spec, keeps_order, told
):
    def order():
        batches = Batches([load(folder)], [], spec)
        return [batches.batch(iteration).samples.rows.tolist() for iteration in range(12)]

    record, before = json.loads(json.dumps(record_of(load(folder)))), order()
    assert change_since(record, load(folder), spec) is None
    write_arrow(folder / "b.arrow", rows)
    change = change_since(record, load(folder), spec)
    assert change.keeps_order is keeps_order and (order() == before) == bool(keeps_order)
    assert change.description.startswith("b.arrow has changed") and told in change.description
    del record["outline"]
    assert change_since(record, load(folder), spec).keeps_order is None


def test_files_that_swap_places_do_not_line_up(tmp_path):
    first, second = (write_arrow(tmp_path / f"{n}.arrow", [[n]]) for n in (1, 2))
    record = record_of(load(tmp_path))
    first.rename(second.with_stem("3"))
    assert change_since(record, load(tmp_path), BY_SAMPLES).keeps_order is False


def test_cache_shows_and_prunes_only_its_own_files(tmp_path, cache, capsys):
    indexes = []
    for days in (40, 10, 0):
        dataset = load(write_parquet(tmp_path / f"{days}.parquet", [[days] * 1000]))
        indexes += {path for path in cache.glob("v1/indexes/*") if not path.suffix} - {*indexes}
        os.utime(indexes[-1], (time.time() - days * 86_400,) * 2)
    abandoned, filling = (indexes[0].with_name(f".{indexes[0].name}.{n}.tmp") for n in "ab")
    foreign = indexes[0].with_name("notes.txt")
    for path in (abandoned, filling, foreign):
        path.touch()
    os.utime(abandoned, (0, 0))
    sizes = [path.stat().st_size for path in indexes]
    assert run(capsys, "cache")["kinds"]["indexes"] == {"files": 3, "bytes": sum(sizes)}
    assert "--unused-days N" in refusal(capsys, "cache", "prune")
    assert "pass `prune`" in refusal(capsys, "cache", "--all")

    assert run(capsys, "cache", "prune", "--unused-days", 30)["freed_bytes"] == sizes[0]
    run(capsys, "cache", "prune", "--max-gb", 1.5 * sizes[2] / 1e9)
    assert [path.exists() for path in indexes] == [False, False, True]
    assert main(["cache", "prune", "--all"]) == 0
    assert "holds 0 bytes" in capsys.readouterr().out
    assert [path.exists() for path in (abandoned, filling, foreign)] == [False, True, True]
    assert tokens_of(dataset) == [[0] * 1000]
