"""Files of lengths alone: NumPy arrays, and CSV with any usual separator and header."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from tokenize import TokenError

import numpy as np

from scheduler_service.data.formats.columns import LENGTH_NAMES
from scheduler_service.data.formats.documents import Origin
from scheduler_service.data.formats.rows import CHUNK_ROWS, chunk_of_lengths
from scheduler_service.data.formats.text import line_blocks, trimmed
from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import MAX_LENGTH, Chunk, Columns
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

_SEPARATORS = "\t;|, "
_LINES_ABOVE_HEADER = 30
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,][0-9]{3})+")
_SUMMARY = re.compile(r"(grand |sub)?total|sum|mean|average", re.IGNORECASE)


@dataclass(frozen=True)
class _Table:
    separator: str
    first_line: int  # of the data
    width: int
    index: int | None  # of the lengths; None when one line holds them all
    name: str = "length"
    others: tuple[str, ...] = ()


def read_npy(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    column = source.column
    fix = "save one length per row with numpy.save; tokens belong in Arrow or Parquet"
    if column not in (None, "length"):
        raise InputError(f"{path} is one array of lengths, with no {column!r}; leave --column out")
    try:
        array = np.lib.format.open_memmap(path, "r")  # never unpickles
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a whole array of numbers ({error}); {fix}") from None
    if array.dtype.kind not in "iuf" or array.ndim == 0 or array.size != len(array):
        raise InputError(f"{path} holds {array.dtype} in shape {array.shape}; {fix}")
    origin = Origin(path, "row", range(len(array)))
    for start in range(0, len(array), CHUNK_ROWS):
        part = np.asarray(array[start : start + CHUNK_ROWS]).reshape(-1)
        yield chunk_of_lengths(
            part, None, Columns(lengths="length"), origin.slice(start, len(part))
        )
        advance(part.nbytes)


def read_csv(path: Path, source: DataSource, advance: Advance) -> Iterator[Chunk]:
    blocks = line_blocks(path, advance)
    lines = itertools.chain.from_iterable(block for _, block in blocks)
    head = []
    for line in lines:
        head.append(line)
        if len(head) >= _LINES_ABOVE_HEADER and sum(map(_has_content, head[-3:])) > 1:
            break
    if not any(map(_has_content, head)):
        return
    table = _find_table(path, head, source.column)
    columns = Columns(lengths=table.name, passed_over=table.others)
    found = _numbered_lengths(path, itertools.chain(head[table.first_line - 1 :], lines), table)
    while part := list(itertools.chain.from_iterable(itertools.islice(found, CHUNK_ROWS))):
        numbers, lengths, like_comment = np.array(part, np.int64).reshape(-1, 3).T
        chunk = chunk_of_lengths(lengths, None, columns, Origin(path, "line", numbers))
        yield replace(chunk, corrected=bool(lengths[like_comment > 0].any()))


def _has_content(line: str) -> bool:
    """False for blank lines, comments, rows of empty cells and Excel's note of the separator."""
    text = trimmed(line).strip(_SEPARATORS + '"')
    return bool(text) and not re.match(r"#(\s|#|$)|sep=.?$", text)


def _cells(line: str, separator: str) -> list[str]:
    text = trimmed(line) if separator == " " else line.rstrip("\n")
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [text]
    return [trimmed(cell) for cell in cells]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.lower()).strip("#_")


def _find_table(path: Path, head: list[str], column: str | None) -> _Table:
    """Looks for a header that names the lengths, below any title; else goes by the first line."""
    content = [(number, line) for number, line in enumerate(head, 1) if _has_content(line)]
    wanted = LENGTH_NAMES if column is None else (_plain(column),)
    for number, line in content:
        if all(_NUMBER.fullmatch(cell) for cell in re.split(r"[\s;|,\"]+", trimmed(line)) if cell):
            break
        for separator in ",;\t| ":
            cells = _cells(line, separator)
            named = [i for i, cell in enumerate(cells) if _plain(cell) in wanted]
            if named and separator == " ":  # it may only be a title, such as "token length"
                below = next((_cells(text, " ") for later, text in content if later > number), [])
                if len(below) != len(cells) or not below[named[0]].isdigit():
                    continue
            if len(named) > 1:
                raise InputError(
                    f"{path}, line {number}: several columns could be meant: "
                    f"{', '.join(cells[i] for i in named)}; choose one with --column"
                )
            if named:
                name = cells[named[0]]
                others = tuple(cell for cell in cells if cell and cell != name)
                table = _Table(separator, number + 1, len(cells), named[0], name, others)
                _refuse_rows_above(path, content, table)
                return table
    return _unnamed_table(path, content, column)


def _refuse_rows_above(path: Path, content: list[tuple[int, str]], table: _Table) -> None:
    """One row above a header may be a note, such as "Year,2024". Several are a table."""
    above = [(n, _cells(line, table.separator)) for n, line in content if n < table.first_line - 1]
    if len(above) > 1 and all(_is_row(cells, table) for _, cells in above):
        raise InputError(
            f"{path}, line {above[0][0]}: rows stand above the header on line "
            f"{table.first_line - 1}; move the header to the top, or remove them"
        )


