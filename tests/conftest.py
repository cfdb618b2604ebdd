import gc
import os
from pathlib import Path

import pytest

from tests import clean_slate
from tests.rank_pool import RankPool
from tests.triton_process import triton_process
from tests.vision_process import vision_process

# Set before any test imports torch, and inherited by every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports every trainer that it builds
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # vectorised C++ takes far longer to compile
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)
os.environ.pop("COLUMNS", None)  # readline sets it for parallel workers, and tables would wrap
if os.path.isdir("/sys/class/net/lo"):  # noqa: PTH112
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DYNCP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _clean_slate(request):
    pool = request.getfixturevalue("ranks") if "ranks" in request.fixturenames else None
    clean_slate.seed_generators(0)
    clean_slate.forget_compiled_graphs()
    with clean_slate.restoring_environment():
        yield
    if isinstance(pool, RankPool):  # some tests have a number of that name
        pool.pause()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory, _private_cache):
    pool = RankPool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def vision_ranks(tmp_path_factory, _private_cache):
    with vision_process(tmp_path_factory.mktemp("vision_ranks")) as pool:
        yield pool


@pytest.fixture(scope="session")
def triton_interpreter():
    with triton_process(TRITON_INTERPRET="1") as run:
        yield run


@pytest.fixture(scope="session")
def triton_compiler(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with triton_process(TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache) as run:
        yield run


def pytest_collection_finish():
    gc.freeze()  # Collections would spend minutes on scanning torch's and transformers' objects.
    gc.set_threshold(clean_slate.DEFAULT_GC_THRESHOLD)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
