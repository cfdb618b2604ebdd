"""`--model` gets the gradients that plain transformers gets on one document at a time."""

import pytest

from tests.huggingface.models import BALANCE
from tests.huggingface.reference import TOLERANCE, Reference
from tests.training.harness import (
    assert_matches,
    cp_sizes_used,
    job_flags,
    make_documents,
    mixed_lengths,
    run_first_step,
    words,
)

CAP = 16
FSDP = "--use-torch-fsdp2"
RECOMPUTE = "--recompute-activations"
PER_PACK = "--moe-router-load-balancing-type aux_loss"


@pytest.fixture
def check(ranks, saved, tmp_path):
    def check(family, documents, flags="", precision="--fp64", tolerance=TOLERANCE):
        model = ["--model", saved(family), "--moe-z-loss-coeff 0.003", precision]
        argv = words(job_flags(tmp_path, documents, cap=CAP), model, flags)
        outcomes = ranks.run(4, run_first_step, argv)
        packs = None
        if PER_PACK in flags:
            packs = {tuple(rows) for each in outcomes for _, rows in each.microbatches if rows}
        balance = 0.5 if "--moe-aux-loss-coeff 0.5" in flags else BALANCE.get(family)
        balance = 0 if "-type none" in flags else balance
        check.reference = Reference(saved(family))
        logged, gradients = check.reference.step(documents, packs=packs, balance=balance, z=0.003)
        if "-type none" in flags:
            del logged["load_balancing_loss"]
        gradients = {f"model.{name}": gradient for name, gradient in gradients.items()}
        assert_matches(outcomes, logged, gradients, tolerance)
        return outcomes

    return check


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, "") for family in ("llama", "qwen3", "deepseek_v3")),
        *((family, f"{FSDP} {RECOMPUTE}") for family in ("llama", "qwen2", "deepseek_v3")),
        ("llama", "--performance-mode --recompute-policy keep-attention"),
        ("qwen3_moe", f"{FSDP} --recompute-policy planned --expert-model-parallel-size 2"),
        ("qwen3_moe", f"{FSDP} {RECOMPUTE} --moe-aux-loss-coeff 0.5"),
        ("qwen3_moe", "--moe-router-load-balancing-type none"),
        ("qwen3_moe", PER_PACK),
        ("deepseek_v2", FSDP),
        ("phi", FSDP),
    ],
)
def test_mixed_cp_sizes_match_plain_transformers(check, family, flags):
    outcomes = check(family, make_documents(mixed_lengths(4, CAP)), flags)
    assert cp_sizes_used(outcomes) == {1, 2, 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", FSDP),
        ("qwen3_moe", FSDP),
        ("qwen3_moe", ""),
        ("deepseek_v3", f"{FSDP} {RECOMPUTE}"),
    ],
)
def test_ranks_with_no_samples_and_experts_with_no_tokens(check, family, flags):
    outcomes = check(family, make_documents([4, 3], supervised=1), flags)
    assert any(not any(rows for _, rows in outcome.microbatches) for outcome in outcomes)
    if family in BALANCE:
        assert 0 < len(check.reference.experts_used) < 2 * 16


@pytest.mark.parametrize("flags", ["", FSDP])
def test_bfloat16_stays_within_its_rounding(check, flags):
    check("llama", make_documents(mixed_lengths(2, CAP)), flags, "--bf16", tolerance=0.05)
