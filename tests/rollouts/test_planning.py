"""Where plans come from, and how ranks fail together."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import forward_only
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology, plan_batch
from tests.rollouts.cases import CAP, MIXED, fault_of, make_rollouts, open_loader
from tests.service_process import ServiceProcess
from tests.training.harness import DEAR_RINGS
from trainer.groups import CpGroups
from trainer.rollouts import RolloutLoader, Rollouts
from trainer.rollouts.batch import FlatBatch

TOPOLOGY = Topology(4, max_tokens_per_rank=CAP)


def both_plans(address, timeout=60):
    client = SchedulerClient(address, timeout_seconds=timeout) if address else None
    with open_loader(client=client, forward_tokens_per_rank=3 * CAP) as loader:
        steps = [loader.plan(make_rollouts(MIXED), forward_only=flag) for flag in (False, True)]
    if client:
        client.close()
    return [step.plan for step in steps], [max(len(mb.tokens) for mb in step) for step in steps]


def plan_without_a_service(address):
    return fault_of(both_plans, address, timeout=0.3)


def test_a_service_gives_the_same_plans_and_its_loss_stops_every_rank(ranks):
    roomy = replace(TOPOLOGY, max_tokens_per_rank=3 * CAP)
    expected = [
        plan_batch(MIXED, TOPOLOGY, DEAR_RINGS),
        plan_batch(MIXED, roomy, forward_only(DEAR_RINGS)),
    ]
    local = ranks.run(4, both_plans, None)
    assert [plans for plans, _ in local] == [expected] * 4
    training, scoring = map(max, zip(*(tokens for _, tokens in local), strict=True))
    assert training <= CAP < scoring <= 3 * CAP
    with ServiceProcess("--no-dataset") as service:
        assert ranks.run(4, both_plans, service.address) == local
        service.kill()
        for fault in ranks.run(4, plan_without_a_service, service.address):
            assert fault.startswith("ServiceError") and service.address in fault


def misuse(case):
    """Rank 1 alone goes wrong. Afterwards the loader must still work."""
    odd = dist.get_rank() == 1
    batch = make_rollouts(MIXED)
    with open_loader(vocab_size=6) as loader:
        step = loader.plan(batch)
        outputs = [mb.tokens for mb in step]
        call = loader.plan
        match case:
            case "other token" if odd:
                batch.tokens[3][0] = (batch.tokens[3][0] + 1) % 6
            case "other field" if odd:
                batch.per_sample["advantage"][5] += 1e-12
            case "fewer samples" if odd:
                batch = batch.select(range(5))
            case "shifted field" if odd:
                batch.per_token["old"] = [torch.zeros(n - 1) for n in MIXED]
            case "other call" if odd:
                call = loader.share
            case "overlong":
                batch = make_rollouts([3, 4 * CAP + 1])
            case "large id":
                batch.tokens[7][1] = 6
            case "shared dtype":
                call = loader.share
                batch.per_sample["reward"] = [0 if odd else 0.5] * len(batch)
            case "nothing shared":
                call, batch = loader.share, None
            case "output shape":
                call, batch = step.gather_at_labels, [each[odd:] for each in outputs]
            case "output count":
                call, batch = step.gather_at_labels, outputs[odd:]
            case "output dtype":
                call, batch = step.gather_at_labels, [t.int() if odd else t for t in outputs]
            case "no output":
                call, batch = step.gather_at_labels, None if odd else outputs
        fault = fault_of(call, batch)
        assert loader.plan(make_rollouts(MIXED)).plan == step.plan
    return fault


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("other token", "rank 1 has tokens = "),
        ("other field", "rank 1 has per_sample.advantage = "),
        ("fewer samples", "rank 1 has samples = 5 where rank 0 has 12"),
        ("shifted field", "per_token['old'] has shape [4] in sample 0, which has 5 tokens"),
        ("other call", "rank 1 called share while rank 0 called plan"),
        ("overlong", "sample 1 has 65 tokens, and the largest group holds 64"),
        ("large id", "row 7 holds token id 6"),
        ("shared dtype", "per_sample.reward is ['int64'] on rank 1 and ['float32'] on rank 0"),
        ("nothing shared", "no rank has any samples"),
        ("output shape", "one row per local token"),
        ("output count", "those of zero weight included"),
        ("output dtype", "the output is ['int32'] on rank 1"),
        ("no output", "got None on rank 1"),
    ],
)
def test_one_ranks_mistake_is_named_on_every_rank(ranks, case, message):
    for fault in ranks.run(4, misuse, case):
        assert message in fault


def construct_badly():
    own = Topology(2, max_tokens_per_rank=CAP + dist.get_rank())
    with RolloutLoader(Topology(2)) as closed:
        pass
    return [
        fault_of(RolloutLoader, own),
        fault_of(RolloutLoader, Topology(4)),
        fault_of(RolloutLoader, Topology(2), forward_tokens_per_rank=100),
        fault_of(RolloutLoader, Topology(2), groups=CpGroups([1])),
        fault_of(closed.plan, make_rollouts([3])),
    ]


def test_bad_arguments_are_refused_at_once(ranks):
    messages = [
        "rank 1 has topology.max_tokens_per_rank = 17",
        "the topology has 4 ranks and the world 2",
        "forward_tokens_per_rank is 100, below the 8192",
        "no group of 2 ranks",
        "the loader is closed",
    ]
    for faults in ranks.run(2, construct_badly):
        for fault, message in zip(faults, messages, strict=True):
            assert message in fault


def wait_for_a_stalled_rank():
    with RolloutLoader(Topology(2)) as loader:
        loader._agreement.timeout = 0.2  # start-up may take longer than this on a busy machine
        fault = fault_of(loader.share, None) if dist.get_rank() == 0 else None
        dist.barrier()
        if dist.get_rank() == 1:  # ends the collective that rank 0 gave up on
            dist.all_reduce(torch.tensor([0]), dist.ReduceOp.MAX, loader._agreement.group)
    return fault


def test_a_stalled_rank_ends_the_wait(ranks):
    assert "has not answered for 0.2 s" in ranks.run(2, wait_for_a_stalled_rank)[0]


def gather_from_peers(holders):
    """Two pipeline stages or tensor peers share each of two places."""
    groups = CpGroups([2], domains=[[0, 2], [1, 3]])
    batch = make_rollouts([27, 5, 14])
    with RolloutLoader(Topology(2, max_tokens_per_rank=CAP), DEAR_RINGS, groups=groups) as loader:
        step = loader.plan(batch)
        held = [mb.tokens for mb in step] if dist.get_rank() in holders else None
        gathered = step.gather_at_tokens(held)
    groups.close()
    return all(map(torch.equal, gathered, batch.tokens))


@pytest.mark.parametrize("holders", [(0, 1, 2, 3), (1, 3)])
def test_model_parallel_peers_do_not_repeat_outputs(ranks, holders):
    assert ranks.run(4, gather_from_peers, holders) == [True] * 4


@pytest.mark.parametrize(
    ("rollouts", "message"),
    [
        ([[1, 2]], "expected Rollouts"),
        (Rollouts([]), "no samples"),
        (Rollouts([[1], []]), "tokens of sample 1"),
        (Rollouts([1, 2, 3]), "in one dimension"),
        (Rollouts([[1.0, 2.0]]), "integer ids"),
        (Rollouts(["text"]), "must hold numbers"),
        (Rollouts([[1, 2]], [[1, 0.5]]), "put weights in a per-token field"),
        (Rollouts([[1, 2]], [[1]]), r"loss_masks has shape \[1\] in sample 0"),
        (Rollouts([[1], [2]], per_sample={"a": [1]}), "1 entries for 2 samples"),
        (Rollouts([[1], [2]], per_sample={"a": [[1], [1, 2]]}), r"\[2\] in sample 1"),
        (Rollouts([[1]], per_token={"a": [[1]]}, per_sample={"a": [1]}), "rename one"),
    ],
)
def test_a_malformed_batch_is_refused(rollouts, message):
    with pytest.raises(InputError, match=message):
        FlatBatch.of(rollouts)


def misuse_a_microbatch():
    with open_loader() as loader:
        (mb,) = loader.plan(make_rollouts([6]))
    return [
        fault_of(mb.at_labels, "old"),
        fault_of(mb.per_sample, "old"),
        fault_of(mb.sum_per_sample, mb.tokens[None]),
        fault_of(mb.sum_per_sample, mb.tokens, mb.tokens),
        fault_of(mb.spread, mb.tokens),
    ]


def test_a_microbatch_refuses_unknown_fields_and_wrong_shapes(ranks):
    (faults,) = ranks.run(1, misuse_a_microbatch)
    messages = ["only ['advantage']"] * 2 + ["shape [1, 6]", "give torch.bool", "per owned sample"]
    for fault, message in zip(faults, messages, strict=True):
        assert message in fault


def plan_tied(lengths, ties, address=None):
    batch = replace(make_rollouts(lengths), ties=ties)
    with (
        SchedulerClient(address) if address else nullcontext() as client,
        open_loader(client=client) as loader,
    ):
        own = batch.select(range(len(batch))[dist.get_rank() :: 4])
        shared = loader.share(own)
        steps = [loader.plan(shared, forward_only=flag) for flag in (False, True)]
    return [[shared.ties[list(mb.owned_samples)].tolist() for mb in step] for step in steps]


def test_tied_samples_from_any_ranks_are_owned_together(ranks):
    lengths, ties = [30, 21, 3, 9, 8, 7, 15, 2, 5], [-4, -4, 70, 1, 1, 70, 2, 70, 3]
    local = ranks.run(4, plan_tied, lengths, ties)
    for passes in zip(*local, strict=True):
        packs = [pack for own in passes for pack in own]
        assert sorted(tie for pack in packs for tie in pack) == sorted(ties)
        assert all(pack.count(tie) == ties.count(tie) for pack in packs for tie in pack)
    with ServiceProcess("--no-dataset") as service:
        assert ranks.run(4, plan_tied, lengths, ties, service.address) == local


def misuse_ties():
    def fault(ties):
        return fault_of(loader.plan, replace(make_rollouts([40, 40, 3]), ties=ties))

    with open_loader() as loader:
        odd = [0, 1, 1] if dist.get_rank() == 1 else None
        return [fault(ties) for ties in ([0, 0, 1], [0, 1], [0.5, 1, 2], odd, [0, 1, 1])]


def test_bad_ties_are_refused_on_every_rank(ranks):
    expected = ["fit no group", "2 entries for 3", "one integer", "rank 1 has ties", "no fault"]
    for faults in ranks.run(4, misuse_ties):
        assert all(text in fault for text, fault in zip(expected, faults, strict=True)), faults


def warnings_about_masked_batches():
    with mock.patch("trainer.loader.empty_steps._log") as log, open_loader() as loader:
        for flag in (True, False):
            loader.plan(Rollouts([[1, 2, 3]], [[False] * 3]), forward_only=flag)
    return [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


def test_a_run_whose_batches_have_no_targets_says_so(ranks):
    (step, run), *others = ranks.run(4, warnings_about_masked_batches)
    assert "has no targets, and so no loss (1 of 1" in step and "has learned nothing" in run
    assert not any(others)
