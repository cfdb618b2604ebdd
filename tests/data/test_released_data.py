"""Prepared datasets and caches that f364677 and 4c5af76 wrote, and what they read from them."""

import json
import shutil
from pathlib import Path

import pytest

from scheduler_service.prepare.chat_format import chat_format_of
from tests.data.files import load, targets_of, tokens_of

RELEASES = [Path(__file__).parent / name for name in ("release_0_1/prepared", "release_0_2")]
READINGS = {
    folder / name: reading
    for folder in RELEASES
    for name, reading in json.loads((folder / "readings.json").read_text()).items()
}


@pytest.mark.parametrize("path", READINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.parametrize("with_its_cache", [False, True])
def test_prepared_data_and_caches_read_as_they_did(cache, path, with_its_cache):
    if with_its_cache:
        shutil.copytree(path.parent / "cache", cache, dirs_exist_ok=True)
    dataset = load(path)
    chat = chat_format_of([dataset.ref])
    assert READINGS[path] == {
        "fingerprint": dataset.ref.fingerprint,
        "tokens": tokens_of(dataset),
        "targets": targets_of(dataset),
        "chat": chat and [chat.template, list(chat.stops)],
    }
