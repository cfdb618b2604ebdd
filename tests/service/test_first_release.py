"""This release's client with the first release's service, and the other way round.

Settings that are newer than the second release are tried on its service too.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pytest

from scheduler_service.cli import main
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.errors import DyncpError, InputError, OutdatedServiceError
from scheduler_service.job import Member, MicrobatchTiming, Progress
from scheduler_service.planning import PLANNER_VERSION, Topology, plan_batch
from tests.service.support import (
    ROOT,
    dyncp,
    in_process,
    make_spec,
    member,
    slices,
    stats_when,
    with_planned_recompute,
    write_rows,
)
from tests.service_process import ServiceProcess
from trainer.loader import Loader

FIRST_RELEASE, SECOND_RELEASE = "f364677", "4c5af76"
# Compiling a second planner takes minutes, and Python runs it well enough for these batches.
INTERPRETED = {"NUMBA_DISABLE_JIT": "1"}
ONE_AHEAD = "--lookahead", 1  # as each plan then takes seconds
NO_WARM_UP = "import scheduler_service.planning as p; p.warm_up = lambda *_: None"
FEW_LENGTHS = [5, 61, 2, 17, 9]
OLD_RANK = """
import json, sys
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import BatchSpec, reopen_dataset
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec, Member, Progress
from scheduler_service.planning import Topology
import scheduler_service.slices  # only the first release has it

spec = JobSpec(BatchSpec(12), Topology(4, max_tokens_per_rank=64), DEFAULT_COST, [sys.argv[2]])
with SchedulerClient(sys.argv[1]) as client:
    try:
        job = client.open_job(spec, Member("old rank", 0, 0, 4))
    except InputError as error:
        sys.exit(str(error))
    rows = len(reopen_dataset(job.info.datasets[0]))
    digests = [each.digest for each in job.plans(0, 5)]
    job.report(Progress(4, 1.0, 0.0))
    print(json.dumps([rows, digests, client.stats()["replicas"][0]["state"], vars(DEFAULT_COST)]))
"""

pytestmark = pytest.mark.slow


def code_of(release, folder):
    command = ["git", "archive", release, "scheduler_service"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the history back to {release}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    return code_of(FIRST_RELEASE, tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="module")
def second_service(tmp_path_factory, rows):
    code = code_of(SECOND_RELEASE, tmp_path_factory.mktemp("second-release"))
    prelude = f"{NO_WARM_UP}; assert not hasattr(p, 'Recompute')"
    with ServiceProcess(rows, *ONE_AHEAD, cwd=code, env=INTERPRETED, prelude=prelude) as process:
        yield process


@pytest.fixture(scope="module")
def old_service(old_code, rows):
    arguments = rows, write_rows(old_code / "few.arrow", FEW_LENGTHS), *ONE_AHEAD
    prelude = f"{NO_WARM_UP}; import scheduler_service.slices"
    with ServiceProcess(*arguments, cwd=old_code, env=INTERPRETED, prelude=prelude) as process:
        yield process


def old_rank(old_code, address, dataset):
    command = [sys.executable, "-c", OLD_RANK, address, dataset]
    return subprocess.run(command, cwd=old_code, env=os.environ, capture_output=True, text=True)


def test_an_old_rank_gets_todays_plans(old_code, service, client, rows):
    result = old_rank(old_code, service.address, "rows")
    assert result.returncode == 0, result.stderr
    count, digests, state, cost = json.loads(result.stdout)
    spec = replace(make_spec(), cost=type(DEFAULT_COST)(**cost))
    assert digests == [each.digest for each in slices(in_process(spec, rows), range(5))]
    assert (count, state) == (100, "serving")
    stats_when(client, "old rank", state="finished", completed_iterations=5)


def test_an_old_rank_is_refused_data_whose_mask_it_would_ignore(old_code, tmp_path):
    table = pa.table({"input_ids": [[1, 2, 3]] * 20, "answer": [[0, 1, 1]] * 20})
    with pa.ipc.new_file(tmp_path / "masked.arrow", table.schema) as writer:
        writer.write_table(table)
    with ServiceProcess(tmp_path / "masked.arrow", "--mask-column", "answer") as service:
        result = old_rank(old_code, service.address, "masked")
        with SchedulerClient(service.address) as client:
            job = client.open_job(make_spec(datasets=()), member("new rank"))
    assert result.stderr.endswith("would ignore; upgrade dyncp on the ranks\n")
    assert job.info.datasets[0].source.mask_columns == ("answer",)


def test_a_new_rank_with_default_settings_trains_from_an_old_service(old_service):
    with SchedulerClient(old_service.address) as client:
        spec = make_spec(1, ("few",), global_batch_size=2, epochs=1)
        job = client.open_job(spec, Member("new", 0, 0, 1, run_name="named"))
        samples = [mb.samples for each in job.plans(0) for mb in each.microbatches]
        job.report(Progress(2, 1.0, 0.0, (MicrobatchTiming(0, 0, 1, 8, 64.0, 0.1, 0.0, 9.0, 2.0),)))
        stats_when(client, "new", completed_iterations=3)
    delivered = [pair for s in samples for pair in zip(s.rows, s.lengths, strict=True)]
    assert sorted(delivered) == list(enumerate(FEW_LENGTHS))
    assert "1/1" in dyncp("stats", "--scheduler-addr", old_service.address).stdout


@pytest.mark.parametrize("setting", ["topology.ring", "cost.window", "cost.weight_traffic"])
def test_a_later_setting_is_never_ignored(old_service, service, rows, run_id, setting):
    spec, (part, name) = make_spec(), setting.split(".")
    changed = replace(getattr(spec, part), **{name: "two_level" if name == "ring" else 16})
    spec = replace(spec, **{part: changed})
    message = f"too old to plan with {setting}; upgrade the service$"
    with SchedulerClient(old_service.address) as client:
        with pytest.raises(OutdatedServiceError, match=message) as caught:
            client.open_job(spec, member(run_id))
        assert caught.value.settings == (setting,)
    with SchedulerClient([old_service.address, service.address]) as client:
        plans = client.open_job(spec, member(run_id)).plans(0, 2)
        assert list(plans) == slices(in_process(spec, rows), range(2))


def steps_on_two_nodes(address, spec):
    with SchedulerClient(address) as client, Loader(spec, client, train_iters=2) as loader:
        samples = [step.summary.samples for step in loader]
        return samples, loader.spec.topology.ring, loader.groups.two_level, loader.revision.cost


def test_a_loader_does_without_the_settings_that_change_only_speed(ranks, old_service):
    """The trainer derives these by itself, from FSDP or a model's windows, and the nodes."""
    spec = make_spec(global_batch_size=2)
    cost = replace(spec.cost, weight_traffic=0.2, window=16, window_per_token_squared=1e-9)
    topology = replace(spec.topology, ranks_per_node=2, ring="two_level")
    later = replace(spec, topology=topology, cost=cost)
    outcomes = ranks.run(4, steps_on_two_nodes, old_service.address, later)
    assert outcomes == [([2, 2], "flat", False, spec.cost)] * 4


