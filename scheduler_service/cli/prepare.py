"""`dyncp prepare`: text or chats to tokenized Arrow."""

from __future__ import annotations

import argparse
import hashlib
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.text import Text

from scheduler_service.cli.prepare_images import add_image_arguments, image_setup
from scheduler_service.data.flags import add_cache_argument, split_suffix
from scheduler_service.data.storage.cache import Cache
from scheduler_service.data.storage.discovery import NOT_DATA, absolute, find_files
from scheduler_service.data.storage.progress import ignore_progress, map_in_threads, progress_bar
from scheduler_service.data.storage.trees import DataFile
from scheduler_service.errors import InputError
from scheduler_service.flags import positive_int
from scheduler_service.prepare.chat_format import ProcessorFlags
from scheduler_service.prepare.output import OWN_NAMES, ArrowWriter, Destination, writing
from scheduler_service.text import DECODER, listed, plain

if TYPE_CHECKING:
    from scheduler_service.prepare.encoding import Encoder
    from scheduler_service.prepare.pipeline import Prepared, Preparer

_SHARD_TOKENS = 1 << 27
_LISTED = 20
_TOKENIZER_FILES = (
    *(
        "tokenizer*.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.*",
        "merges.txt",
        "*.model",
        "*.tiktoken",
    ),
    *("*processor_config.json", "chat_template.*", "additional_chat_templates/*"),
)
_NO_ROWS = "the input has no usable rows; check it, and --column"
_LOSSES = {
    "system": "a system prompt",
    "tools": "tool definitions, calls or results",
    "reasoning": "the last turn's reasoning",
    "text": "a message's text or a document",
    "media": "audio, images or other parts that are not text",
}
_NOTES = {
    "images": "images",
    "videos": "videos",
    "skipped": "bad rows, which were skipped",
    "empty": "empty or null rows, which training skips",
    **{f"lost {kind}": f"rows that lost {what}" for kind, what in _LOSSES.items()},
    "reasoning dropped": "chats in which the template drops the reasoning of earlier turns",
    "closing added": "chats given a closing token that the template omits",
    "not closed": "chats with a turn after which the template has no token to stop at",
    "markers corrected": "chats in which the template's generation markers had to be corrected",
    "prompt once": "pairs whose answers both start with the prompt, which was not added again",
    "prompt twice": "rows in which an answer starts with a copy of the prompt, which is trained on",
    "two prompts": "pairs whose sides differ before their first target",
    "unknown characters": "rows with characters that the tokenizer does not know",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input",
        metavar="INPUT",
        nargs="+",
        help="JSON, text, Parquet or Arrow: files, folders or globs",
    )
    model = parser.add_mutually_exclusive_group(required=True).add_argument
    model("--tokenizer", metavar="NAME", help="a model on the hub, or a folder")
    model("--processor", metavar="NAME", help="the same, for chats with images or video")
    add("-o", "--output", metavar="PATH", help="an Arrow file, or a folder/ of shards")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    add("--show", type=positive_int, metavar="N", help="print N rows with their targets marked")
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

    add_image_arguments(parser)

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
        help=f"accept chats that lose any of: {', '.join(_LOSSES)}",
    )
    add("--no-eos", action="store_true", help="do not end each text with the end-of-text token")
    add(
        "--num-proc",
        type=positive_int,
        metavar="N",
        help="worker processes; the result is the same",
    )
    add(
        "--shard-tokens",
        type=positive_int,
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
        watched = [*files, *_tokenizer_files(args)] if destination else []
        size = sum(file.size for file in files)
        map_in_threads(DataFile.take_digest, watched, "Checking the input", size)
        template = args.chat_template and Path(args.chat_template).read_text("utf-8-sig")
        if destination:
            destination.check([file.path for file in files], args.overwrite)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{args.chat_template} is not UTF-8; save it as that") from None
    if template is not None and not template.strip():
        raise InputError(f"--chat-template {args.chat_template} is empty; write the template to it")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it warns without torch
    images = image_setup(args)
    encoder = _encoder(args, template, images and images.processor)
    if destination and images:
        flags = ProcessorFlags(args.max_pixels, args.video_fps)
        destination = replace(destination, processor_record=images.record, processor_flags=flags)

    from scheduler_service.prepare.pipeline import Preparer, Reading

    reading = Reading(args.column, args.prompt_column, args.as_chat, args.text_rows, keep)
    preparer = Preparer(encoder, reading, images.reader if images else None)
    with preparer.workers(args.num_proc or 1) as prepare:
        if args.show:
            _show(args, preparer, files)
        if destination:
            inputs = [(file.location, file.digest) for file in files]
            job = repr((version("dyncp"), inputs, reading, destination, encoder.digest()))
            job += repr((args.image_root, args.decode_images)) if images else ""
            allowed = {*args.allow_loss, *["bad rows"] * args.skip_bad_rows}
            with (
                writing(destination, hashlib.sha256(job.encode()).hexdigest(), allowed) as writer,
                progress_bar("Tokenizing", size) as advance,
            ):
                if done := writer.totals["read"]:
                    print(f"carrying on after row {done:,}", file=sys.stderr)
                rows = prepare(preparer.chunks(files, advance, skip=done))
                _write(_checked(rows, args.skip_bad_rows, _LISTED), writer, encoder, watched)
            print(_summary(destination.path, writer.totals, preparer.unread, preparer.empty))
    return 0


def _show(args: argparse.Namespace, preparer: Preparer, files: list[DataFile]) -> None:
    chunks = preparer.chunks(files, ignore_progress)
    rows = itertools.chain.from_iterable(map(preparer.prepare, chunks))
    sound = (row for row in _checked(rows, args.skip_bad_rows, most_shown=0) if not row.fault)
    shown = list(itertools.islice(sound, args.show))
    if not shown:
        raise InputError(_NO_ROWS)
    for row in shown:
        _show_row(row, preparer.encoder.tokenizer)


def _show_row(row: Prepared, tokenizer: Any) -> None:
    """Targets stand between ⟦ and ⟧, and are coloured on a terminal."""
    console = Console(soft_wrap=True, highlight=False)
    names = [", chosen", ", rejected"] if len(row.sides) == 2 else [""]
    for name, side in zip(names, row.sides, strict=True):
        mask = np.asarray(side.loss_mask)
        heading = f"{plain(row.where)}{name}: {len(mask):,} tokens, {mask.sum():,} targets"
        shown, at = Text(), 0
        for is_target, run in itertools.groupby(mask.tolist()):
            start, at = at, at + len(list(run))
            text = _decoded(side.tokens[start:at], tokenizer)
            text = "\n".join(map(plain, text.split("\n")))
            shown.append(f"⟦{text}⟧" if is_target else text, "bold green" if is_target else None)
        console.print(Text(heading, "underline"), shown, "", sep="\n")


def _decoded(tokens: Iterable[int], tokenizer: Any) -> str:
    """A run of an image's placeholders, which are negative here, is shown as one with a count."""
    texts = []
    for placeholder, run in itertools.groupby(tokens, lambda token: min(token, 0)):
        own = list(run)
        shown = [~int(placeholder)] if placeholder else own
        texts.append(tokenizer.decode(shown, clean_up_tokenization_spaces=False))
        texts += [f"×{len(own):,}"] if placeholder else []
    return "".join(texts)


def _summary(
    output: Path, totals: Counter[str], unread: Iterable[str], empty: Iterable[str]
) -> str:
    lines = [
        f"wrote {output}: {totals['rows']:,} rows, {totals['tokens']:,} tokens, "
        f"{totals['targets']:,} of them targets",
        f"rows with no target: {totals['without targets']:,}",
        *(f"{words}: {totals[note]:,}" for note, words in _NOTES.items() if totals[note]),
    ]
    if names := ", ".join(sorted(note[6:] for note in totals if note.startswith("field "))):
        lines.append(f"fields of messages not read: {names}")
    if names := ", ".join(unread):
        lines.append(f"columns not read: {names}")
    lines += [f"no rows in {file}" for file in empty]
    return "\n".join(map(plain, lines))


def _write(
    rows: Iterable[Prepared], writer: ArrowWriter, encoder: Encoder, watched: list[DataFile]
) -> None:
    for row in rows:
        if row.fault:
            writer.skip()
        else:
            writer.add(row)
    for file in watched:
        file.check_unchanged()
    if not writer.totals["targets"]:
        writer.discard()
        raise InputError(
            "no chat has an assistant turn to train on; give the model's messages the role "
            "'assistant', and a weight of 1"
            if writer.totals["tokens"]
            else _NO_ROWS
        )
    writer.publish(encoder.chat_format() if writer.totals["chats"] else None)


def _checked(rows: Iterable[Prepared], skip_bad: bool, most_shown: int) -> Iterator[Prepared]:
    bad = itertools.count()
    for row in rows:
        if row.fault and not skip_bad:
            raise InputError(
                plain(f"{row.where}: {row.fault}. --skip-bad-rows leaves such rows out")
            )
        if row.fault and next(bad) < most_shown:
            print(plain(f"skipped {row.where}: {row.fault}"), file=sys.stderr)
        yield row


def _files(args: argparse.Namespace) -> list[DataFile]:
    files: list[DataFile] = []
    cache = Cache(args.cache_dir)
    for path, split in map(split_suffix, args.input):
        found = find_files(absolute(path), split or args.split, or_text=True)
        left = [f"{name} ({why})" for name, why in found.passed_over.items() if why != NOT_DATA]
        if left:
            print(plain(f"{path}: passed over {listed(left, _LISTED)}"), file=sys.stderr)
        on_disk = found.tree.on_disk(found.root, found.paths, cache, Path(path).name)
        files += (parts[0] for parts in on_disk)
    for name, count in Counter(file.location for file in files).items():
        if count > 1:
            raise InputError(f"{name} is among the inputs {count} times; name it once")
    return files


def _tokenizer_files(args: argparse.Namespace) -> list[DataFile]:
    """The local files of the tokenizer and the template. Their folder may hold weights as well."""
    folder, cache = Path(args.tokenizer or args.processor), Cache(args.cache_dir)
    paths = [path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)]
    paths += [Path(args.chat_template)] if args.chat_template else []
    return [DataFile(path, path.name, cache) for path in paths if path.is_file()]


