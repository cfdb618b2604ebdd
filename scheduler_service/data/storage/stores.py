"""Object stores and the Hugging Face hub, and copies of their objects in the cache."""

from __future__ import annotations

import abc
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import xxhash

from scheduler_service.data.storage.cache import Cache, Stamp
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

BLOCK_BYTES = 1 << 24  # the size of one request, and so the most that a retry repeats

_REQUEST_SECONDS = 60
_S3_ATTEMPTS = 6
_GCS_RETRY_SECONDS = 60
_FIXES = {
    "s3": "check the path, the credentials, and AWS_ENDPOINT_URL and AWS_REGION",
    "gs": "check the path and GOOGLE_APPLICATION_CREDENTIALS",
    "hf": "check the path (hf://datasets/OWNER/NAME[@REVISION]/FOLDER) and HF_TOKEN",
}
_HUB_KEY = re.compile(
    r"(?:(?P<kind>datasets|spaces|models)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(?P<path>.*))?"
)

Listing = dict[str, tuple[int, str]]  # size and version by key; "" if a listing has no versions


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]*://", path) is not None


class Store(abc.ABC):
    """A bucket or the hub. Every request has a timeout, and is retried if it fails.

    A key is a URL without its scheme. Call the methods under `explaining`.
    """

    @abc.abstractmethod
    def objects(self, key: str) -> Listing:
        """The object at a key, or else all objects below it; empty if there are none."""

    @abc.abstractmethod
    def version(self, key: str) -> str:
        """Changes whenever the object's content does."""

    @abc.abstractmethod
    def blocks(self, key: str, block_bytes: int) -> Iterator[bytes]:
        """The object's content up to its end, whatever size it was listed with."""

    def is_decompressed(self, key: str) -> bool:
        """Whether the object is served decompressed, and so longer than its listed size."""
        return False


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
                request_timeout=_REQUEST_SECONDS,
                retry_strategy=fs.AwsStandardS3RetryStrategy(_S3_ATTEMPTS),
            )
            return
        options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=_GCS_RETRY_SECONDS)}
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            protocol, _, host = emulator.rpartition("://")
            options.update(anonymous=True, scheme=protocol or "http", endpoint_override=host)
        self._files = fs.GcsFileSystem(**options)

    def objects(self, key: str) -> Listing:
        found = [self._files.get_file_info(key)]
        if found[0].type == self._api.FileType.Directory:
            found = self._files.get_file_info(self._api.FileSelector(key, recursive=True))
        # S3's modification times are only whole seconds, and pyarrow's listing has no ETags.
        is_s3 = self._files.type_name == "s3"
        return {
            info.path: (info.size, "" if is_s3 else repr((info.size, info.mtime_ns)))
            for info in found
            if info.is_file
        }

    def version(self, key: str) -> str:
        if self._files.type_name == "s3":
            with self._files.open_input_file(key) as file:
                return repr((file.size(), file.metadata().get("ETag")))
        return self.objects(key).get(key, (0, ""))[1]

    def blocks(self, key: str, block_bytes: int) -> Iterator[bytes]:
        with self._files.open_input_stream(key, compression=None) as file:
            yield from iter(lambda: file.read(block_bytes), b"")

    def is_decompressed(self, key: str) -> bool:
        if self._files.type_name == "s3":
            return False
        with self._files.open_input_stream(key, compression=None) as file:
            return bool(file.metadata().get("Content-Encoding") == b"gzip")


