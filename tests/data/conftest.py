import pytest

from tests.data.files import WRITERS


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Indexes are found by content, so a shared cache would let one test answer for another."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DYNCP_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    """Writes columns in each format that holds lists."""
    return lambda data: WRITERS[request.param](tmp_path, data)
