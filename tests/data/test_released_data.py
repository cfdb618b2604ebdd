"""Prepared datasets and a cache that release 0.2 (4c5af76) wrote, and what it read from them."""

import json
import shutil
from pathlib import Path

import pytest

from scheduler_service.prepare.chat_format import chat_format_of
from tests.data.files import load, targets_of, tokens_of

RELEASED = Path(__file__).with_name("release_0_2")
READINGS = json.loads((RELEASED / "readings.json").read_text())


@pytest.mark.parametrize("name", READINGS)
@pytest.mark.parametrize("with_its_cache", [False, True])
def test_prepared_data_and_caches_read_as_they_did(cache, name, with_its_cache):
    if with_its_cache:
        shutil.copytree(RELEASED / "cache", cache, dirs_exist_ok=True)
    dataset = load(RELEASED / name)
    chat = chat_format_of([dataset.ref])
    assert READINGS[name] == {
        "fingerprint": dataset.ref.fingerprint,
        "tokens": tokens_of(dataset),
        "targets": targets_of(dataset),
        "chat": chat and [chat.template, list(chat.stops)],
    }
