"""Files on disk and in stores, behind one interface.

The walk and the glob are not fsspec's, which silently leave out whatever lies in a linked folder.
"""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from scheduler_service.data.storage.cache import Cache, Stamp, check_not_written
from scheduler_service.data.storage.progress import Advance, ignore_progress, map_in_threads
from scheduler_service.data.storage.stores import BLOCK_BYTES, StoredObject, connect, explaining
from scheduler_service.errors import InputError
from scheduler_service.text import plain

Level = tuple[Path, list[str], list[str]]  # a folder, its folders and its files, as in os.walk


def parts_of(path: Path) -> tuple[Path, ...]:
    """The files that hold a path's rows: itself, and for a Megatron index also the tokens."""
    return (path, path.with_suffix(".bin")) if path.suffix == ".idx" else (path,)


class DataFile:
    """A file on disk, or the cache's copy of a stored object, and the content that it must keep.

    Attributes:
        name: Relative to the dataset. Messages about rows show it.
        location: The full path or URL of the original.
        digest, stamp: Set by `take_digest`.
    """

    def __init__(
        self, path: Path, name: str, cache: Cache, original: StoredObject | None = None
    ) -> None:
        self.path, self.name, self._cache, self._original = path, name, cache, original
        self.location = original.url if original else str(path)
        self.digest = ""
        self.size = original.size if original else path.stat().st_size

    def take_digest(self, advance: Advance) -> None:
        self.digest, self.stamp = self._current_digest(advance)

    def _current_digest(self, advance: Advance) -> tuple[str, Stamp]:
        if self._original:  # fetches it again if the copy is gone or damaged
            return self._original.fetch(self.path, self._cache, advance)
        return self._cache.digest(self.path, advance)

    def check_not_written(self) -> None:
        """For the end of a pass over the file, which even a write that was undone would spoil."""
        if self._original:  # a copy is only ever replaced whole
            self.check_unchanged()
        else:
            check_not_written(self.path, self.stamp)

    def check_unchanged(self) -> None:
        """Costs one stat, unless the file was touched: then its content decides."""
        if self.stamp.holds_for(self.path):
            return
        try:
            if self._original or self.path.stat().st_size == self.stamp.size:
                digest, stamp = self._current_digest(ignore_progress)
                if digest == self.digest:
                    self.stamp = stamp
                    return
            cause = "has changed"
        except OSError as error:
            cause = f"has become unreadable ({error.strerror})"
        raise InputError(
            f"{plain(self.location)} {cause} since it was opened; "
            "restore it, or start again on the new data"
        )


class Tree:
    """The local file system."""

    def exists(self, path: Path) -> bool:
        return path.exists()

    def is_dir(self, path: Path) -> bool:
        return path.is_dir()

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

    def on_disk(
        self, root: Path, paths: list[Path], cache: Cache, label: str | None
    ) -> list[tuple[DataFile, ...]]:
        """The parts of each path, named relative to `root`. A `label` shows any fetching."""
        for path in paths:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file; save the data to one first")
        return [
            tuple(DataFile(part, os.path.relpath(part, root), cache) for part in parts_of(path))
            for path in paths
        ]

    def spelt(self, message: str) -> str:
        """A message about these paths, with them written as the user does."""
        return message


class StoreTree(Tree):
    """A store, as far as it has been listed. As a Path, s3://bucket/key is s3:/bucket/key."""

    def __init__(self, url: str) -> None:
        self._store, self._scheme = connect(url), url.split("://")[0]
        self._listed: list[Path] = []
        self._objects: dict[Path, StoredObject] = {}
        self._folders: dict[Path, set[Path]] = {}
        self.exists(Path(re.split(r"/[^/]*[*?[]", url)[0]))  # lists all that a glob can match

    def exists(self, path: Path) -> bool:
        if not any(map(path.is_relative_to, self._listed)):
            self._listed.append(path)
            with explaining(self.spelt(str(path))) as prefix:
                listing = self._store.objects(prefix)
            for key, (size, version) in listing.items():
                found = Path(f"{self._scheme}:", key)
                self._objects[found] = StoredObject(f"{self._scheme}://{key}", size, version)
                for child, folder in itertools.pairwise((found, *found.parents)):
                    self._folders.setdefault(folder, set()).add(child)
        return path in self._objects or path in self._folders

    def is_dir(self, path: Path) -> bool:
        return path in self._folders

    def read(self, path: Path, size: int = -1) -> bytes:
        if path not in self._objects:
            raise FileNotFoundError(path)
        with explaining(self._objects[path].url) as key:
            if size > 0:
                return next(self._store.blocks(key, size), b"")
            return b"".join(self._store.blocks(key, BLOCK_BYTES))

    def glob(self, pattern: Path) -> list[Path]:
        paths = {*self._objects, *self._folders}
        return [path for path in paths if _matches(path.parts, pattern.parts)]

    def walk(self, root: Path) -> Iterator[Level]:
        folders = [child.name for child in self._folders[root] if self.is_dir(child)]
        names = [child.name for child in self._folders[root] if not self.is_dir(child)]
        yield root, folders, names
        for name in folders:
            yield from self.walk(root / name)

    def on_disk(
        self, root: Path, paths: list[Path], cache: Cache, label: str | None
    ) -> list[tuple[DataFile, ...]]:
        def versioned(path: Path, advance: Advance) -> dict[Path, StoredObject]:
            return {part: self._objects[part].versioned(self._store) for part in parts_of(path)}

        def fetch(objects: dict[Path, StoredObject], advance: Advance) -> tuple[DataFile, ...]:
            folder = cache.entry("objects", [(each.url, each.version) for each in objects.values()])
            for part, stored in objects.items():
                stored.fetch(folder / part.name, cache, advance, self._store)
            return tuple(
                DataFile(folder / part.name, os.path.relpath(part, root), cache, stored)
                for part, stored in objects.items()
            )

        # Fetching can take hours, so all versions are noted first, to notice any change meanwhile.
        files = map_in_threads(versioned, paths, None, 0)
        total = sum(each.size for objects in files for each in objects.values())
        return map_in_threads(fetch, files, label and f"Fetching {label}", total, staggered=True)

    def spelt(self, message: str) -> str:
        return re.sub(rf"\b{self._scheme}:/(?!/)", r"\g<0>/", message)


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
