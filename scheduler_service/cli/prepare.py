"""`dyncp prepare`: text or chats to tokenized Arrow."""

from __future__ import annotations

import argparse
import hashlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scheduler_service.data.flags import add_cache_argument, split_suffix
from scheduler_service.data.storage.discovery import NOT_DATA, DataFile, absolute, survey
from scheduler_service.data.storage.progress import ignore_progress, progress_bar
from scheduler_service.errors import InputError
from scheduler_service.prepare import report
from scheduler_service.prepare.columns import OWN_NAMES
from scheduler_service.prepare.output import Destination, Writer, writing
from scheduler_service.text import DECODER, plain

if TYPE_CHECKING:
    from scheduler_service.prepare.encoding import Encoder
    from scheduler_service.prepare.pipeline import Pipeline, Prepared

_SHARD_TOKENS = 1 << 27
_LISTED = 20
_NO_ROWS = "the input has no usable rows; check it, and --column"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input",
        metavar="INPUT",
        nargs="+",
        help="JSON, text, Parquet or Arrow: files, folders or globs",
    )
    add("--tokenizer", required=True, metavar="NAME", help="a model on the hub, or a folder")
    add("-o", "--output", metavar="PATH", help="an Arrow file, or a folder/ of shards")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("--show", type=_positive, metavar="N", help="print N rows with their targets marked")
    add_cache_argument(parser)

    add = parser.add_argument_group("reading").add_argument
    add("--column", metavar="NAME", help="the text, chat or answer; for a pair, CHOSEN,REJECTED")
    add("--prompt-column", metavar="NAME", help="the prompt, which is not trained on")
    add("--as-chat", action="store_true", help="put a text prompt and its answer in a chat")
    add("--split", metavar="NAME", help="the split to read; also INPUT@NAME (default: train)")
    add(
        "--text-rows",
        choices=("file", "paragraph", "line"),
        default="file",
        help="what a row of a plain text file is (default: file)",
    )
    add("--keep", type=_names, action="extend", default=[], metavar="NAMES", help="columns to copy")
    add("--skip-bad-rows", action="store_true", help="count and leave out rows that would stop it")

    add = parser.add_argument_group("tokenizing").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the tokenizer's")
    add(
        "--chat-template-kwargs",
        metavar="JSON",
        default="{}",
        help="""arguments for the chat template, such as '{"enable_thinking": false}'""",
    )
    add(
        "--allow-loss",
        type=_losses,
        action="extend",
        default=[],
        metavar="KINDS",
        help=f"accept chats that lose any of: {', '.join(report.LOSSES)}",
    )
    add("--no-eos", action="store_true", help="do not end each text with the end-of-text token")
    add("--num-proc", type=_positive, metavar="N", help="worker processes; the result is the same")
    add(
        "--shard-tokens",
        type=_positive,
        metavar="N",
        help=f"the tokens in each shard of a folder (default: {_SHARD_TOKENS:,})",
    )


def run(args: argparse.Namespace) -> int:
    if not args.output and not args.show:
        raise InputError("pass --output, or --show N to look at some rows without writing any")
    keep = tuple(dict.fromkeys(args.keep))
    if taken := [name for name in keep if name in OWN_NAMES]:
        raise InputError(f"--keep {taken[0]} would replace a column that prepare writes; drop it")
    destination = _destination(args, keep) if args.output else None
    try:
        files = _files(args)
        stats = [(f.name, (stat := f.path.stat()).st_size, stat.st_mtime_ns) for f in files]
        template = args.chat_template and Path(args.chat_template).read_text("utf-8-sig")
        if destination:
            destination.check([file.path for file in files], args.overwrite)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{args.chat_template} is not UTF-8; save it as that") from None
    if template is not None and not template.strip():
        raise InputError(f"--chat-template {args.chat_template} is empty; write the template to it")
    encoder = _encoder(args, template)

    from scheduler_service.prepare.pipeline import Pipeline, Reading

    reading = Reading(args.column, args.prompt_column, args.as_chat, args.text_rows, keep)
    pipeline = Pipeline(encoder, reading)
    with pipeline.workers(args.num_proc or 1) as prepare:
        if args.show:
            _show(args, pipeline, files)
        if destination:
            job = repr((version("dyncp"), stats, reading, destination, encoder.digest()))
            allowed = {*args.allow_loss, *["bad rows"] * args.skip_bad_rows}
            with (
                writing(destination, hashlib.sha256(job.encode()).hexdigest(), allowed) as writer,
                progress_bar("Tokenizing", sum(size for _, size, _ in stats)) as advance,
            ):
                if done := writer.totals["read"]:
                    print(f"carrying on after row {done:,}", file=sys.stderr)
                rows = prepare(pipeline.chunks(files, advance, skip=done))
                _write(_checked(rows, args.skip_bad_rows, _LISTED), writer, encoder)
            print(report.summary(destination.path, writer.totals, pipeline.unread, pipeline.empty))
    return 0


