"""A GPU kernel for many documents is used only once it has agreed with the plain form."""

import dataclasses
import sys

import pytest
import torch

from scheduler_service.errors import InputError
from tests.huggingface.families import make_family
from tests.huggingface.models import pack_alone
from tests.recurrent.kernels import delta_kernel, mamba_kernel
from tests.training.harness import make_documents
from trainer.huggingface import PackedCausalLM
from trainer.recurrent.scans import Scan

KERNELS = {
    "qwen3_5_text": ("torch_chunk_gated_delta_rule", delta_kernel, "cu_seqlens"),
    "falcon_h1": ("mamba2_chunk_scan", mamba_kernel, "seq_idx"),
}


@pytest.mark.parametrize("keeps_apart", [True, False])
@pytest.mark.parametrize("family", KERNELS)
def test_documents_share_a_call_only_if_the_kernel_keeps_them_apart(
    family, keeps_apart, monkeypatch
):
    name, kernel, boundaries = KERNELS[family]
    model, documents = make_family(family, torch.float32), make_documents([9, 1, 6])
    expected = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens, _ in documents])
    were_packed = []

    def installed(*inputs, **options):
        were_packed.append(options.get(boundaries) is not None)
        return kernel(*inputs, **options | ({} if keeps_apart else {boundaries: None}))

    monkeypatch.setattr(sys.modules[type(model).__module__], name, installed)
    packed = PackedCausalLM(model)
    were_packed.clear()
    logits = packed(pack_alone(documents), returns="logits").logits
    assert set(were_packed) == {keeps_apart}
    torch.testing.assert_close(logits[:16], expected, rtol=1e-4, atol=1e-4)


def test_a_kernel_whose_backward_is_wrong_on_any_document_is_refused(monkeypatch):
    def doubles_a_gradient(q, *inputs, **options):
        return delta_kernel(2 * q - q.detach(), *inputs, **options)

    model = make_family("qwen3_5_text", torch.float32)
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", doubles_a_gradient)
    monkeypatch.setattr(Scan, "on_cpu", lambda scan: dataclasses.replace(scan, kernel=delta_kernel))
    with pytest.raises(InputError, match=r"kernel that fails \(.* gradient .* 100%.*; upgrade"):
        PackedCausalLM(model)
