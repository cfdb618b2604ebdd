"""Compares `dyncp prepare` with `datasets.map`, on the same tokenizer, input and cores.

Both go from JSON Lines to token ids and masks on disk, and their results must be equal. `datasets`
gets its best case: batches, and a template with generation markers. Each runs in one process and in
one for each core. Times leave out imports. The text is Python's own library.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import random
import resource
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from transformers import AutoTokenizer

from scheduler_service.cli import main as dyncp

PLAIN = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}[{{ m.content }}<|im_end|>]"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
MARKED = PLAIN.replace("[", "{% generation %}").replace("]", "{% endgeneration %}")
UNMARKED = PLAIN.replace("[", "").replace("]", "")


def write_input(path: Path, kind: str, megabytes: float) -> Path:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = "".join(file.read_text("utf-8", "replace") for file in files)
    draw = random.Random(0)

    def text(median: int) -> str:
        start = draw.randrange(len(corpus) // 2)
        return corpus[start : start + 1 + int(median * draw.lognormvariate(0, 1))]

    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            row: dict[str, Any] = {"text": text(2000)}
            if kind == "chats":
                roles = ["user", "assistant"] * draw.randint(1, 4)
                row = {"messages": [{"role": role, "content": text(200)} for role in roles]}
            file.write(json.dumps(row) + "\n")
    return path


def with_dyncp(source: Path, name: str, processes: int) -> list[str]:
    output, template = source.with_suffix(".arrow"), source.with_suffix(".jinja")
    template.write_text(UNMARKED)
    flags = [f"--tokenizer={name}", f"--chat-template={template}", f"--num-proc={processes}"]
    with contextlib.redirect_stdout(io.StringIO()):
        if dyncp(["prepare", str(source), f"--output={output}", "--overwrite", *flags]):
            raise SystemExit(1)
    return [str(output)]


def with_datasets(source: Path, name: str, processes: int) -> list[str]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name, model_max_length=1 << 40)

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        if "text" in batch:
            found = tokenizer(batch["text"], return_attention_mask=False)
            return {"input_ids": [[*ids, tokenizer.eos_token_id] for ids in found["input_ids"]]}
        found = tokenizer.apply_chat_template(
            batch["messages"], chat_template=MARKED, return_assistant_tokens_mask=True
        )
        return {"input_ids": found["input_ids"], "loss_mask": found["assistant_masks"]}

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_json(str(source), cache_dir=tempfile.mkdtemp(dir=source.parent))
    workers = processes if processes > 1 else None
    done = rows.map(encode, batched=True, num_proc=workers, remove_columns=rows.column_names)
    return [file["filename"] for file in done.cache_files]


def measured(tool: Callable[..., list[str]], *arguments: Any) -> tuple[float, float, list[str]]:
    """Seconds, the most megabytes that any one process added, and the files written."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    files = tool(*arguments)
    seconds = time.perf_counter() - start
    users = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return seconds, (max(resource.getrusage(u).ru_maxrss for u in users) - before) / 1024, files


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def check_equal(ours: list[str], theirs: list[str]) -> None:
    mine, other = (
        pa.concat_tables(pa.ipc.open_stream(file).read_all() for file in files)
        for files in (ours, theirs)
    )
    for name in other.column_names:
        if not other[name].cast(mine[name].type).equals(mine[name]):
            raise SystemExit(f"the two tools disagree on {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=10)
    parser.add_argument("--only", choices=("speed", "memory"))
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        name = f"{folder}/tokenizer"
        AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(name)

        def make(kind: str, megabytes: float) -> Path:
            return Path(in_a_process(write_input, Path(folder, "input.jsonl"), kind, megabytes))

        for kind in ("text", "chats") if args.only != "memory" else ():
            source = make(kind, args.megabytes)
            for processes in sorted({1, cores}):
                ours = in_a_process(measured, with_dyncp, source, name, processes)
                theirs = in_a_process(measured, with_datasets, source, name, processes)
                in_a_process(check_equal, ours[2], theirs[2])
                print(
                    f"{kind}, {args.megabytes:g} MB, {processes} processes on {cores} cores: "
                    f"dyncp {ours[0]:.1f} s and {ours[1]:.0f} MB, "
                    f"datasets {theirs[0]:.1f} s and {theirs[1]:.0f} MB",
                    flush=True,
                )
        for megabytes in (args.megabytes, 10 * args.megabytes) if args.only != "speed" else ():
            seconds, peak, _ = in_a_process(
                measured, with_dyncp, make("chats", megabytes), name, cores
            )
            print(f"chats, {megabytes:g} MB: dyncp {seconds:.1f} s and {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