def _show(args: argparse.Namespace, pipeline: Pipeline, files: list[DataFile]) -> None:
    chunks = pipeline.chunks(files, ignore_progress)
    rows = itertools.chain.from_iterable(map(pipeline.prepare, chunks))
    sound = (row for row in _checked(rows, args.skip_bad_rows, listed=0) if not row.fault)
    shown = list(itertools.islice(sound, args.show))
    if not shown:
        raise InputError(_NO_ROWS)
    for row in shown:
        report.show_row(row, pipeline.encoder.tokenizer)


def _write(rows: Iterable[Prepared], writer: Writer, encoder: Encoder) -> None:
    for row in rows:
        if row.fault:
            writer.skip()
        else:
            writer.add(row)
    if not writer.totals["targets"]:
        writer.discard()
        raise InputError(
            "no chat has an assistant turn to train on; give the model's messages the role "
            "'assistant', and a weight of 1"
            if writer.totals["tokens"]
            else _NO_ROWS
        )
    writer.publish(encoder.chat_format() if writer.totals["chats"] else None)


def _checked(rows: Iterable[Prepared], skip_bad: bool, listed: int) -> Iterator[Prepared]:
    bad = itertools.count()
    for row in rows:
        if row.fault and not skip_bad:
            raise InputError(
                plain(f"{row.where}: {row.fault}. --skip-bad-rows leaves such rows out")
            )
        if row.fault and next(bad) < listed:
            print(plain(f"skipped {row.where}: {row.fault}"), file=sys.stderr)
        yield row


def _files(args: argparse.Namespace) -> list[DataFile]:
    """Each is named by its path or URL."""
    files = []
    for path, split in map(split_suffix, args.input):
        label = Path(path).name
        found = survey(absolute(path), split or args.split, args.cache_dir, label, or_text=True)
        left = [f"{name} ({why})" for name, why in found.passed_over.items() if why != NOT_DATA]
        if left:
            more = f" and {len(left) - _LISTED:,} more" * (len(left) > _LISTED)
            print(plain(f"{path}: passed over {', '.join(left[:_LISTED])}{more}"), file=sys.stderr)
        for file in found.files:
            name = file.copied_from[0].url if file.copied_from else str(file.path)
            files.append(DataFile(file.path, name))
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            raise InputError(f"{name} is among the inputs {count} times; name it once")
    return files


def _destination(args: argparse.Namespace, keep: tuple[str, ...]) -> Destination:
    if "://" in args.output:
        raise InputError(f"--output {args.output} is not local; write here, and copy it there")
    path = Path(args.output).expanduser()
    is_folder = path.is_dir() or args.output.endswith("/")
    is_folder |= bool(args.num_proc or args.shard_tokens) and not path.suffix
    if args.shard_tokens and not is_folder:
        raise InputError(f"--shard-tokens needs a folder, and --output {path} is a file")
    shard_tokens = (args.shard_tokens or _SHARD_TOKENS) if is_folder else None
    return Destination(path, args.tokenizer, keep, shard_tokens)


def _encoder(args: argparse.Namespace, template: str | None) -> Encoder:
    arguments = _template_arguments(args.chat_template_kwargs)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is absent
    try:
        from scheduler_service.prepare.encoding import Encoder, load_tokenizer
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed; run: pip install 'dyncp[hf]'") from None
    return Encoder(
        load_tokenizer(args.tokenizer),
        template=template,
        template_arguments=arguments,
        append_eos=not args.no_eos,
        allowed_losses=args.allow_loss,
    )


def _template_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = DECODER.decode(text)
    except ValueError as error:
        raise InputError(f"--chat-template-kwargs is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError(f"--chat-template-kwargs is {text}; it must be a JSON object")
    return arguments


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _losses(text: str) -> list[str]:
    for kind in _names(text):
        if kind not in report.LOSSES:
            raise argparse.ArgumentTypeError(f"{kind!r} is none of {', '.join(report.LOSSES)}")
    return _names(text)
