"""`dyncp prepare`: text or chats to tokenized Arrow."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from scheduler_service.data.flags import split_suffix
from scheduler_service.data.storage.discovery import absolute, find_files
from scheduler_service.data.storage.progress import progress_bar
from scheduler_service.errors import InputError
from scheduler_service.prepare.examples import Example, read_examples
from scheduler_service.prepare.output import Totals, write_rows
from scheduler_service.text import DECODER

_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 1 << 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="JSON Lines, Parquet or Arrow: a file, folder or glob")
    add("--tokenizer", required=True, metavar="NAME", help="a model on the hub, or a folder")
    add("-o", "--output", required=True, metavar="FILE", help="the Arrow file to write")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("--column", metavar="NAME", help="the text or the chat (default: text or messages)")
    add("--split", metavar="NAME", help="the split to read; also INPUT@NAME (default: train)")
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the tokenizer's")
    add(
        "--chat-template-kwargs",
        metavar="JSON",
        default="{}",
        help="""arguments for the chat template, such as '{"enable_thinking": false}'""",
    )
    add("--no-eos", action="store_true", help="do not end each text with the end-of-text token")


def run(args: argparse.Namespace) -> int:
    path, split = split_suffix(args.input)
    output = Path(args.output).expanduser()
    try:
        files = [file.path for file in find_files(absolute(path), split or args.split)]
        total_bytes = sum(file.stat().st_size for file in files)
        template = args.chat_template and Path(args.chat_template).read_text("utf-8-sig")
        _check_output(output, files, args.overwrite)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{args.chat_template} is not UTF-8; save it as that") from None
    arguments = _template_arguments(args.chat_template_kwargs)

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is absent
    try:
        from scheduler_service.prepare.encoding import Encoder, load_tokenizer
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed; run: pip install 'dyncp[hf]'") from None
    encoder = Encoder(
        load_tokenizer(args.tokenizer),
        template=template,
        template_arguments=arguments,
        append_eos=not args.no_eos,
    )
    with progress_bar("Tokenizing", total_bytes) as advance:
        examples = (item for file in files for item in read_examples(file, args.column, advance))
        totals = write_rows(output, map(encoder.encode, _batched(examples)), args.tokenizer)
    print(_summary(output, totals))
    return 0


def _check_output(output: Path, inputs: list[Path], overwrite: bool) -> None:
    if output.is_dir():
        raise InputError(
            f"--output {output} is a folder; name a file, such as {output}/train.arrow"
        )
    if output.suffix in (".bin", ".idx"):
        raise InputError(f"--output {output} would pass for Megatron data; end it in .arrow")
    if output.exists() and any(map(output.samefile, inputs)):
        raise InputError(f"--output {output} is one of the inputs; choose another")
    if output.exists() and not overwrite:
        raise InputError(f"--output {output} exists; pass --overwrite to replace it")


def _template_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = DECODER.decode(text)
    except ValueError as error:
        raise InputError(f"--chat-template-kwargs is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError(f"--chat-template-kwargs is {text}; it must be a JSON object")
    return arguments


def _batched(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    characters = 0
    for example in examples:
        batch.append(example)
        characters += len(str(example.content))
        if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _summary(output: Path, totals: Totals) -> str:
    lines = [
        f"wrote {output}: {totals.rows:,} rows, {totals.tokens:,} tokens, "
        f"{totals.targets:,} of them targets"
    ]
    if totals.empty_rows:
        lines.append(f"empty or null rows, which training skips: {totals.empty_rows:,}")
    if totals.rows_without_targets:
        lines.append(f"chats with no assistant turn to learn from: {totals.rows_without_targets:,}")
    return "\n".join(lines)
