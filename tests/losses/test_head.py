import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.losses import head


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("frozen_head", [False, True])
def test_chunks_give_the_plain_loss_without_the_full_logits(monkeypatch, frozen_head):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * 50)
    torch.manual_seed(0)
    hidden = torch.randn(45, 4, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(50, 4, dtype=torch.float64, requires_grad=not frozen_head)
    labels = torch.randint(50, (45,)).masked_fill(torch.rand(45) < 0.3, -100)
    inputs = [hidden] if frozen_head else [hidden, weight]
    with LargestTensor() as largest:
        own = head.Distribution(hidden, lambda rows: rows @ weight.T, 50)
        ours = head.Reader().summed_loss(own, labels, [weight])
        gradients = torch.autograd.grad(ours * 0.3, inputs)
    plain = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="sum")
    expected = torch.autograd.grad(plain * 0.3, inputs)
    torch.testing.assert_close((ours, gradients), (plain, expected), rtol=1e-12, atol=1e-12)
    assert largest.size == 7 * 50
