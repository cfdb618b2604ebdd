"""The files under a path, on disk or in a store, behind the few questions that discovery asks."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from scheduler_service.data.storage.cache import Cache
from scheduler_service.data.storage.progress import Advance
from scheduler_service.data.storage.stores import Store, StoredObject
from scheduler_service.errors import InputError

Level = tuple[Path, list[str], list[str]]  # a folder, its folders and its files, as in os.walk


@dataclass(frozen=True)
class DataFile:
    """One file of rows, on disk. `name` is relative to the dataset, and is what messages show."""

    path: Path
    name: str
    copied_from: tuple[StoredObject, ...] = ()  # one for each of `parts`, if they are copies

    @property
    def parts(self) -> tuple[DataFile, ...]:
        """Every file that these rows depend on, the one that holds the tokens last."""
        if self.path.suffix != ".idx":
            return (self,)
        tokens = self.path.with_suffix(".bin"), f"{self.name[:-4]}.bin", self.copied_from[1:]
        return DataFile(self.path, self.name, self.copied_from[:1]), DataFile(*tokens)


class Tree:
    """The local file system."""

    def exists(self, path: Path) -> bool:
        return path.exists()

    def is_dir(self, path: Path) -> bool:
        return path.is_dir()

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def read(self, path: Path, size: int = -1) -> bytes:
        with path.open("rb") as file:
            return file.read(size)

    def glob(self, pattern: Path) -> list[Path]:
        return list(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207

    def walk(self, root: Path) -> Iterator[Level]:
        """Top down. The caller may take folders out of a level, which are then not entered."""

        def fail(error: OSError) -> None:
            raise error

        seen = set()
        for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # a link back into the tree
                folders.clear()
                continue
            seen.add(real)
            yield Path(folder), folders, names

    def on_disk(self, file: DataFile, advance: Advance) -> DataFile:
        if file.path.exists() and not file.path.is_file():
            raise InputError(f"{file.path} is not a regular file; save the data to one first")
        return file

    def spelt(self, message: str) -> str:
        """A message about these paths, with them written as the user does."""
        return message


class StoreTree(Tree):
    """One listing of a store. As a Path, s3://bucket/key is s3:/bucket/key."""

    def __init__(self, url: str, cache: Cache) -> None:
        self._store, self._cache = Store(url), cache
        key = url.split("://", 1)[1].rstrip("/")
        fixed = re.split(r"/[^/]*[*?[]", key)[0]
        self._sizes = self._store.sizes(fixed)
        if not self._sizes or fixed.endswith(
            (".bin", ".idx")
        ):  # one of Megatron's pair, or neither
            for suffix in (".bin", ".idx"):
                self._sizes |= self._store.sizes(re.sub(r"\.(bin|idx)$", "", fixed) + suffix)
        self._keys = {Path(f"{self._store.scheme}:", key): key for key in self._sizes}
        self._folders: dict[Path, set[Path]] = {}
        for path in self._keys:
            for child, folder in zip((path, *path.parents), path.parents, strict=False):
                self._folders.setdefault(folder, set()).add(child)

    def exists(self, path: Path) -> bool:
        return path in self._keys or path in self._folders

    def is_dir(self, path: Path) -> bool:
        return path in self._folders

    def size(self, path: Path) -> int:
        return self._sizes[self._keys[path]]

    def read(self, path: Path, size: int = -1) -> bytes:
        if path not in self._keys:
            raise FileNotFoundError(path)
        stop = self.size(path) if size < 0 else min(size, self.size(path))
        return b"".join(self._store.blocks(self._keys[path], stop))

    def glob(self, pattern: Path) -> list[Path]:
        paths = {*self._keys, *self._folders}
        return [path for path in paths if _matches(path.parts, pattern.parts)]

    def walk(self, root: Path) -> Iterator[Level]:
        folders = [child.name for child in self._folders[root] if self.is_dir(child)]
        names = [child.name for child in self._folders[root] if not self.is_dir(child)]
        yield root, folders, names
        for name in folders:
            yield from self.walk(root / name)

    def on_disk(self, file: DataFile, advance: Advance) -> DataFile:
        keys, store = [self._keys[part.path] for part in file.parts], self._store
        objects = tuple(
            StoredObject(f"{store.scheme}://{key}", self._sizes[key], store.version(key))
            for key in keys
        )
        folder = self._cache.entry("objects", [(each.url, each.version) for each in objects])
        copy = DataFile(folder / file.path.name, file.name, objects)
        for stored, part in zip(objects, copy.parts, strict=True):
            stored.fetch(part.path, self._cache, advance, store)
        return copy

    def spelt(self, message: str) -> str:
        return re.sub(rf"\b{self._store.scheme}:/(?!/)", r"\g<0>/", message)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` matches, with ** for any number of folders."""
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return (
        bool(parts)
        and fnmatch.fnmatchcase(parts[0], pattern[0])
        and _matches(parts[1:], pattern[1:])
    )
