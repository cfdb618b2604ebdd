"""A dataset of preference pairs, from its file to the ranks' microbatches."""

import pytest

from scheduler_service.client import SchedulerClient
from tests.data.files import write_arrow
from tests.service_process import ServiceProcess
from tests.training.test_loader import fault_of, make_loader

LENGTHS = [(40, 50), (3, 9), (17, 2), (20, 25), (5, 5), (2, 30), (8, 7)]


@pytest.fixture
def pairs(tmp_path):
    """Every token of pair n is 100 + n on the chosen side, and 200 + n on the rejected."""
    columns = {
        f"{name}_input_ids": [[base + n] * pair[side] for n, pair in enumerate(LENGTHS)]
        for side, (name, base) in enumerate([("chosen", 100), ("rejected", 200)])
    }
    return write_arrow(tmp_path / "pairs.arrow", columns)


def held_tokens(path, address=None, **options):
    """(iteration, round, group, document, token) for each of this rank's real tokens."""
    if address:
        with SchedulerClient(address) as client:
            return held_tokens(client, **options)
    with make_loader(path, batch={"epochs": 2}, **options) as loader:
        return [
            (step.iteration, mb.round, tuple(mb.layout.group.ranks), document, token)
            for step in loader
            for mb in step
            for document, token in zip(
                mb.documents[~mb.padding_mask].tolist(),
                mb.tokens[~mb.padding_mask].tolist(),
                strict=True,
            )
        ]


def test_each_chosen_document_is_followed_by_its_rejected_one(ranks, pairs):
    found = ranks.run(3, held_tokens, pairs, pairs=True)
    held = [entry for rank in found for entry in rank]
    assert len(held) == 2 * sum(map(sum, LENGTHS))
    assert {len(group) for _, _, group, _, _ in held} == {1, 3}
    documents = set(held)
    for *pack, document, token in documents:
        assert token // 100 == 1 + document % 2
        assert (*pack, document ^ 1, token + (-100 if document % 2 else 100)) in documents


@pytest.mark.slow
def test_a_service_ties_pairs_as_the_ranks_do(ranks, pairs):
    with ServiceProcess(str(pairs)) as service:
        served = ranks.run(3, held_tokens, None, service.address, pairs=True)
        faults = ranks.run(3, fault_of, held_tokens, None, service.address)
    assert served == ranks.run(3, held_tokens, pairs, pairs=True)
    assert all("would learn the rejected answers" in fault for fault in faults)


def test_only_a_loop_that_asks_for_pairs_gets_them(ranks, pairs, tmp_path):
    (fault,) = ranks.run(1, fault_of, held_tokens, pairs, cap=128)
    assert "--column chosen_input_ids" in fault
    single = write_arrow(tmp_path / "single.arrow", [[1, 2]])
    (fault,) = ranks.run(1, fault_of, held_tokens, single, pairs=True)
    assert "the data holds none" in fault
