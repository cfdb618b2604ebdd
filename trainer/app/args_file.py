"""Expands `--args-file FILE` into the flags that the file holds."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from scheduler_service.errors import InputError

ARGS_FILE = "--args-file"
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")  # group 1 is quoted text, which stays


def with_files_read(argv: Sequence[str]) -> Iterator[str]:
    words = iter(argv)
    for word in words:
        flag, _, path = word.partition("=")
        if flag == ARGS_FILE:
            yield from _read_words(Path(path or next(words, "")))
        else:
            yield word


def _read_words(path: Path) -> list[str]:
    """Split as a shell would, with its quotes, comments and continued lines, but no variables."""
    try:
        text = _COMMENT.sub(r"\1", path.read_text("utf-8-sig"))
        if "\0" in text:
            raise ValueError("it holds NUL characters, as UTF-16 does")
        words = shlex.split(re.sub(r"\\[ \t]*(\n|\Z)", " ", text))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {ARGS_FILE} {path} ({error}); give a UTF-8 file of flags"
        ) from error
    if any(word.partition("=")[0] == ARGS_FILE for word in words):
        raise InputError(f"{path} names another {ARGS_FILE}; give both on the command line")
    if variable := re.search(r"\$\{?\w+\}?", re.sub("'[^']*'", "", text)):
        raise InputError(
            f"{path} holds {variable[0]}, and no shell expands it there; write the value out, "
            "or put it in single quotes if it is meant as it stands"
        )
    return words