@pytest.mark.parametrize("release", ["old_service", "second_service"])
def test_planned_recompute_is_refused_by_name(request, service, rows, run_id, release):
    old, spec = request.getfixturevalue(release), with_planned_recompute(make_spec(1))
    message = r"too old to plan with topology\.recompute_budgets, .*; upgrade the service$"
    with SchedulerClient(old.address) as client:
        with pytest.raises(OutdatedServiceError, match=message):
            client.open_job(spec, member(run_id, 0, 1))
        client.open_job(make_spec(1), member(run_id, 0, 1))
        assert main(["stats", "--scheduler-addr", old.address, "--ranks"]) == 0
    with SchedulerClient([old.address, service.address]) as client:
        plans = client.open_job(spec, member(f"{run_id} again", 0, 1)).plans(0, 2)
        assert list(plans) == slices(in_process(spec, rows), range(2))


def test_shared_prefixes_are_refused_by_name(second_service, run_id):
    spec = replace(make_spec(1), share_prefixes=True)
    with SchedulerClient(second_service.address) as client, pytest.raises(InputError) as caught:
        client.open_job(spec, member(run_id, 0, 1))
    assert "too old to plan with share_prefixes" in str(caught.value)


def test_images_are_refused_by_name(second_service):
    with SchedulerClient(second_service.address) as client, pytest.raises(InputError) as caught:
        client.plan_lengths([9, 9], Topology(1), DEFAULT_COST, patches=[[4], []])
    assert "too old to plan with images" in str(caught.value)


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE])
def test_an_old_release_refuses_data_with_images(tmp_path, release):
    from tests.prepare.images import chat, prepare, save_processor, write_image

    row = {"messages": chat(write_image(tmp_path / "a.png"))}
    path = prepare(tmp_path, [row], save_processor(tmp_path / "processor", "llava"))
    command = [sys.executable, "-m", "scheduler_service.cli", "inspect", path]
    command += ["--cache-dir", tmp_path / "cache"]
    result = subprocess.run(command, cwd=code_of(release, tmp_path), capture_output=True, text=True)
    assert result.returncode and "was written by a newer `dyncp prepare`" in result.stderr


def refusal_of_a_loader(address, spec):
    with pytest.raises(DyncpError) as caught:
        steps_on_two_nodes(address, spec)
    return str(caught.value)


def test_nothing_goes_on_without_planned_recompute(ranks, second_service):
    spec, message = with_planned_recompute(make_spec()), "too old to plan with topology.recompute"
    for refusal in ranks.run(4, refusal_of_a_loader, second_service.address, spec):
        assert message in refusal
    with SchedulerClient(second_service.address) as client, pytest.raises(InputError) as caught:
        client.plan_lengths([5, 6], spec.topology, spec.cost)
    assert message in str(caught.value)


def test_ties_are_never_ignored(old_code, service):
    """Even by an old service that claims today's planner."""
    same = f"{NO_WARM_UP}; p.PLANNER_VERSION = {PLANNER_VERSION}"
    arguments = [900, 800, 700, 600], Topology(4), DEFAULT_COST, [0, 1, 0, 1]
    with ServiceProcess("--no-dataset", cwd=old_code, env=INTERPRETED, prelude=same) as old:
        with SchedulerClient(old.address) as client, pytest.raises(InputError, match="with ties"):
            client.plan_lengths(*arguments)
        with SchedulerClient([old.address, service.address]) as client:
            assert client.plan_lengths(*arguments) == plan_batch(*arguments)
