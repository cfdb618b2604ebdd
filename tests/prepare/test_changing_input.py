"""The output is made from one version of the input, or there is none."""

import json
import os
import shutil

import pytest

from scheduler_service.errors import InputError
from scheduler_service.prepare import output
from tests.data.files import write_arrow, write_jsonl, write_parquet
from tests.prepare.templates import CHATML

WRITERS = {
    "d.jsonl": lambda path, texts: write_jsonl(path, {"text": texts}),
    "d.json": lambda path, texts: path.write_text(json.dumps([{"text": t} for t in texts])),
    "d.txt": lambda path, texts: path.write_text("\n".join(texts)),
    "d.arrow": lambda path, texts: write_arrow(path, {"text": texts}, batch_rows=100),
    "d.parquet": lambda path, texts: write_parquet(path, {"text": texts}, row_group_size=100),
}
OLD, NEW = ([f"{word} {n}" for n in range(1500)] for word in ("old", "new"))


@pytest.fixture
def midway(monkeypatch):
    """Calls a function once, when the first row is written and most are still to be read."""
    pending = []

    def add(writer, row, real=output.ArrowWriter.add):
        while pending:
            pending.pop()()
        real(writer, row)

    monkeypatch.setattr(output.ArrowWriter, "add", add)
    monkeypatch.setattr(output, "_SECONDS_BETWEEN_SAVES", 0)
    return pending.append


@pytest.mark.parametrize("name", WRITERS)
def test_other_content_is_refused_and_the_same_content_is_not(run, tmp_path, midway, name):
    def write(texts):
        WRITERS[name](source, texts)
        os.utime(source, (0, 0))

    source, flags = tmp_path / name, ["--text-rows", "line"]
    for now in (NEW, NEW[:1]):
        write(OLD)
        midway(lambda now=now: write(now))
        with pytest.raises(InputError, match=f"{name} has changed since it was opened"):
            run(source, *flags)
        assert not (tmp_path / "out.arrow").exists()
    write(OLD)
    midway(lambda: write(OLD))
    assert run(source, *flags).read_bytes() == run(source, *flags, output="b.arrow").read_bytes()


def test_a_stopped_run_does_not_carry_on_with_other_rows_of_one_size_and_time(run, tmp_path):
    def write(texts):
        source.write_text(write_jsonl(source, {"text": texts}).read_text() + "{}\n")
        os.utime(source, (0, 0))

    source = tmp_path / "d.jsonl"
    write(OLD)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="line 1501"):
        patch.setattr(output, "_SECONDS_BETWEEN_SAVES", 0)
        run(source)
    write(NEW)
    second, fresh = (run(source, "--skip-bad-rows", output=n) for n in ("out.arrow", "b.arrow"))
    assert second.read_bytes() == fresh.read_bytes()


@pytest.mark.parametrize("name", ["input.jsonl", "template.jinja", "tokenizer/tokenizer.json"])
def test_a_file_that_changes_after_it_was_read_is_refused(
    run, tmp_path, tokenizer_folder, midway, name
):
    tokenizer = shutil.copytree(tokenizer_folder, tmp_path / "tokenizer")
    midway(lambda: (tmp_path / name).write_text("{}"))
    with pytest.raises(InputError, match=f"{name} has changed"):
        run([{"text": "a"}], template=CHATML, tokenizer=tokenizer)
    assert not (tmp_path / "out.arrow").exists()
