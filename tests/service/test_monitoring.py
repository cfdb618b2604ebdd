"""The dashboard's queries and the alert rules, on a real Prometheus that scrapes real replicas."""

import json
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager

import pytest
import yaml

from scheduler_service.client import SchedulerClient
from scheduler_service.errors import ServiceError
from scheduler_service.job import Member, MicrobatchTiming, Progress, RunStatus
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service.support import ROOT, channel, eventually, make_spec, opening
from tests.service.test_failover import FAULTY_PLANNER, NEXT_PLANNER
from tests.service_process import ServiceProcess, free_address

MONITORING = ROOT / "deploy/monitoring"
TOKEN = "open-sesame"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus"),
]


@contextmanager
def prometheus(folder, services):
    """Yields a function that calls its API."""
    targets = [service.wait_for(r"metrics on (\S+)")[1] for service in services]
    scrape = {"job_name": "dyncp", "authorization": {"credentials": TOKEN}}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [scrape | {"static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = free_address()
    command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=storage"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **query):
        assert server.poll() is None, "Prometheus has ended; its log is above"
        time.sleep(0.1)
        try:
            with opener.open(
                f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(query)}"
            ) as r:
                return json.load(r)["data"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, (query, error.read())  # not up yet
            return {"result": [], "alerts": []}

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as server:
        try:
            yield ask
        finally:
            server.kill()


def join(client, name, ranks=1, **batch):
    spec = make_spec(ranks, **batch)
    jobs = [
        client.open_job(spec, Member(f"id-{name}", r, r, ranks, f"n{r}", name))
        for r in range(ranks)
    ]
    return [(job, job.plans(0)) for job in jobs]


def step(ranks):
    """Rank 3 takes twice as long as its plan says, and all wait for their rows."""
    for rank, (job, plans) in enumerate(ranks):
        plan = next(plans)
        timings = tuple(
            MicrobatchTiming(
                mb.round,
                mb.first_rank,
                mb.cp_size,
                int(mb.samples.lengths.sum()),
                float((mb.samples.lengths**2).sum()),
                mb.predicted_seconds * (2 if rank == 3 else 1),
            )
            for mb in plan.microbatches
        )
        job.report(Progress(plan.iteration, 0.01, 1.0, timings, status=RunStatus(2, 3, 4, 5, 6)))


def test_every_panel_has_data_and_every_alert_answers_to_its_own_fault(rows, tmp_path):
    flags = rows, "--metrics-listen", "127.0.0.1:0", "--stall-seconds", 1
    env = {"DYNCP_TOKEN": TOKEN}
    with (
        ServiceProcess(*flags, env=env, prelude=FAULTY_PLANNER) as service,
        ServiceProcess(*flags, env=env, prelude=NEXT_PLANNER) as upgraded,
        SchedulerClient(service.address, token=TOKEN) as client,
        prometheus(tmp_path, [service, upgraded]) as ask,
    ):
        stalled, paused = join(client, "stalled", 2), join(client, "paused")
        step(stalled[:1] + paused)
        with pytest.raises(ServiceError):
            list(join(client, "failed", seed=1)[0][1])
        with channel(service.address) as connected:
            lost = opening(make_spec(1), Member("id-lost", 0, 0, 1, run_name="lost"))
            metadata = [("authorization", f"Bearer {TOKEN}")]
            list(SchedulerStub(connected).StreamPlans(iter([lost]), metadata=metadata))
        uneven = join(client, "uneven", 4, cap=256, global_batch_size=40)
        seen = set()

        def alerts(active):
            for _ in range(3 * bool(active)):
                step(active)
            for alert in ask("alerts")["alerts"]:
                assert "<" not in alert["annotations"]["summary"], alert  # a template's error
                seen.add((alert["labels"]["alertname"], alert["labels"].get("run_name")))
            return seen

        expected = {
            ("DyncpPlannersDiffer", None),
            ("DyncpJobFailed", "failed"),
            ("DyncpJobStalled", "stalled"),
            ("DyncpJobAbandoned", "lost"),
            ("DyncpJobPaused", "paused"),
            ("DyncpRanksWaitForData", "uneven"),
            ("DyncpSlowRank", "uneven"),
        }
        eventually(lambda: alerts(uneven), expected.issubset)
        assert {name for alert, name in seen if alert == "DyncpJobFailed"} == {"failed"}
        assert ("DyncpReplicaDown", None) not in seen

        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$run", "uneven").replace("$__rate_interval", "1m")
                eventually(lambda q=query: ask("query", query=q)["result"])
        assert "uneven" in ask("label/run_name/values", **{"match[]": "dyncp_job_world_size"})

        assert not [a for a in ask("alerts")["alerts"] if "Replica" in a["labels"]["alertname"]]
        seen.clear()  # before the first scrape, no replica was known to serve
        service.kill()
        upgraded.kill()
        down = {("DyncpNoReplicaServes", None), ("DyncpReplicaDown", None)}
        eventually(lambda: alerts([]), down.issubset)
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for alert, _ in expected | down}
