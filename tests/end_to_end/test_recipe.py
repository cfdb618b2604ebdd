"""The three stages of docs/long-runs.md, scaled down, through the service and on real text."""

import inspect
import json
import re
import shlex
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from scheduler_service.cli import main
from tests.data.files import load
from tests.data.ledger import Ledger
from tests.end_to_end.recorded_training import run_recorded
from tests.huggingface.models import make_model
from tests.rank_pool import RankFailure
from tests.service_process import ServiceProcess
from tests.training.harness import read_metrics, run_training, words

GUIDE = Path(__file__).parents[2] / "docs/long-runs.md"
DIVISORS = {
    "--seq-length": 256,
    "--weight-long-rows": 256,
    "--max-seqlen-per-dp-cp-rank": 64,
    "--global-batch-tokens": 4096,
    "--train-tokens": 500_000,
    "--lr-warmup-iters": 100,
    "--lr-wsd-decay-iters": 100,
    "--save-interval": 100,
}
FOLDERS = ("--load", "--save", "--export", "--metrics-file")
VOCABULARY = 512


def guide_stages(folder, **replaced):
    """The trainer's flags in each stage."""
    script = re.search(r"```bash\n(.*?)```", GUIDE.read_text().replace("\\\n", ""), re.DOTALL)[1]
    common = re.search(r'-m dyncp\.train (.*) "\$@"', script)[1].replace("--bf16", "--fp64")

    def scaled(flag, word):
        if flag in DIVISORS:
            return str(int(float(word)) // DIVISORS[flag])
        return str(folder / word if flag in FOLDERS else replaced.get(flag[2:], word))

    for own in re.findall(r"^stage (--.*)", script, re.MULTILINE):
        given = shlex.split(f"{common} {own} --device cpu")
        yield list(map(scaled, ["", *given], given))


def prepare_texts(folder):
    """Python's own docstrings, source code and reference manual, as three datasets."""
    functions = [each for _, each in inspect.getmembers(inspect, inspect.isfunction)]
    texts = {
        "web": [inspect.getdoc(each) for each in functions if each.__doc__],
        "code": [inspect.getsource(each) for each in functions],
        "books": [topics[name] for name in ("calls", "naming")],
    }
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<eos>"], **options)
    backend.train_from_iterator([text for rows in texts.values() for text in rows], trainer)
    base = folder / "base"
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(base)
    make_model("qwen3", vocab_size=VOCABULARY, max_position_embeddings=128).save_pretrained(base)
    for name, rows in texts.items():
        source = folder / f"{name}.jsonl"
        source.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
        assert (
            main(words("prepare", source, "--tokenizer", base, "-o", folder / f"{name}.arrow")) == 0
        )
    return {name: folder / f"{name}.arrow" for name in texts}


def recorded(folder):
    """For each iteration of a launch: its samples, sorted, and the sum of its token ids."""
    samples, sums = defaultdict(list), defaultdict(int)
    for record in (each for path in folder.iterdir() for each in read_metrics(path)):
        samples[record["iteration"]] += map(tuple, record["samples"])
        sums[record["iteration"]] += record["token_sum"]
    return {at: (sorted(samples[at]), sums[at]) for at in samples}


def after(flag, argv, count=1):
    return argv[argv.index(flag) + 1 :][:count]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_recipe_survives_a_kill_in_each_stage_and_accounts_for_every_row(
    ranks, tmp_path, capsys
):
    paths = prepare_texts(tmp_path)
    steps = {}
    with ServiceProcess(*(f"{name}={path}" for name, path in paths.items())) as service:
        replaced = {"model": tmp_path / "base", "scheduler-addr": service.address}
        for argv in guide_stages(tmp_path / "unbroken", **replaced):
            assert ranks.run(2, run_training, argv) == [None] * 2
        unbroken = read_metrics(tmp_path / "unbroken/metrics.jsonl")
        stages = list(guide_stages(tmp_path / "run", **replaced))
        for number, (argv, world) in enumerate(zip(stages, (1, 3, 4), strict=True), 1):
            own = [record["iteration"] for record in unbroken if record["stage"] == number]
            killed_at = own[3] | 1  # the newest checkpoint is then two updates behind
            before, resumed = tmp_path / f"killed-{number}", tmp_path / f"resumed-{number}"
            with pytest.raises(RankFailure):  # which ends the other rank too, as torchrun would
                ranks.run(2, run_recorded, before, argv, killed_at)
            service.restart()
            for each in stages[:number]:  # the whole script again
                assert ranks.run(world, run_recorded, resumed, each) == [None] * world
            before, resumed = recorded(before), recorded(resumed)
            assert sorted(before.keys() & resumed.keys()) == [killed_at - 1, killed_at]
            assert before | resumed == resumed | before and sorted(before | resumed) == own
            steps |= before | resumed

    records = read_metrics(tmp_path / "run/metrics.jsonl")
    for key in ("iteration", "stage", "lr", "loss", "grad_norm"):
        expected = [record[key] for record in unbroken]
        assert [record[key] for record in records] == pytest.approx(expected, rel=1e-5)
    assert any(set(record["tokens_by_cp_size"]) != {"1"} for record in records)
    assert AutoConfig.from_pretrained(tmp_path / "run/model").rope_parameters["rope_theta"] == 5e6

    datasets = {name: load(path) for name, path in paths.items()}
    ledgers = {name: Ledger(dataset.lengths) for name, dataset in datasets.items()}
    for number, argv in enumerate(stages, 1):
        blend = re.findall(r"(\d\.\d) (web|code|books)", " ".join(argv))
        names, tokens = [name for _, name in blend], defaultdict(int)
        above = int(*after("--weight-long-rows", argv)) if "--weight-long-rows" in argv else None
        for ledger in ledgers.values():
            ledger.begin_stage(int(*after("--seq-length", argv)), "split", above)
        for record in (each for each in records if each["stage"] == number):
            # Only the listing has an order within the batch, which matters where an epoch ends.
            capsys.readouterr()
            flags = "--json --load", tmp_path / "run/128k", "--iteration", record["iteration"]
            assert main(words("batch", *paths.values(), *flags)) == 0
            listed = [
                (Path(each["dataset"]).stem, each["row"], each["start"], each["length"])
                for each in json.loads(capsys.readouterr().out)["samples"]
            ]
            trained, token_sum = steps[record["iteration"]]
            assert sorted((names.index(name), *rest) for name, *rest in listed) == trained
            assert token_sum == sum(np.sum(datasets[n].read(*rest).tokens) for n, *rest in listed)
            for name, row, start, length in listed:
                ledgers[name].take(row, start, length)
                tokens[name] += length
        for weight, name in blend:
            assert record[f"{name}/token_share"] == tokens[name] / sum(tokens.values())
            assert record[f"{name}/token_share"] == pytest.approx(float(weight), abs=0.03)
    assert min(ledgers["books"].epochs) >= 1 and ledgers["books"].from_half_used_rows
