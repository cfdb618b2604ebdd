"""Turns a path into the ordered list of files that hold one split's rows."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from scheduler_service.data.storage.splits import check_one_dataset, choose_split, pick_split
from scheduler_service.errors import InputError

_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".lz4")
_FORMATS = {
    **dict.fromkeys((".arrow", ".arrows", ".ipc", ".feather", ".stream", ".arrow_file"), "arrow"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".bin", ".idx"), "megatron"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".npy": "npy",
    ".json": "json",
}
_MAGICS = {b"ARRO": "arrow", b"\xff\xff\xff\xff": "arrow", b"PAR1": "parquet"}
_METADATA = ("dataset_info.json", "dataset_infos.json", "metadata.json", "config.json")
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})-of-(\d{5})")


@dataclass(frozen=True)
class DataFile:
    """One file of rows. `name` is relative to the dataset, and is what messages show."""

    path: Path
    name: str

    @property
    def parts(self) -> tuple[DataFile, ...]:
        """Every file that these rows depend on, the one that holds the tokens last."""
        if self.path.suffix != ".idx":
            return (self,)
        return self, DataFile(self.path.with_suffix(".bin"), f"{self.name[:-4]}.bin")


def absolute(path: str) -> str:
    """An absolute path with its links kept: a hub snapshot links to blobs that have no suffix."""
    return os.path.normpath(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111


def format_by_name(path: Path) -> str | None:
    """The format that a file's suffix claims, looking through a compression suffix."""
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return _FORMATS.get(plain.suffix.lower())


def find_files(path: str, split: str | None) -> list[DataFile]:
    """The files of `split` (by default train, where there are splits) under an absolute path."""
    root = Path(path)
    if root.is_dir():
        paths = _folder_files(root, split)
    elif root.exists() or Path(f"{path}.idx").exists() or Path(f"{path}.bin").exists():
        named = root if root.exists() else Path(f"{path}.idx")
        if not named.is_file() and named.exists():
            raise InputError(f"{path} is not a regular file; save the data to one first")
        root, paths = root.parent, _with_index_for_bin([named])
        if split is not None:
            paths = choose_split(root, paths, split)
    elif glob.has_magic(path):
        while glob.has_magic(str(root)):
            root = root.parent
        paths = _glob_files(root, path, split)
    else:
        remote = re.search(r"/(s3|gs|hf|https?):/", path)
        fix = "download or mount it, as URLs are not read" if remote else "check the path"
        raise InputError(f"{path} does not exist; {fix}")
    return [DataFile(found, os.path.relpath(found, root)) for found in paths]


def _folder_files(root: Path, split: str | None) -> list[Path]:
    if (root / "dataset_dict.json").exists():
        splits = _listed(root / "dataset_dict.json", "splits")
        return _saved_dataset_files(root / pick_split(root, splits, split))
    if (root / "state.json").exists():
        if split not in (None, "train", root.name):
            raise InputError(f"{root} is a single split; it has no split named {split!r}")
        return _saved_dataset_files(root)
    paths = _data_files(root, _walk(root))
    if not paths:
        raise InputError(
            f"{root} holds no data files; expected Arrow, Parquet, Megatron .bin/.idx, "
            "JSON Lines, CSV or .npy"
        )
    paths = choose_split(root, paths, split)
    check_one_dataset(root, paths)
    _check_none_missing(root, paths)
    return paths


def _glob_files(root: Path, pattern: str, split: str | None) -> list[Path]:
    matches = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    files = {match for match in matches if not match.is_dir()}
    files.update(file for match in matches if match.is_dir() for file in _walk(match))
    visible = [file for file in files if not any(map(_hidden, file.relative_to(root).parts))]
    paths = _data_files(root, visible) or _in_natural_order(visible)
    if not paths:
        raise InputError(f"no file matches {pattern}; check the pattern")
    return choose_split(root, paths, split, lone_split_will_do=True)


def _saved_dataset_files(folder: Path) -> list[Path]:
    """What `save_to_disk` wrote. The folder may also hold stale shards and cached maps."""
    names = _listed(folder / "state.json", "_data_files", "filename")
    if not names:
        raise InputError(f"{folder} has no usable rows: state.json lists no files")
    for name in names:
        if not (folder / name).exists():
            raise InputError(f"{folder / name} is listed in state.json but missing; copy it again")
    return [folder / name for name in names]


def _listed(path: Path, key: str, field: str | None = None) -> list[str]:
    try:
        entries = json.loads(path.read_bytes())[key]
        return [str(entry if field is None else entry[field]) for entry in entries]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} does not list {key} as save_to_disk writes them ({error}); "
            "save the dataset again"
        ) from None


def _hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _walk(root: Path) -> Iterable[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # a link back into the tree
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _hidden(name))
        if "state.json" in names and any(name.endswith(".arrow") for name in names):
            yield from _saved_dataset_files(Path(folder))
        else:
            yield from (Path(folder, name) for name in names if not _hidden(name))


def _data_files(root: Path, paths: Iterable[Path]) -> list[Path]:
    """Leaves out what tools put beside data: notes, metadata and cached `map` results."""
    by_format: dict[str | None, list[Path]] = {}
    for path in paths:
        if path.name not in _METADATA and not re.fullmatch(r"cache-\w+\.arrow", path.name):
            format = format_by_name(path) if path.suffix else _format_by_magic(path)
            by_format.setdefault(format, []).append(path)
    by_format.pop(None, None)
    if len(by_format) > 1 and "jsonl" not in by_format:  # there, .json is metadata
        by_format.pop("json", None)
    if len(by_format) > 1:
        examples = [min(found) for found in by_format.values()]
        raise InputError(
            f"{root} mixes formats ({', '.join(sorted(path.name for path in examples))}); "
            f"choose one with a glob, such as '{examples[0].parent}/*{examples[0].suffix}'"
        )
    return _in_natural_order(_with_index_for_bin(next(iter(by_format.values()), [])))


def _format_by_magic(path: Path) -> str | None:
    with path.open("rb") as file:
        return _MAGICS.get(file.read(4))


def _with_index_for_bin(paths: list[Path]) -> list[Path]:
    named = {path.with_suffix(".idx") if path.suffix == ".bin" else path for path in paths}
    for index in (path for path in named if path.suffix == ".idx"):
        for part in (index, index.with_suffix(".bin")):
            if not part.exists():
                raise InputError(f"{part} is missing; Megatron data needs both .bin and .idx")
    return list(named)


def _in_natural_order(paths: list[Path]) -> list[Path]:
    def key(path: Path) -> tuple[list[int | str], str]:
        pieces = re.split(r"([0-9]+)", str(path))
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], str(path)

    return sorted(paths, key=key)


def _check_none_missing(root: Path, paths: list[Path]) -> None:
    """Names such as train-00003-of-00008 tell an interrupted download or a stale shard."""
    counts: dict[tuple[Path, str], list[int]] = {}
    for path in paths:
        if shard := _NUMBERED_SHARD.match(path.name):
            counts.setdefault((path.parent, shard[1]), []).append(int(shard[3]))
    for (folder, prefix), totals in counts.items():
        if set(totals) != {len(totals)}:
            claimed = " or ".join(map(str, sorted(set(totals))))
            raise InputError(
                f"{folder} holds {len(totals)} files named {prefix}*, but their names count "
                f"{claimed}; fetch the missing ones or remove stale ones. "
                f"To use them as they are, pass the glob '{root}/**'"
            )