def _destination(args: argparse.Namespace, keep: tuple[str, ...]) -> Destination:
    if "://" in args.output:
        raise InputError(f"--output {args.output} is not local; write here, and copy it there")
    path = Path(args.output).expanduser()
    is_folder = path.is_dir() or args.output.endswith("/")
    is_folder |= bool(args.num_proc or args.shard_tokens) and not path.suffix
    if args.shard_tokens and not is_folder:
        raise InputError(f"--shard-tokens needs a folder, and --output {path} is a file")
    shard_tokens = (args.shard_tokens or _SHARD_TOKENS) if is_folder else None
    return Destination(path, args.tokenizer or args.processor, keep, shard_tokens)


def _encoder(args: argparse.Namespace, template: str | None, processor: Any) -> Encoder:
    arguments = _template_arguments(args.chat_template_kwargs)
    try:
        from scheduler_service.prepare.encoding import Encoder, load_tokenizer
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed; run: pip install 'dyncp[hf]'") from None
    return Encoder(
        processor.tokenizer if processor else load_tokenizer(args.tokenizer),
        template=template or getattr(processor, "chat_template", None),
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


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _losses(text: str) -> list[str]:
    for kind in _names(text):
        if kind not in _LOSSES:
            raise argparse.ArgumentTypeError(f"{kind!r} is none of {', '.join(_LOSSES)}")
    return _names(text)
