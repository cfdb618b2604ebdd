import os

import pytest

from scheduler_service.client import SchedulerClient
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service.support import channel, write_rows
from tests.service_process import ServiceProcess

os.environ.pop("DYNCP_TOKEN", None)  # a developer's own would lock the tests' services


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("served") / "rows.arrow")


@pytest.fixture(scope="session")
def short_rows(rows):
    return write_rows(rows.with_name("other.arrow"), [1, 2, 3] * 10_000)


@pytest.fixture(scope="session")
def service(rows, short_rows):
    """Shared by the tests that do it no harm."""
    flags = "--stall-seconds", 0.3, "--lookahead", 8, "--metrics-listen", "127.0.0.1:0"
    with ServiceProcess(rows, f"short={short_rows}", *flags) as process:
        yield process
    assert "Traceback" not in process.output, process.output


@pytest.fixture
def client(service):
    with SchedulerClient(service.address) as connected:
        yield connected


@pytest.fixture
def stub(service):
    with channel(service.address) as connected:
        yield SchedulerStub(connected)


@pytest.fixture
def run_id(request):
    return request.node.name
