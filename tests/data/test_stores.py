"""S3 is a real server here. Google's store and the hub are imitations, with the real clients."""

import gzip
import itertools
import json
import os
import pkgutil
import shutil
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import datasets
import numpy as np
import pytest

from scheduler_service.cli import main
from scheduler_service.data import reopen_dataset
from scheduler_service.data.flags import split_suffix
from scheduler_service.data.storage.stores import StoredObject
from scheduler_service.errors import InputError
from scheduler_service.prepare.chat_format import ChatFormat, chat_format_of
from tests.data import stores
from tests.data.files import ROWS, load, tokens_of, write_arrow, write_megatron, write_parquet


@pytest.fixture(autouse=True)
def nothing_but_loopback(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": tmp_path / "absent",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "absent",
        "AWS_ACCESS_KEY_ID": stores.KEY,
        "AWS_SECRET_ACCESS_KEY": stores.SECRET,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def resolve(host, *rest, real=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"a request for {host}"
        return real(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    program = shutil.which("weed")
    if program is None:
        pytest.skip("needs SeaweedFS's `weed` on the PATH; conda-forge has it as seaweedfs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with stores.seaweedfs(program, tmp_path_factory.mktemp("weed")) as server:
            yield server


@pytest.fixture
def s3(weed, monkeypatch, tmp_path):
    """A folder in a bucket, behind a proxy that notes downloads and lets `meddle` answer."""
    port, client = weed

    def put(name, content):
        with client.open_output_stream(f"corpus/{tmp_path.name}/{name}", None) as stream:
            stream.write(content)

    def answer(request):
        if request.command == "GET" and "Range" in request.headers:
            store.downloads.append(request.path.rpartition("/")[2])
        return store.meddle(request, stores.forwarded(request, port))

    url = f"s3://corpus/{tmp_path.name}"
    store = SimpleNamespace(url=url, put=put, downloads=[], meddle=lambda request, reply: reply)
    with stores.serving(answer) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        yield store


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "gs", "hf"])
def store(request, monkeypatch):
    if request.param == "s3":
        yield request.getfixturevalue("s3")
        return
    objects = {}
    imitation = {"gs": stores.google, "hf": stores.hub}[request.param](objects)
    store = SimpleNamespace(
        url={"gs": "gs://corpus/d", "hf": "hf://datasets/team/corpus@v2/d"}[request.param],
        put=lambda name, data: objects.update({f"d/{name}": data}),
        meddle=lambda request, reply: reply,
    )
    with stores.serving(lambda request: store.meddle(request, imitation(request))) as url:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield store


def upload(store, folder):
    for path in folder.rglob("*.*"):
        store.put(path.relative_to(folder), path.read_bytes())


def line(token):
    return b'{"input_ids": [%d]}\n' % token


def test_a_store_holds_the_same_data_as_a_folder(store, tmp_path, cache):
    for name, rows in {"train/p 10": ROWS[2:], "train/p 2": ROWS[:2], "test/p": [[1]]}.items():
        write_parquet(tmp_path / f"{name}.parquet", rows)
    (tmp_path / "README.md").write_text("# Card")
    upload(store, tmp_path)
    here = load(tmp_path)
    for suffix in ("", "/", "/**/*.parquet", "/tr*", "/train"):
        dataset = load(store.url + suffix)
        assert tokens_of(dataset) == ROWS and dataset.ref.fingerprint == here.ref.fingerprint
    assert load(store.url).passed_over.files == here.passed_over.files
    assert len(list(cache.glob("v1/objects/*/*.parquet"))) == 2  # the other split stays there
    assert tokens_of(load(f"{store.url}/test/p.parquet")) == [[1]]
    assert tokens_of(reopen_dataset(here.ref, path_map=[(str(tmp_path), store.url)])) == ROWS
    assert (
        tokens_of(reopen_dataset(load(store.url).ref, path_map=[(store.url, str(tmp_path))]))
        == ROWS
    )
    with pytest.raises(InputError, match=f"^{store.url}/absent does not exist"):
        load(f"{store.url}/absent")
    with pytest.raises(InputError, match=f"^{store.url}/train/p 2.parquet has no column"):
        load(store.url, "y")


def test_a_changed_object_is_other_data_but_a_running_job_keeps_its_copy(store, cache):
    store.put("d.jsonl", line(1))
    running = load(store.url)
    shutil.rmtree(cache)
    assert tokens_of(running) == [[1]]
    store.put("d.jsonl", line(2))  # of the same size, and within the same second
    assert (tokens_of(load(store.url)), tokens_of(running)) == ([[2]], [[1]])
    with pytest.raises(InputError, match=r"d\.jsonl has changed"):
        reopen_dataset(running.ref)
    shutil.rmtree(cache)
    with pytest.raises(InputError, match=r"d\.jsonl has changed"):
        running.read(0)


@pytest.mark.parametrize(
    "now", [line(1) * 5, line(1), line(2) * 2], ids=["grew", "shrank", "other"]
)
@pytest.mark.parametrize("step", ["versioned", "fetch"])
def test_an_object_that_changes_after_its_listing_is_refused(store, cache, monkeypatch, step, now):
    real = getattr(StoredObject, step)

    def after_a_write(*arguments):
        store.put("d.jsonl", now)
        return real(*arguments)

    store.put("d.jsonl", line(1) * 2)
    rows = [json.loads(row)["input_ids"] for row in now.splitlines()]
    with monkeypatch.context() as patch:
        patch.setattr(StoredObject, step, after_a_write)
        if store.url.startswith("s3") and (step, len(rows)) == ("versioned", 2):
            assert tokens_of(load(store.url)) == rows  # S3's listing gave only the size
            return
        with pytest.raises(InputError, match=r"d\.jsonl has changed since it was listed"):
            load(store.url)
    assert not list(cache.glob("v1/objects/*/*.jsonl*"))
    assert tokens_of(load(store.url)) == rows


@pytest.mark.parametrize("store", ["gs"], indirect=True)
def test_an_object_that_google_decompresses_is_read_whole(store, cache):
    stored = gzip.compress(line(1) * 1000)
    store.put("d.jsonl", stored)
    assert tokens_of(load(store.url)) == [[1]] * 1000
    # Earlier releases left a copy that was cut to the listed size, and had no checksum.
    shutil.rmtree(cache / "v1/digests")
    os.truncate(next(cache.glob("v1/objects/*/d.jsonl")), len(stored))
    assert tokens_of(load(store.url)) == [[1]] * 1000
    store.put(
        "state.json", gzip.compress(b'{"_data_files": [{"filename": "d.jsonl"}]}' + b" " * 99)
    )
    assert len(load(store.url)) == 1000


def test_a_damaged_copy_is_fetched_again_and_a_sound_one_never(store, cache, tmp_path):
    write_arrow(tmp_path / "d.arrow", [[77_777]])
    upload(store, tmp_path)
    running = load(store.url)
    (copy,) = cache.glob("v1/objects/*/d.arrow")
    for reader in (lambda: running, lambda: load(store.url)):
        copy.write_bytes(copy.read_bytes().replace(np.int64(77_777).tobytes(), bytes(8)))
        assert tokens_of(reader()) == [[77_777]]
    for entry in (copy, *cache.glob("v1/digests/*")):
        entry.write_bytes(entry.read_bytes()[::-1])
    assert load(store.url).ref == running.ref
    before = copy.stat().st_ino
    shutil.rmtree(cache / "v1/digests")  # as in a cache from an earlier release
    assert load(store.url).ref == running.ref and copy.stat().st_ino == before


@pytest.mark.parametrize("store", ["gs"], indirect=True)
def test_the_cache_may_be_deleted_at_any_step_of_opening(store, cache, tmp_path, monkeypatch):
    def opens_despite_a_deletion_at(step):
        """Deletes the cache just before the `step`th time that any code touches a file in it."""
        steps = itertools.count()

        def touching(real):
            def call(path, *rest, **options):
                if str(path).startswith(f"{cache}/") and next(steps) == step:
                    shutil.rmtree(cache, ignore_errors=True)
                return real(path, *rest, **options)

            return call

        shutil.rmtree(cache, ignore_errors=True)
        with monkeypatch.context() as patch:
            for name in (
                "os.stat",
                "os.mkdir",
                "os.replace",
                "io.open",
                "pyarrow.parquet.ParquetFile",
            ):
                patch.setattr(name, touching(pkgutil.resolve_name(name)))
            assert tokens_of(load(store.url)) == ROWS[:1]
        return next(steps) > step

    write_parquet(tmp_path / "d.parquet", ROWS[:1])
    upload(store, tmp_path)
    assert len(list(itertools.takewhile(opens_despite_a_deletion_at, itertools.count()))) > 20


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_the_hub_gets_one_api_call_for_all_files_and_it_is_retried(store, monkeypatch):
    def meddle(request, reply):
        paths.append(request.path)
        return (429, {}, {}) if len(paths) == 1 else reply

    monkeypatch.setattr(stores, "PAGE", 1000)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    for number in range(8):
        store.put(f"{number}.jsonl", line(number))
    store.meddle = meddle
    for downloads in (8, 0):
        paths = []
        assert len(load(store.url)) == 8
        assert Counter(path.split("/")[1] for path in paths) == Counter(api=2, datasets=downloads)


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_a_silent_hub_is_an_error_and_one_without_etags_is_asked_again(store, monkeypatch):
    monkeypatch.setattr("scheduler_service.data.storage.stores.BLOCK_BYTES", len(line(1)))
    store.put("d.jsonl", line(1) * 2)
    store.meddle = lambda request, reply: (reply[0], {**reply[1], "ETag": ""}, reply[2])
    assert tokens_of(load(store.url)) == [[1], [1]]

    monkeypatch.setattr("scheduler_service.data.storage.stores._REQUEST_SECONDS", 0.01)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(InputError, match=f"cannot read {store.url}: timed out"):
            load(store.url)


def test_urls_that_cannot_be_read_are_refused_before_any_request():
    with pytest.raises(InputError, match="ftp:// is not read; use s3://"):
        load("ftp://127.0.0.1/d.arrow")
    with pytest.raises(InputError, match="credentials in the environment") as refusal:
        load("s3://user:word@corpus/d.arrow")
    assert "word" not in str(refusal.value)


def test_a_hub_revision_is_no_split():
    assert split_suffix("hf://datasets/a/b@v2") == ("hf://datasets/a/b@v2", None)
    assert split_suffix("hf://datasets/a/b@v2@test") == ("hf://datasets/a/b@v2", "test")
    assert split_suffix("hf://datasets/a/b/en@test") == ("hf://datasets/a/b/en", "test")


@pytest.mark.slow
def test_saved_datasets_and_megatron_pairs_in_s3(s3, tmp_path, capsys):
    splits = {name: datasets.Dataset.from_dict({"input_ids": ROWS}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    write_megatron(tmp_path / "m", [[row] for row in ROWS])
    upload(s3, tmp_path)
    for name in ("saved", "m", "m.bin", "m.idx", "*.bin"):
        assert tokens_of(load(f"{s3.url}/{name}")) == ROWS
    assert main(["batch", f"{s3.url}/saved@test", "--iteration", "0"]) == 0
    assert "test/data-00000-of-00001.arrow, row 3" in capsys.readouterr().out
    assert main(["plan", f"{s3.url}/m", "--ranks", "2", "--train-iters", "1"]) == 0


@pytest.mark.slow
def test_a_listing_of_more_than_one_page(s3):
    names = [*(f"a{number}.crc" for number in range(1001)), "z.jsonl"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(s3.put, names, [line(7)] * len(names)))
    paths = []
    s3.meddle = lambda request, reply: paths.append(request.path) or reply
    dataset = load(s3.url)
    assert tokens_of(dataset) == [[7]] and len(dataset.passed_over.files) == 1001
    assert any("continuation-token" in path for path in paths)


@pytest.mark.slow
def test_the_processes_of_a_node_fetch_each_shard_once(s3):
    for number in range(6):
        s3.put(f"{number}.jsonl", line(number) * 1000)
    command = [sys.executable, "-m", "scheduler_service.cli", "inspect", s3.url, "--json"]
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(subprocess.check_output, [command] * 3))
    assert [json.loads(report)["rows"] for report in reports] == [6000] * 3
    assert sorted(s3.downloads) == [f"{number}.jsonl" for number in range(6)]


@pytest.mark.slow
def test_failed_and_broken_replies_are_retried(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("scheduler_service.data.storage.stores.BLOCK_BYTES", 5000)
    np.save(tmp_path / "d.npy", np.arange(1, 1001))
    upload(s3, tmp_path)

    def meddle(request, reply):
        status, headers, body = reply
        if "Range" in request.headers and len(s3.downloads) == 1:
            return 503, {}, b"<Error><Code>SlowDown</Code></Error>"
        return (
            status,
            headers,
            body[:100] if "Range" in request.headers and len(s3.downloads) == 3 else body,
        )

    s3.meddle = meddle
    assert load(s3.url).lengths.tolist() == list(range(1, 1001))
    assert len(s3.downloads) == 4


@pytest.mark.slow
def test_an_object_that_changes_as_it_is_fetched_leaves_no_copy(s3, cache, monkeypatch):
    monkeypatch.setattr("scheduler_service.data.storage.stores.BLOCK_BYTES", len(line(1)))
    s3.put("d.jsonl", line(1) * 2)
    s3.meddle = lambda request, reply: (s3.downloads and s3.put("d.jsonl", line(2) * 2)) or reply
    with pytest.raises(InputError, match=f"{s3.url}/d.jsonl has changed since it was listed"):
        load(s3.url)
    assert not list(cache.glob("v1/objects/*/*.jsonl*"))
    assert tokens_of(load(s3.url)) == [[2], [2]]


@pytest.mark.slow
def test_wrong_credentials_get_one_line(s3, monkeypatch, capsys):
    s3.put("d.jsonl", line(1))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert main(["inspect", s3.url]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert f"cannot read {s3.url}" in message and "the credentials" in message


def test_prepared_chats_bring_their_template_from_a_store(store, tmp_path):
    write_arrow(tmp_path / "d.arrow", ROWS)
    format = ChatFormat("{{ messages }}", ("<end>",))
    (tmp_path / "d.arrow.chat").write_bytes(format.to_json())
    upload(store, tmp_path)
    assert chat_format_of([load(store.url).ref]) == format
