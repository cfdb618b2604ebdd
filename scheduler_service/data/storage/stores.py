"""Object stores and the Hugging Face hub, and copies of their objects in the cache.

The clients page through listings and retry failed requests themselves.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, cast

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


class _Client(Protocol):
    """A key is a URL without its scheme."""

    def sizes(self, key: str) -> dict[str, int]:
        """The object at a key, or else all objects below it; empty if there are none."""

    def version(self, key: str) -> str:
        """Changes whenever the object's content does."""

    def open(self, key: str) -> IO[bytes]: ...


class _Bucket:
    def __init__(self, scheme: str, bucket: str) -> None:
        from datetime import timedelta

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
        if self._files.type_name == "s3":  # its times are whole seconds
            with self._files.open_input_file(key) as file:
                return repr((file.size(), file.metadata().get("ETag")))
        info = self._files.get_file_info(key)
        return repr((info.size, info.mtime_ns))

    def open(self, key: str) -> IO[bytes]:
        return cast("IO[bytes]", self._files.open_input_stream(key, compression=None))


class _Hub:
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


class Store:
    """The bucket or hub that a URL points into. Its faults are InputErrors that name the URL."""

    def __init__(self, url: str) -> None:
        self.scheme, key = url.split("://", 1)
        bucket = key.split("/")[0]
        if self.scheme not in _FIXES:
            raise InputError(
                f"{self.scheme}:// is not read; use s3://, gs:// or hf://, or download the data"
            )
        if not re.fullmatch(r"[\w.-]+", bucket):  # the URL goes to ranks and logs, so no secrets
            raise InputError(
                f"a path in {self.scheme}:// must begin with a plain name, such as a bucket's; "
                "give credentials in the environment"
            )
        with self._explaining(key):
            self._client: _Client = _Hub() if self.scheme == "hf" else _Bucket(self.scheme, bucket)

    def sizes(self, key: str) -> dict[str, int]:
        with self._explaining(key):
            return self._client.sizes(key)

    def version(self, key: str) -> str:
        with self._explaining(key):
            return self._client.version(key)

    def blocks(self, key: str, size: int) -> Iterator[bytes]:
        """The first `size` bytes of an object."""
        with self._explaining(key), self._client.open(key) as file:
            for start in range(0, size, _BLOCK_BYTES):
                yield file.read(min(_BLOCK_BYTES, size - start))

    @contextlib.contextmanager
    def _explaining(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # each client has exceptions of its own
            cause = " ".join(str(error).split()).rstrip(".")[:400] or type(error).__name__
            raise InputError(
                f"cannot read {self.scheme}://{key}: {cause}; {_FIXES[self.scheme]}"
            ) from None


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
            source, key = store or Store(self.url), self.url.split("://", 1)[1]
            with cache.writing(path, durable=True) as file:
                for block in source.blocks(key, self.size):
                    advance(file.write(block))
                if file.tell() != self.size or source.version(key) != self.version:
                    raise InputError(
                        f"{self.url} has changed since it was listed; start again once nothing "
                        "writes to it"
                    )
            return True

        cache.once(path, fetched, copy, lambda: advance(0))
