"""Messages between ranks, on the host."""

import numpy as np
import pytest
import torch

from scheduler_service.errors import InputError
from trainer.agreement import Agreement
from trainer.host_messages import send


def tensors(sender):
    whole = torch.arange(6.0).reshape(2, 3) + sender
    return [whole.bfloat16().T, whole > 2, whole[0, 0].double(), whole[:0]]


def pass_on():
    """Each rank but the last writes to the next one. Then one fails to write."""
    agreement = Agreement(60)
    rank = agreement.rank
    message = {"file": b"\x00\xff\x01", "tensors": tensors(rank), "array": np.arange(3)[::-1]}
    received = send(agreement, lambda: {rank + 1: message} if rank < 2 else {})

    def write():
        if rank == 1:
            raise InputError("row 7 is bad")
        return {1: "unread"}

    with pytest.raises(InputError, match="row 7 is bad"):
        send(agreement, write)
    agreement.close()
    return received


def test_messages_arrive_whole_and_a_fault_reaches_all_ranks(ranks):
    received = ranks.run(3, pass_on)
    assert [list(each) for each in received] == [[], [0], [1]]
    for sender, each in enumerate(received[1:]):
        assert each[sender]["file"] == b"\x00\xff\x01"
        assert each[sender]["array"].tolist() == [2, 1, 0]
        torch.testing.assert_close(each[sender]["tensors"], tensors(sender), rtol=0, atol=0)
