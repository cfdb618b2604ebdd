"""Shards, workers and interrupted runs all give the same bytes."""

import json
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pytest

from scheduler_service.errors import InputError
from scheduler_service.prepare import output
from tests.data.files import load, tokens_of
from tests.lock_holder import held_elsewhere
from tests.service.support import eventually, has_ended

ROWS = [{"text": f"Paris {i}", "id": i} for i in range(2500)]


def contents(path):
    return {file.name: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}


def test_a_file_has_the_bytes_that_arrows_own_writer_gives(run, tokenizer, tokenizer_folder):
    ids = [[*tokenizer.encode(row["text"]), tokenizer.eos_token_id] for row in ROWS]
    schema = pa.schema(
        {"input_ids": pa.large_list(pa.int32()), "loss_mask": pa.large_list(pa.bool_())},
        {"dyncp.prepared.version": "1", "dyncp.prepared.tokenizer": str(tokenizer_folder)},
    )
    expected = pa.BufferOutputStream()
    with pa.ipc.new_stream(expected, schema) as writer:
        for batch in (ids[start : start + 1024] for start in range(0, len(ids), 1024)):
            writer.write_batch(pa.record_batch([batch, [[True] * len(i) for i in batch]], schema))
    assert run(ROWS).read_bytes() == expected.getvalue().to_pybytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_shards_do_not_depend_on_the_workers(run):
    one = run(ROWS, "--shard-tokens", "5000", output="one")
    three = run(ROWS, "--shard-tokens", "5000", "--num-proc", "3", output="three")
    assert contents(one) == contents(three) and len(contents(one)) > 2
    assert tokens_of(load(three)) == tokens_of(load(run(ROWS)))
    assert list(contents(run(ROWS[:1], "--overwrite", output="one"))) == [
        "part-00000-of-00001.arrow"
    ]
    (one / "notes.txt").touch()
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        run(ROWS, "--overwrite", output="one")


@pytest.mark.parametrize("name", ["out.arrow", "shards/"])
def test_a_stopped_run_carries_on_unless_the_job_changed(run, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(output, "_SECONDS_BETWEEN_SAVES", 0)
    flags = ["--keep", "id", "--overwrite", *["--shard-tokens", "9000"] * name.endswith("/")]
    source = tmp_path / "input.jsonl"
    whole = contents(run([*ROWS[:2400], {}, *ROWS[2400:]], *flags, "--skip-bad-rows", output=name))
    for change, carries_on in (([], True), (["--no-eos"], False)):
        with pytest.raises(InputError, match="line 2401"):
            run(source, *flags, *change, output=name)
        for part in tmp_path.glob(".*.partial/*.part"):
            if not part.read_bytes().endswith(b"\xff" * 4 + b"\0" * 4):
                part.write_bytes(part.read_bytes() + b"half a batch")
        assert contents(run(source, *flags, "--skip-bad-rows", output=name)) == whole
        printed = capsys.readouterr()
        assert ("carrying on after row" in printed.err) == carries_on
        assert "2,500 rows" in printed.out and not list(tmp_path.glob(".*.partial"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_on_another_host_keeps_a_second_one_out(run, tmp_path):
    """Its `flock` does not show here, as on a file system that keeps those local to a node."""
    (taken := tmp_path / "out.arrow").touch()
    with (
        held_elsewhere(taken, "node-7") as holder,
        pytest.raises(InputError, match=f"another job, process {holder.pid} on node-7"),
    ):
        run(ROWS[:1], "--overwrite")
    assert not taken.read_bytes()


@pytest.mark.slow
def test_a_killed_run_leaves_no_worker_and_carries_on(run, tmp_path, tokenizer_folder, capsys):
    source = tmp_path / "input.jsonl"
    source.write_text("".join(json.dumps({"text": f"a {i}"}) + "\n" for i in range(50_000)))
    code = (
        "import sys; from scheduler_service import cli;"
        "from scheduler_service.prepare import output;"
        "output._SECONDS_BETWEEN_SAVES = 0; cli.main(sys.argv[1:])"
    )
    flags = [f"--tokenizer={tokenizer_folder}", f"-o{tmp_path}/out.arrow", "--num-proc=2"]
    with subprocess.Popen([sys.executable, "-c", code, "prepare", source, *flags]) as process:
        while not (tmp_path / ".out.arrow.partial/_state.json").exists():
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert len(workers) == 2 and not (tmp_path / "out.arrow").exists()
    eventually(lambda: all(map(has_ended, workers)))
    resumed = run(source).read_bytes()
    assert "carrying on" in capsys.readouterr().err
    assert resumed == run(source, output="whole.arrow").read_bytes()
