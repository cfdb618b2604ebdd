"""The run of docs/fine-tuning.md, on a real pretrained model."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, AutoTokenizer

from scheduler_service.data import DataSource, open_dataset
from tests.huggingface.reference import assert_close
from tests.training.harness import read_metrics, torchrun_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GUIDE = Path(__file__).parents[2] / "docs/fine-tuning.md"


def guide_steps():
    """The script that writes the chats, and the arguments of the two commands."""
    text = GUIDE.read_text().replace("\\\n", "")
    script = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    prepare = re.search(r"^dyncp (prepare .*)", text, re.MULTILINE)[1]
    train = re.search(r"^torchrun --nproc-per-node 2 -m dyncp\.train (.*)", text, re.MULTILINE)[1]
    return script, shlex.split(prepare), shlex.split(train)


@torch.no_grad()
def plain_loss(model, dataset):
    """By transformers' own loss function, on one chat at a time."""
    total = targets = 0
    for row in map(dataset.read, range(len(dataset))):
        tokens, mask = torch.tensor(row.tokens)[None], torch.tensor(row.loss_mask)[None]
        labels = tokens.masked_fill(~mask, -100)
        total += model(input_ids=tokens, labels=labels, num_items_in_batch=1).loss.item()
        targets += mask[:, 1:].sum().item()
    return total / targets


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_guide_fine_tunes_a_pretrained_model(tmp_path):
    script, prepare, train = guide_steps()
    for command in (
        [sys.executable, "-c", script],
        [Path(sys.executable).with_name("dyncp"), *prepare],
        torchrun_command(2, train, "--device cpu"),
    ):
        subprocess.run(command, cwd=tmp_path, check=True, timeout=1000)

    # Each of the guide's batches is the whole dataset.
    dataset = open_dataset(DataSource(str(tmp_path / "chats.arrow")))
    metrics = read_metrics(tmp_path / "metrics.jsonl")
    assert metrics[0]["tokens"] == dataset.lengths.sum()
    assert dataset.lengths.max() > int(train[train.index("--max-seqlen-per-dp-cp-rank") + 1])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = plain_loss(model, dataset)
    print(f"first loss {metrics[0]['loss']:.7f}, plain transformers {before:.7f}")
    assert metrics[0]["loss"] == pytest.approx(before, rel=1e-5)

    # The checkpoint has the weights that were validated, and the export has them rounded.
    weights = {f"model.model.{name}": p.detach() for name, p in model.named_parameters()}
    dcp.load(weights, checkpoint_id=tmp_path / "checkpoints/iter_0000005", no_dist=True)
    assert metrics[-1]["valid_loss"] == pytest.approx(plain_loss(model, dataset), rel=1e-4)
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.dtype == torch.bfloat16
    assert_close(tuned.state_dict(), model.bfloat16().state_dict(), tolerance=0)
    after = plain_loss(tuned.float(), dataset)
    print(f"last validation loss {metrics[-1]['valid_loss']:.7f}, the export's {after:.7f}")
    assert after < 0.5 * before
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(MODEL).chat_template
