"""Which ring and kernel the trainer prices on two nodes of H100s, by what is installed."""

from types import SimpleNamespace

import pytest
import torch

from scheduler_service.costs import HARDWARE, MODELS
from scheduler_service.costs.setup import Setup
from trainer import runtime
from trainer.app.flags import parse_args
from trainer.attention import kernels, selection

TE, FA3 = "transformer_engine", "flash_attn_interface"
FIXED = "--sequence-packing-scheduler dp_balanced --context-parallel-size 16"


@pytest.mark.parametrize(
    ("installed", "model", "budget", "flags", "ring", "kernel"),
    [
        ([], "llama3-8b", 16384, "", "two_level", "fa2"),
        ([TE], "llama3-8b", 16384, "", "flat", "cudnn"),
        ([TE], "llama3-8b", 2048, "", "two_level", "fa2"),
        ([TE], "llama3-8b", 16384, FIXED, "two_level", "fa2"),
        ([TE], "llama3-8b", 16384, "--ring two_level", "two_level", "fa2"),
        ([TE], "llama3-8b", 16384, "--attention-backend torch", "two_level", "fa2"),
        ([TE], "llama3-8b", 2048, "--attention-backend te", "flat", "cudnn"),
        ([TE], "gpt-oss-20b", 16384, "", "two_level", "fa2"),
        ([TE, FA3], "llama3-8b", 16384, "", "two_level", "fa3"),
    ],
)
def test_the_default_is_the_faster_ring(monkeypatch, installed, model, budget, flags, ring, kernel):
    found = SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: name in installed or None))
    for module in selection, kernels:
        monkeypatch.setattr(module, "importlib", found)
    monkeypatch.setattr(kernels.cuda, "capability", lambda device: (9, 0))
    job = f"--data-path unread --global-batch-size 8 --max-seqlen-per-dp-cp-rank {budget} {flags}"
    config = parse_args(job.split())
    limits, device = config.job.limits(16), torch.device("cuda", 0)
    topology = config.job.spec(ranks=16).topology
    setup = Setup(MODELS[model], HARDWARE["h100"], config.settings, topology)
    if "ring" not in limits:
        setup = runtime._on_faster_ring(setup, config.attention_backend, device)
    assert setup.topology.ring == ring
    assert selection.expected_kernel(config.attention_backend, device, ring != "flat") == kernel