class _HubStore(Store):
    """The hub allows some hundred API calls in five minutes, for all ranks together.

    So one listing gives all versions. `HfFileSystem` makes further calls, and some of them have no
    timeout or no retry.
    """

    def __init__(self) -> None:
        try:
            from huggingface_hub import constants, utils
        except ImportError:
            raise InputError("hf:// paths need the hub's client: pip install 'dyncp[hf]'") from None
        self._http: Any = utils
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._versions: dict[str, str] = {}  # by the hash that a download gives as its ETag
        self._etags: dict[str, set[str]] = {}  # of the blocks of each key's latest download

    def objects(self, key: str) -> Listing:
        kind, repo, revision, path = self._parse(key)
        tree, root = f"/api/{kind}/{repo}/tree/{revision}", key.removesuffix(path).rstrip("/")
        entries = self._entries(tree, path, recursive=True)
        if not entries and path:  # a file has no tree, but is in its folder's
            entries = self._entries(tree, path.rpartition("/")[0], recursive=False)
            entries = [entry for entry in entries if entry["path"] == path]
        files = [entry for entry in entries if entry["type"] == "file"]
        self._versions |= {(each.get("lfs") or each)["oid"]: each["oid"] for each in files}
        return {f"{root}/{each['path']}": (each["size"], each["oid"]) for each in files}

    def version(self, key: str) -> str:
        """A download that has just ended usually shows it, which spares an API call."""
        shown = {self._versions.get(etag, "") for etag in self._etags.pop(key, ())}
        if len(shown) == 1 and "" not in shown:
            return shown.pop()
        return self.objects(key).get(key, (0, ""))[1]

    def blocks(self, key: str, block_bytes: int) -> Iterator[bytes]:
        kind, repo, revision, path = self._parse(key)
        url = f"/{kind}/{repo}/resolve/{revision}/{quote(path)}".removeprefix("/models")
        start, self._etags[key] = 0, set()
        while True:
            reply = self._get(
                self._endpoint + url, Range=f"bytes={start}-{start + block_bytes - 1}"
            )
            if reply.status_code == 416:  # the file is empty, or ended with the last block
                return
            self._http.hf_raise_for_status(reply)
            headers = (*reply.history, reply)[0].headers  # the hub's own, before any redirect
            etag = headers.get("X-Linked-Etag") or headers.get("ETag", "")
            self._etags[key].add(etag.removeprefix("W/").strip('"'))
            yield reply.content[start:] if reply.status_code == 200 else reply.content
            if reply.status_code == 200 or len(reply.content) < block_bytes:
                return
            start += block_bytes

    def _entries(self, tree: str, folder: str, recursive: bool) -> list[dict[str, Any]]:
        entries = []
        url = f"{self._endpoint}{tree}/{quote(folder, safe='')}".rstrip("/")
        url += f"?recursive={str(recursive).lower()}"
        while url:
            reply = self._get(url)
            if reply.headers.get("X-Error-Code") == "EntryNotFound":
                return []
            self._http.hf_raise_for_status(reply)
            entries += reply.json()
            url = reply.links.get("next", {}).get("url")
        return entries

    def _get(self, url: str, **headers: str) -> Any:
        headers |= self._http.build_hf_headers()
        return self._http.http_backoff("GET", url, headers=headers, timeout=_REQUEST_SECONDS)

    def _parse(self, key: str) -> tuple[str, str, str, str]:
        """The kind of repository, its name, the revision as URLs spell it, and the path in it."""
        if not (match := _HUB_KEY.fullmatch(key)):
            raise ValueError("it names no repository")
        revision = quote(unquote(match["revision"] or "main"), safe="")
        return match["kind"] or "models", match["repo"], revision, match["path"] or ""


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

    def versioned(self, store: Store) -> StoredObject:
        """Asks for the version, unless the listing gave it."""
        with explaining(self.url) as key:
            return self if self.version else replace(self, version=store.version(key))

    def fetch(
        self, path: Path, cache: Cache, advance: Advance, store: Store | None = None
    ) -> tuple[str, Stamp]:
        """Makes sure that `path` in the cache is a sound copy, and gives its digest and stamp."""
        checksum = cache.entry("digests", "download", self.url, self.version)

        def load() -> tuple[str, Stamp] | None:
            with contextlib.suppress(OSError, InputError):
                digest, stamp = cache.digest(path)
                if not checksum.exists() and stamp.size == self.size:
                    # Earlier releases kept no checksum, and cut decompressed objects to this size.
                    with explaining(self.url) as key:
                        if not (store or connect(self.url)).is_decompressed(key):
                            cache.save(checksum, digest.encode())
                            return digest, stamp
                if cache.load(checksum) == digest.encode():
                    return digest, stamp
            return None

        def download() -> tuple[str, Stamp]:
            state = xxhash.xxh3_128()
            with cache.writing(path, durable=True) as file:
                for block in self._blocks(store or connect(self.url)):
                    state.update(block)
                    advance(file.write(block))
                cache.save(checksum, state.hexdigest().encode())
            stamp = Stamp.of(path)
            cache.remember_digest(path, stamp, state.hexdigest())
            return state.hexdigest(), stamp

        return cache.once(path, load, download, advance)

    def _blocks(self, store: Store) -> Iterator[bytes]:
        size = 0
        with explaining(self.url) as key:
            for block in store.blocks(key, BLOCK_BYTES):
                yield block
                size += len(block)
            is_whole = size == self.size or store.is_decompressed(key)
            if store.version(key) != self.version or not is_whole:
                raise InputError(
                    f"{self.url} has changed since it was listed; start again once nothing "
                    "writes to it"
                )
