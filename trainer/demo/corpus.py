"""Real text with a long tail: the functions and classes of Python's standard library."""

from __future__ import annotations

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa


def definitions() -> Iterator[bytes]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = path.read_bytes()
        lines = source.splitlines(keepends=True)
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield b"".join(lines[node.lineno - 1 : node.end_lineno])


def write_corpus(path: Path) -> list[int]:
    """Write one row of byte tokens for each definition, and return the rows' lengths."""
    rows = [np.frombuffer(text, np.uint8) for text in definitions()]
    table = pa.table({"input_ids": pa.array(rows, pa.list_(pa.uint8()))})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
    return [len(row) for row in rows]
