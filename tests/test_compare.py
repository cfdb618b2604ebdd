"""The comparer that all start-up checks share."""

import pytest
import torch

from trainer.compare import IDENTICAL, KERNEL, LOGITS, compare, compare_functions

GENERATOR = torch.Generator().manual_seed(0)
INPUTS = {
    "input": torch.randn(6400, 4, generator=GENERATOR),
    "weight": torch.randn(4, generator=GENERATOR),
    "index": torch.arange(6400).flip(0),
}


def plain(x, weight, index):
    return (x * weight)[index]


def in_place_and_narrow(x, weight, index):
    return x.mul_(weight).bfloat16()[index]


def loses_a_gradient(x, weight, index):
    return plain(x, weight.detach(), index)


def wrong_in_one_tile(x, weight, index):
    return plain(x, weight, index) * torch.where(index < 64, 1.2, 1)[:, None]


@pytest.mark.parametrize(
    ("fast", "fault"),
    [
        (in_place_and_narrow, None),
        (loses_a_gradient, "its weight gradient differs from the reference by 100%, where 5% is"),
        (wrong_in_one_tile, "its output differs"),  # by 2% of the whole
        (lambda *inputs: plain(*inputs).detach(), "its input gradient differs"),
        (lambda *inputs: plain(*inputs) / 0, "its output is not finite"),
        (lambda *inputs: plain(*inputs)[:1], "has the wrong shape"),
    ],
)
def test_functions_are_compared_forward_and_backward_and_leave_no_trace(fast, fault):
    before, state = INPUTS["input"].clone(), torch.get_rng_state()
    with torch.no_grad():
        difference = compare_functions(fast, plain, INPUTS, KERNEL)
    assert difference.passed if fault is None else fault in str(difference)
    assert difference.passed == (fault is None) and difference.error > 0
    assert INPUTS["input"].equal(before) and torch.get_rng_state().equal(state)


def test_a_limit_follows_the_rounding_unless_results_must_be_identical():
    exact = INPUTS["input"]
    rounded, epsilon = exact.bfloat16(), torch.finfo(torch.bfloat16).eps
    assert not compare("logits", rounded, exact, LOGITS).passed
    assert compare("logits", rounded, exact, LOGITS, epsilon).passed
    nearly = exact.clone()
    nearly[7, 1] = nearly[7, 1].nextafter(torch.tensor(9.0))
    assert not compare("logits", nearly, exact, IDENTICAL, epsilon).passed
    assert compare("logits", exact.clone(), exact, IDENTICAL).passed
