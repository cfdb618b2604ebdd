import functools

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model of a family. Tests must not change it."""
    from tests.huggingface.models import save_model

    return functools.cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))
