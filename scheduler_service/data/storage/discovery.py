"""Turns a path into the ordered list of files that hold one split's rows."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from scheduler_service.data.storage.splits import (
    ALL_SPLITS,
    check_one_dataset,
    choose_split,
    named_like_held_out,
    pick_split,
)
from scheduler_service.data.storage.stores import is_url
from scheduler_service.data.storage.trees import StoreTree, Tree, parts_of
from scheduler_service.errors import InputError

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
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
_DESCRIPTIONS = re.compile(
    r"README.*|LICENSE.*|_SUCCESS|state\.json|dataset_dict\.json|_chat\.json|.*\.(crc|chat)"
)
_HIDDEN = "a name that starts with . or _"
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})-of-(\d{5})")

NOT_DATA = "notes or metadata"  # the one reason for passing over a file that is not worth a warning


@dataclass(frozen=True)
class FoundFiles:
    tree: Tree
    root: Path  # the folder that names are relative to
    paths: list[Path]
    passed_over: dict[str, str]  # the reason, by relative name
    named_like_held_out: list[str]  # names such as "dev-docs", which are used all the same


def absolute(path: str) -> str:
    """An absolute path with its links kept: a hub snapshot links to blobs that have no suffix."""
    if is_url(path):
        return path
    return os.path.normpath(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111


def format_by_name(path: Path) -> str | None:
    """The format that a file's suffix claims, looking through a compression suffix."""
    return _FORMATS.get(_suffix(path))


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def find_files(path: str, split: str | None, *, or_text: bool = False) -> FoundFiles:
    """The files of `split` (by default train) under an absolute path or a URL.

    With `or_text`, plain text files count as data where there is nothing else.
    """
    tree = StoreTree(path) if is_url(path) else Tree()
    search = _FileSearch(tree, split, or_text)
    try:
        root, paths = search.run(Path(path))
    except InputError as error:
        raise InputError(tree.spelt(str(error))) from None
    unused = search.passed_over.keys() - {part for found in paths for part in parts_of(found)}
    passed_over = {
        os.path.relpath(left, root): search.passed_over[left] for left in _in_natural_order(unused)
    }
    doubtful = named_like_held_out(root, paths) if split is None and tree.is_dir(Path(path)) else []
    return FoundFiles(tree, root, paths, passed_over, doubtful)


