"""Servers on loopback that stand for S3, Google Cloud Storage and the Hugging Face hub."""

import contextlib
import gzip
import hashlib
import http.client
import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from pyarrow import fs

from tests.service_process import free_address

KEY, SECRET = "tester", "not-a-secret"
PAGE = 2  # entries in a page of the imitations' listings


@contextlib.contextmanager
def serving(answer):
    """`answer(request)` gives (status, headers, body). Yields the server's URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response_only(status)
            for name, value in {
                "Content-Length": len(body),
                "Connection": "close",
                **headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def seaweedfs(program, folder):
    """A real S3 server. Yields its port, and a client that can write."""
    names = ["master", "volume", "filer", "s3"]
    flags = [f"-{name}.port{kind}" for name in names for kind in ("", ".grpc")]
    ports = {flag: int(free_address().rpartition(":")[2]) for flag in flags}
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [{**user, "actions": ["Admin"]}]}))
    command = [
        *(program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
        *(f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=20"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    port, log = ports["-s3.port"], folder / "log"
    with log.open("wb") as file, subprocess.Popen(command, cwd=folder, stderr=file) as server:
        try:
            client = fs.S3FileSystem(
                access_key=KEY,
                secret_key=SECRET,
                region="us-east-1",
                endpoint_override=f"http://127.0.0.1:{port}",
                allow_bucket_creation=True,
            )
            deadline = time.monotonic() + 120
            while True:
                with contextlib.suppress(OSError):
                    client.create_dir("corpus")
                    with client.open_output_stream("corpus/ready") as stream:
                        stream.write(b"yes")
                    break
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[
                    -2000:
                ]
                time.sleep(0.2)
            yield port, client
        finally:
            server.kill()


def forwarded(request, port):
    """What the server on another port answers."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request(request.command, request.path, request.body, dict(request.headers))
        reply = link.getresponse()
        dropped = ("transfer-encoding", "connection")
        headers = {k: v for k, v in reply.getheaders() if k.lower() not in dropped}
        return reply.status, headers, reply.read()


def _ranged(request, content):
    first, last = re.fullmatch(
        r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-")
    ).groups()
    if content and int(first) >= len(content):
        return 416, {}, b""
    part = content[int(first) : int(last) + 1 if last else None]
    return (
        206,
        {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"},
        part,
    )


def google(objects):
    """The calls of the JSON API that reading makes, for a bucket named corpus.

    A gzipped object whose name does not say so has `Content-Encoding: gzip`.
    """

    def is_encoded(name):
        return objects[name].startswith(b"\x1f\x8b") and not name.endswith(".gz")

    def described(name):
        millisecond = int(hashlib.sha1(objects[name]).hexdigest(), 16) % 1000
        created = f"2025-01-01T00:00:00.{millisecond:03}Z"
        return {
            "bucket": "corpus",
            "name": name,
            "size": str(len(objects[name])),
            "timeCreated": created,
            **({"contentEncoding": "gzip"} if is_encoded(name) else {}),
        }

    def answer(request):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        name = unquote(url.path.partition("/b/corpus/o")[2][1:])
        if url.path.endswith("/b/corpus/o"):
            names = sorted(name for name in objects if name.startswith(query.get("prefix", "")))
            end = int(query.get("pageToken", 0)) + PAGE
            page = {"items": list(map(described, names[end - PAGE : end]))}
            return 200, {}, page | ({"nextPageToken": str(end)} if end < len(names) else {})
        if name not in objects:
            return 404, {}, {"error": {"code": 404, "message": "No such object"}}
        if "alt" in query and is_encoded(name):
            unzipped = {"x-guploader-response-body-transformations": "gunzipped"}
            return 200, unzipped, gzip.decompress(objects[name])
        return _ranged(request, objects[name]) if "alt" in query else (200, {}, described(name))

    return answer


def hub(objects):
    """The calls that reading makes, for the dataset team/corpus at the revisions main and v2."""

    def described(name):
        if name not in objects:
            return {"type": "directory", "path": name, "oid": "0"}
        oid = hashlib.sha1(objects[name]).hexdigest()
        return {"type": "file", "path": name, "size": len(objects[name]), "oid": oid}

    def answer(request):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        route = r"(?:/api)?/datasets/team/corpus/(tree|resolve)/(?:main|v2)/?(.*)"
        if not (match := re.fullmatch(route, unquote(url.path))):
            return 404, {"X-Error-Code": "RepoNotFound"}, {"error": "Repository not found"}
        call, name = match.groups()
        names = {*objects, *(name.rpartition("/")[0] for name in objects)} - {""}
        if call == "resolve":
            status, headers, body = _ranged(request, objects[name])
            return status, headers | {"ETag": f'"{described(name)["oid"]}"'}, body
        if name and (name not in names or name in objects):
            return 404, {"X-Error-Code": "EntryNotFound"}, {"error": "Entry not found"}
        below = sorted(each for each in names if each.startswith(f"{name}/".lstrip("/")))
        if query.get("recursive", "").lower() != "true":
            below = [each for each in below if each.rpartition("/")[0] == name]
        end = int(query.get("cursor", 0)) + PAGE
        link = f"http://{request.headers['Host']}{url.path}?recursive={query.get('recursive')}"
        headers = {"Link": f'<{link}&cursor={end}>; rel="next"'} if end < len(below) else {}
        return 200, headers, list(map(described, below[end - PAGE : end]))

    return answer
