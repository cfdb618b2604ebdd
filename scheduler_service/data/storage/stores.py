"""Object stores and the Hugging Face hub, and copies of their objects in the cache.

The clients page through listings and retry failed requests themselves.
"""

from __future__ import annotations

import abc
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, cast

from scheduler_service.data.storage.cache import Cache
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

_BLOCK_BYTES = 1 << 24  # of one request, and so the most that a retry repeats
_S3_ATTEMPTS = 6
_GCS_RETRY_SECONDS = 60
_FIXES = {
    "s3": "check the path, the credentials, and AWS_ENDPOINT_URL and AWS_REGION",
    "gs": "check the path and GOOGLE_APPLICATION_CREDENTIALS",
    "hf": "check the path (hf://datasets/OWNER/NAME[@REVISION]/FOLDER) and HF_TOKEN",
}


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", path) is not None


class Store(abc.ABC):
    """A bucket or the hub. A key is a URL without its scheme. Call it under `explaining`."""

    @abc.abstractmethod
    def sizes(self, key: str) -> dict[str, int]:
        """The object at a key, or else all objects below it; empty if there are none."""

    @abc.abstractmethod
    def version(self, key: str) -> str:
        """Changes whenever the object's content does."""

    @abc.abstractmethod
    def open(self, key: str) -> IO[bytes]: ...


class _BucketStore(Store):
    def __init__(self, scheme: str, bucket: str) -> None:
        from pyarrow import fs

        self._api = fs
        if scheme == "s3":
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
            self._files = fs.S3FileSystem(
                endpoint_override=endpoint,
                region=(region or "us-east-1") if endpoint else fs.resolve_s3_region(bucket),
                connect_timeout=10,
                request_timeout=60,
                retry_strategy=fs.AwsStandardS3RetryStrategy(_S3_ATTEMPTS),
            )
            return
        options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=_GCS_RETRY_SECONDS)}
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            protocol, _, host = emulator.rpartition("://")
            options.update(anonymous=True, scheme=protocol or "http", endpoint_override=host)
        self._files = fs.GcsFileSystem(**options)

    def sizes(self, key: str) -> dict[str, int]:
        found = [self._files.get_file_info(key)]
        if found[0].type == self._api.FileType.Directory:
            found = self._files.get_file_info(self._api.FileSelector(key, recursive=True))
        return {info.path: info.size for info in found if info.is_file}

    def version(self, key: str) -> str:
        if self._files.type_name == "s3":  # S3's modification times are only whole seconds
            with self._files.open_input_file(key) as file:
                return repr((file.size(), file.metadata().get("ETag")))
        info = self._files.get_file_info(key)
        return repr((info.size, info.mtime_ns))

    def open(self, key: str) -> IO[bytes]:
        return cast("IO[bytes]", self._files.open_input_stream(key, compression=None))


class _HubStore(Store):
    def __init__(self) -> None:
        try:
            from huggingface_hub import HfFileSystem
        except ImportError:
            raise InputError("hf:// paths need the hub's client: pip install 'dyncp[hf]'") from None
        endpoint = os.environ.get("HF_ENDPOINT")
        self._files: Any = HfFileSystem(endpoint=endpoint, skip_instance_cache=True)

    def sizes(self, key: str) -> dict[str, int]:
        self._files.resolve_path(key)  # says which of repository and revision is missing
        if self._files.isfile(key):
            return {key: self._files.size(key)}
        if not self._files.isdir(key):
            return {}
        return {path: info["size"] for path, info in self._files.find(key, detail=True).items()}

    def version(self, key: str) -> str:
        return str(self._files.info(key, refresh=True, expand_info=True)["blob_id"])

    def open(self, key: str) -> IO[bytes]:
        return cast("IO[bytes]", self._files.open(key, cache_type="none"))


def connect(url: str) -> Store:
    """A client for the store that a URL points into."""
    scheme, key = url.split("://", 1)
    bucket = key.split("/")[0]
    if scheme not in _FIXES:
        raise InputError(
            f"{scheme}:// is not read; use s3://, gs:// or hf://, or download the data"
        )
    if not re.fullmatch(r"[\w.-]+", bucket):  # the URL goes to ranks and logs, so no secrets
        raise InputError(
            f"a path in {scheme}:// must begin with a plain name, such as a bucket's; "
            "give credentials in the environment"
        )
    with explaining(url):
        return _HubStore() if scheme == "hf" else _BucketStore(scheme, bucket)


@contextlib.contextmanager
def explaining(url: str) -> Iterator[str]:
    """Yields the URL's key, and turns a client's errors into InputErrors that name the URL."""
    scheme, key = url.split("://", 1)
    try:
        yield key
    except InputError:
        raise
    except Exception as error:  # each client has exceptions of its own
        cause = " ".join(str(error).split()).rstrip(".")[:400] or type(error).__name__
        raise InputError(f"cannot read {url}: {cause}; {_FIXES[scheme]}") from None


@dataclass(frozen=True)
class StoredObject:
    """One version of an object."""

    url: str
    size: int
    version: str

    def fetch(self, path: Path, cache: Cache, advance: Advance, store: Store | None = None) -> None:
        """Copies it to `path` in the cache, unless another process has, or is at it."""

        def fetched() -> bool | None:
            return (path.exists() and path.stat().st_size == self.size) or None

        def copy() -> bool:
            with cache.writing(path, durable=True) as file:
                for block in self._blocks(store or connect(self.url)):
                    advance(file.write(block))
            return True

        cache.once(path, fetched, copy, advance)

    def _blocks(self, store: Store) -> Iterator[bytes]:
        with explaining(self.url) as key, store.open(key) as file:
            left = self.size
            while left and (block := file.read(min(_BLOCK_BYTES, left))):
                yield block
                left -= len(block)
            if left or store.version(key) != self.version:
                raise InputError(
                    f"{self.url} has changed since it was listed; start again once nothing "
                    "writes to it"
                )