class _FileSearch:
    """Finds the data files, and records in `passed_over` why each other file was left out."""

    def __init__(self, tree: Tree, split: str | None, or_text: bool) -> None:
        self._tree, self._split, self._or_text = tree, split, or_text
        self.passed_over: dict[Path, str] = {}

    def run(self, path: Path) -> tuple[Path, list[Path]]:
        """The folder that names are relative to, and the files."""
        tree = self._tree
        if tree.is_dir(path):
            return path, self._folder(path)
        if any(tree.exists(Path(f"{path}{suffix}")) for suffix in ("", ".idx", ".bin")):
            paths = self._with_index_for_bin([path if tree.exists(path) else Path(f"{path}.idx")])
            return path.parent, self._in_split(path.parent, paths) if self._split else paths
        if not glob.has_magic(str(path)):
            raise InputError(f"{path} does not exist; check the path")
        root = next(folder for folder in path.parents if not glob.has_magic(str(folder)))
        return root, self._glob(root, path)

    def _folder(self, root: Path) -> list[Path]:
        if self._tree.exists(root / "dataset_dict.json"):
            splits = chosen = self._listed(root / "dataset_dict.json", "splits")
            if self._split != ALL_SPLITS or ALL_SPLITS in splits:
                chosen = [pick_split(root, splits, self._split)]
            self.passed_over |= {root / name: f"split {name}" for name in {*splits} - {*chosen}}
            return [path for name in chosen for path in self._saved_dataset(root / name)]
        if self._tree.exists(root / "state.json"):
            if self._split not in (None, "train", ALL_SPLITS, root.name):
                raise InputError(f"{root} is a single split; it has no split named {self._split!r}")
            return self._saved_dataset(root)
        paths = self._data_files(root, self._walk(root))
        if not paths:
            raise InputError(
                f"{root} holds no data files; expected Arrow, Parquet, Megatron .bin/.idx, "
                "JSON Lines, CSV or .npy"
            )
        paths = self._in_split(root, paths)
        if self._split != ALL_SPLITS:
            check_one_dataset(root, paths)
        _check_none_missing(root, paths)
        return paths

    def _glob(self, root: Path, pattern: Path) -> list[Path]:
        files: set[Path] = set()
        for match in self._tree.glob(pattern):
            if any(map(_hidden, match.relative_to(root).parts)):
                self._pass_over(match, _HIDDEN)
            else:
                files.update(self._walk(match) if self._tree.is_dir(match) else [match])
        paths = self._data_files(root, files) or _in_natural_order(files)
        if not paths:
            raise InputError(f"no file matches {pattern}; check the pattern")
        return self._in_split(root, paths, accept_only_split=True)

    def _in_split(self, root: Path, paths: list[Path], **options: bool) -> list[Path]:
        paths, others = choose_split(root, paths, self._split, **options)
        self.passed_over |= {path: f"split {split}" for path, split in others.items()}
        return paths

    def _saved_dataset(self, folder: Path) -> list[Path]:
        """What `save_to_disk` wrote. The folder may also hold stale shards and cached maps."""
        names = self._listed(folder / "state.json", "_data_files", "filename")
        if not names:
            raise InputError(f"{folder} has no usable rows: state.json lists no files")
        for path in (folder / name for name in names):
            if not self._tree.exists(path):
                raise InputError(f"{path} is listed in state.json but missing; copy it again")
        _, folders, files = next(self._tree.walk(folder))
        for name in {*folders, *files} - {*names}:
            self._pass_over(folder / name, "not listed in state.json")
        return [folder / name for name in names]

    def _listed(self, path: Path, key: str, field: str | None = None) -> list[str]:
        try:
            entries = json.loads(self._tree.read(path))[key]
            return [str(entry if field is None else entry[field]) for entry in entries]
        except InputError:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} does not list {key} as save_to_disk writes them ({error}); "
                "save the dataset again"
            ) from None

    def _walk(self, root: Path) -> Iterator[Path]:
        for folder, folders, names in self._tree.walk(root):
            for name in filter(_hidden, (*folders, *names)):
                self._pass_over(folder / name, _HIDDEN)
            folders[:] = sorted(name for name in folders if not _hidden(name))
            if "state.json" in names and any(name.endswith(".arrow") for name in names):
                yield from self._saved_dataset(folder)
                for name in folders:
                    self.passed_over.pop(folder / name)  # they are walked all the same
            else:
                yield from (folder / name for name in names if not _hidden(name))

    def _data_files(self, root: Path, paths: Iterable[Path]) -> list[Path]:
        """Leaves out what tools put beside data: notes, metadata and cached `map` results."""
        by_format: dict[str, list[Path]] = {}
        texts = []
        for path in paths:
            format = format_by_name(path) if path.suffix else _MAGICS.get(self._tree.read(path, 4))
            if re.fullmatch(r"cache-\w+\.arrow", path.name):
                self._pass_over(path, "a cached result of `map`")
            elif format is None or path.name in _METADATA:
                self._pass_over(path, "no suffix of a format that is read")
                if self._or_text and _suffix(path) in TEXT_SUFFIXES:
                    texts.append(path)
            else:
                by_format.setdefault(format, []).append(path)
        if texts and not by_format:
            notes = {path for path in texts if self.passed_over[path] == NOT_DATA}
            self.passed_over |= dict.fromkeys(notes, "named like a note on the data")
            return _in_natural_order({*texts} - notes)
        if len(by_format) > 1 and "jsonl" not in by_format:
            for path in by_format.pop("json", []):
                self._pass_over(path, "JSON beside another format")
        if len(by_format) > 1:
            examples = [min(found) for found in by_format.values()]
            raise InputError(
                f"{root} mixes formats ({', '.join(sorted(path.name for path in examples))}); "
                f"choose one with a glob, such as '{examples[0].parent}/*{examples[0].suffix}'"
            )
        return _in_natural_order(self._with_index_for_bin(next(iter(by_format.values()), [])))

    def _with_index_for_bin(self, paths: list[Path]) -> list[Path]:
        named = {path.with_suffix(".idx") if path.suffix == ".bin" else path for path in paths}
        for part in (part for path in named if path.suffix == ".idx" for part in parts_of(path)):
            if not self._tree.exists(part):
                raise InputError(f"{part} is missing; Megatron data needs both .bin and .idx")
        return list(named)

    def _pass_over(self, path: Path, reason: str) -> None:
        is_data = format_by_name(path) not in (None, "json")
        described = path.name in _METADATA or _DESCRIPTIONS.fullmatch(path.name)
        routine = not is_data and (described or path.name.startswith("."))
        self.passed_over[path] = NOT_DATA if routine else reason


def _hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Fingerprints depend on this, so it follows no library's or locale's rules."""

    def key(path: Path) -> tuple[list[int | str], str]:
        pieces = re.split(r"([0-9]+)", str(path))
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], str(path)

    return sorted(paths, key=key)


def _check_none_missing(root: Path, paths: list[Path]) -> None:
    """Counts files named like train-00003-of-00008, to catch a missing or a stale shard."""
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
