"""Bad input gets a message that names the cause, and harms nobody else."""

import math
from dataclasses import replace

import grpc
import pytest

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.errors import InputError
from scheduler_service.job import Member, Progress
from scheduler_service.planning import CostModel, Topology
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from tests.service.support import jobs_of, make_spec, member, opening, stats_when


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_spec(datasets=("chat",)), "no dataset is named 'chat'.*rows, short"),
        (make_spec(datasets=("/data/rows.arrow",)), "no dataset is named '/data/rows.arrow'"),
        (make_spec(datasets=()), "names no dataset.*rows, short"),
        (make_spec(cap=16), r"rows.arrow, row 99 has 199 tokens.* 64 .*--max-seqlen-per-dp"),
        (make_spec(ranks=2**17), "ranks is 131,072.*limit of 65,536"),
        (make_spec(global_batch_size=2**22 + 1), "batch size is 4,194,305.*limit of 4,194,304"),
        (make_spec(global_batch_size=None, global_batch_tokens=2**30), "limit of 4,194,304"),
        (make_spec(256, cap=2, global_batch_size=2**22), "rounds × ranks .*limit of 8,388,608"),
        (make_spec(datasets=("rows",) * 5000), "datasets is 5,000.*limit of 4,096"),
    ],
)
def test_an_impossible_job_is_refused_and_not_kept(client, run_id, spec, message):
    with pytest.raises(InputError, match=message):
        client.open_job(spec, member(run_id[:60]))
    assert run_id[:60] not in jobs_of(client)


@pytest.mark.parametrize(
    ("who", "message"),
    [
        (Member("run", 4, 0, 4), "rank is 4.*0 to 3"),
        (Member("run", 0, 4, 4), "world_rank is 4.*0 to 3"),
        (Member("run", -1, 0, 4), "cannot send"),
        (Member("run", 0, 0, 10**6), "world size is 1,000,000"),
        (Member("r" * 300, 0, 0, 4), "run id is 300.*256"),
        (Member("", 0, 0, 4), "run id is empty"),
    ],
)
def test_an_impossible_member_is_refused(client, who, message):
    with pytest.raises(InputError, match=message):
        client.open_job(make_spec(), who)


def test_a_rank_with_other_flags_is_refused_by_rank_and_field(client, run_id):
    first = client.open_job(make_spec(), member(run_id))
    free = CostModel(0, 0, 0, 0, 0, 0)
    for spec, who, message in [
        (make_spec(seed=5), member(run_id, 2), "rank 2 has batch.seed=5, but rank 0 .* has 1234"),
        (make_spec(cap=99), member(run_id, 3), "rank 3 has topology.max_tokens_per_rank=99"),
        (replace(make_spec(), cost=free), member(run_id, 1), "rank 1 has cost.per_token=0"),
        (replace(make_spec(seed=5), revision=1), member(run_id, 1), "rank 1 has batch.seed"),
        (make_spec(), member(run_id, 1, 8), "rank 1 has world_size=8"),
    ]:
        with pytest.raises(InputError, match=message):
            client.open_job(spec, who)
    assert next(first.plans(0)).iteration == 0
    assert "refused: rank 1 has world_size=8" in jobs_of(client)[run_id]["reason"]


def test_a_finished_run_id_may_be_used_again_with_other_flags(client, run_id):
    client.open_job(make_spec(), member(run_id)).close()
    stats_when(client, run_id, state="finished")
    client.open_job(make_spec(2), member(run_id, 0, 2))
    assert jobs_of(client)[run_id]["world_size"] == 2


@pytest.mark.parametrize("number", [math.nan, math.inf, -1.0])
def test_costs_and_timings_must_be_finite_and_not_negative(client, stub, run_id, number):
    request = opening(make_spec(), member(run_id))
    request.open.spec.cost.per_hop = number
    assert "per_hop" in refusal(lambda: list(stub.StreamPlans(iter([request]))))

    client.open_job(make_spec(), member(run_id))
    for field, progress in [
        ("step_seconds", pb.Progress(step_seconds=number)),
        ("squared_tokens", pb.Progress(microbatches=[pb.MicrobatchTiming(squared_tokens=number)])),
    ]:
        report = pb.ReportProgressRequest(member=request.open.member, progress=[progress])
        assert f"{field} is {number}" in refusal(lambda r=report: stub.ReportProgress(r))
    assert jobs_of(client)[run_id]["completed_iterations"] == 0


def test_a_bad_report_is_logged_and_costs_no_other(client, run_id, caplog):
    job = client.open_job(make_spec(), member(run_id))
    for progress in [Progress(0, math.nan, 0), Progress(-1, 1, 0), Progress(1, 1, 0.5)]:
        job.report(progress)
    stats_when(client, run_id, completed_iterations=2, wait_seconds=0.5)
    assert "step_seconds is nan" in caplog.text


def test_a_stream_that_breaks_the_protocol_is_told_how(stub, run_id):
    good = opening(make_spec(), member(run_id))
    costless = opening(make_spec(), member(run_id))
    costless.open.spec.ClearField("cost")
    newer = opening(make_spec(), member(run_id))
    newer.open.spec.topology.MergeFromString(b"\xf8\x07\x01")  # field 127, as a later client's
    for requests, message in [
        ([], "must be `open`"),
        ([pb.StreamPlansRequest(acknowledged=1)], "must be `open`"),
        ([good, good], "only once"),
        ([good, pb.StreamPlansRequest(acknowledged=50)], "acknowledged 50"),
        ([opening(make_spec(), member(run_id), window=65)], "window is 65"),
        ([opening(make_spec(), member(run_id), start=2**63)], "first iteration"),
        ([costless], "no cost"),
        ([newer], "upgrade the service"),
    ]:
        assert message in refusal(lambda r=requests: list(stub.StreamPlans(iter(r))))


def test_an_oversized_request_is_refused(stub):
    request = pb.OpenJobRequest(member=pb.Member(host="x" * 33 * 2**20))
    with pytest.raises(grpc.RpcError, match="larger than max"):
        stub.OpenJob(request)


def test_a_request_above_four_mebibytes_is_read(stub):
    request = pb.PlanLengthsRequest(
        lengths=[1] * (2**22 + 1), cost=convert.write(pb.CostModel, DEFAULT_COST)
    )
    assert "samples is 4,194,305" in refusal(lambda: stub.PlanLengths(request))


@pytest.mark.parametrize("lengths", [[5, 999], [0], [-3], [2.5], [[1, 2]]])
def test_impossible_lengths_are_refused(client, lengths):
    with pytest.raises(InputError):
        client.plan_lengths(lengths, Topology(2, max_tokens_per_rank=8), DEFAULT_COST)


@pytest.mark.parametrize("addresses", ["127.0.0.1", "127.0.0.1:99999", "http://127.0.0.1:1", None])
def test_a_malformed_address_is_refused_before_any_call(addresses):
    with pytest.raises(InputError, match="HOST:PORT"):
        SchedulerClient(addresses)
