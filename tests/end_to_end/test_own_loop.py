import re

import pytest
import torch
import torch.nn.functional as F

from examples import own_loop
from tests.training.harness import job_flags, make_documents, mixed_lengths, torchrun


def plain_attention(q, k, v, layout):
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)


@pytest.mark.slow
def test_the_example_under_ddp_follows_one_process_under_sgd(tmp_path, monkeypatch):
    """SGD, unlike Adam, shows a wrong gradient scale in the next loss."""
    documents = make_documents(mixed_lengths(3, 24), supervised=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = job_flags(tmp_path, documents, cap=24)
    status, output = torchrun(3, job, "--train-iters 4", program=[own_loop.__file__])
    assert status == 0, output

    monkeypatch.setattr(own_loop, "attention", plain_attention)
    torch.manual_seed(1234)
    model = own_loop.Model()
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(4):
        rows = [torch.tensor(tokens) for tokens, _ in documents]
        logits = torch.cat([model(row, torch.arange(len(row)), None)[:-1] for row in rows])
        loss = F.cross_entropy(logits, torch.cat([row[1:] for row in rows]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert list(map(float, re.findall(r"loss (\S+)", output))) == pytest.approx(expected, abs=1e-5)
    assert expected[-1] < expected[0] - 0.1
