"""Which ring and kernel the trainer prices on two nodes of H100s, by what is installed."""

from types import SimpleNamespace

import pytest
import torch

from scheduler_service.costs import HARDWARE, MODELS, derive_cost
from trainer.app import assembly
from trainer.app.flags import parse_args
from trainer.attention import selection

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
    for module in selection, selection.cuda:
        monkeypatch.setattr(module, "importlib", found)
    monkeypatch.setattr(selection.cuda, "_capability", lambda device: (9, 0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    job = f"--data-path unread --global-batch-size 8 --max-seqlen-per-dp-cp-rank {budget} {flags}"
    config = parse_args(job.split())
    mesh = SimpleNamespace(
        settings=config.settings,
        device=torch.device("cuda", 0),
        domain=SimpleNamespace(size=lambda: 16),
        places_per_node=lambda ranks: ranks,
    )
    blueprint = SimpleNamespace(shape=MODELS[model], lora=None)
    spec, setup = assembly._job_spec(config, blueprint, mesh, HARDWARE["h100"], None)
    assert (spec.topology.ring, setup.kernel) == (ring, kernel)
    priced = derive_cost(MODELS[model], "h100", kernel=kernel)
    assert spec.cost.per_token_squared == priced.per_token_squared