def _is_row(cells: list[str], table: _Table) -> bool:
    """Whether a line has the table's cells, and a length or a null where the length goes."""
    if table.index is None or len(cells) < table.width or any(cells[table.width :]):
        return False
    cell = trimmed(cells[table.index])
    return bool(_NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell)) or cell.lower() in _MISSING[1:]


def _unnamed_table(path: Path, content: list[tuple[int, str]], column: str | None) -> _Table:
    number, line = content[0]
    separator = next((s for s in _SEPARATORS[:-1] if len(_cells(line, s)) > 1), ",")
    if re.fullmatch(r"[0-9]+( +[0-9]+)+", trimmed(line)):
        separator = " "
    cells = _cells(line, separator)
    filled = [i for i, cell in enumerate(cells) if cell]
    bare_series = cells == ["", "0"]  # the header that pandas writes for a Series
    is_header = bare_series or all(_could_be_name(cells[i]) for i in filled)
    # Without a header, a row that begins like a comment may come before the first plain one.
    first_line = number + 1 if is_header else 1
    if column is not None and column.isdecimal() and 1 <= int(column) <= len(cells):
        return _Table(separator, first_line, len(cells), int(column) - 1, f"column {column}")
    if column is None and len(filled) <= 1:
        return _Table(separator, first_line, len(cells), filled[0] if filled else 0)
    one_number = _GROUPED.fullmatch(trimmed(line))
    if column is None and len(content) == 1 and not is_header and not one_number:
        return _Table(separator, first_line, len(cells), None)
    fault = "no usual name for lengths" if column is None else f"no column {column!r}"
    raise InputError(
        f"{path}, line {number}: there is {fault} among {', '.join(map(repr, cells))[:200]}; "
        "pass the column's name, or its number from 1, as --column. "
        "Write numbers without thousands separators, and tokenize text with `dyncp prepare`"
    )


def _could_be_name(cell: str) -> bool:
    """A spoilt first row, such as "inf" or "about 120", must not vanish as a header."""
    is_value = cell.lower() in (*_MISSING, "inf", "infinity") or re.search(r"\b\d", cell)
    return not is_value and re.match(r"\w", cell) is not None


def _numbered_lengths(
    path: Path, lines: Iterator[str], table: _Table
) -> Iterator[tuple[int, int, bool]]:
    """(line, length, whether it begins like a comment) for each row; a missing length is 0."""
    if table.separator == " ":
        lines = map(trimmed, lines)
    reader = csv.reader(lines, delimiter=table.separator, skipinitialspace=True, strict=True)
    width, index = table.width, table.index
    number, last_number, last_cells = table.first_line, 0, []
    try:
        for cells in reader:
            cell = cells[index] if len(cells) == width and index is not None else ""
            if cell.isdigit() and cell.isascii() and len(cell) < 10 and cells[0][:2] != "# ":
                yield number, int(cell), False
                last_number, last_cells = number, cells
            elif (content := _has_content(table.separator.join(cells))) or _is_row(cells, table):
                for length in _lengths_in(list(map(trimmed, cells)), table):
                    yield number, length, not content
                last_number, last_cells = number, cells
            number = table.first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; check the quotes on it") from None
    except _BadRowError as error:
        raise InputError(f"{path}, line {number}: {error}") from None
    if last_cells and _SUMMARY.fullmatch(label := last_cells[0].strip(" :")):
        raise InputError(
            f"{path}, line {last_number}: {label!r} looks like a summary of the rows; remove it"
        )


class _BadRowError(Exception):
    """What is wrong with a row, before its line is known."""


def _lengths_in(cells: list[str], table: _Table) -> list[int]:
    if table.index is None:
        return [_length(cell) for cell in cells if cell]
    if len(cells) < table.width or any(cells[table.width :]):
        raise _BadRowError(
            f"{len(cells)} cells where the first row has {table.width}; give every row the same "
            "columns, and write numbers without thousands separators"
        )
    return [_length(cells[table.index])]


def _length(cell: str) -> int:
    if cell.lower() in _MISSING:
        return 0
    if _GROUPED.fullmatch(cell):
        raise _BadRowError(f"{cell!r} is ambiguous; write it without a thousands separator")
    if _NUMBER.fullmatch(cell):
        value = Decimal(cell.replace(",", "."))
        # A spreadsheet shows 1048576 as 1.05E+06, and saves what it shows.
        in_full = len(value.as_tuple().digits) > value.adjusted()
        if in_full and 0 <= value <= MAX_LENGTH and value == int(value):
            return int(value)
    raise _BadRowError(
        f"{cell[:40]!r} is not a length; write a whole number from 0 to {MAX_LENGTH} in full"
    )
