import subprocess
import sys

import pytest

from scheduler_service.errors import InputError
from scheduler_service.flags import split_blend
from trainer.app import flags as trainer_flags
from trainer.app.config import ScheduleConfig


def parse_args(words):
    return trainer_flags.parse_args(["--data-path=unread", *words])


def test_hybrid_is_an_alias_that_warns(caplog):
    with pytest.raises(InputError, match="--dynamic-context-parallel contradicts"):
        parse_args(["--hybrid-context-parallel", "--sequence-packing-scheduler=dp_balanced"])
    assert "use --dynamic-context-parallel" in caplog.text


def test_a_flag_with_no_effect_warns(caplog):
    parse_args(["--min-lr=1e-5", "--num-experts=4", "--moe-z-loss-coeff=0.1"])
    assert caplog.messages == ["--min-lr has no effect without --lr-decay-style"]


def test_dp_balanced_holds_the_planner_to_one_size():
    args = parse_args(["--sequence-packing-scheduler=dp_balanced", "--context-parallel-size=3"])
    assert args.job.spec(ranks=12).topology.cp_sizes == (3,)


def test_batches_do_not_depend_on_the_hardware():
    small = parse_args(["--max-seqlen-per-dp-cp-rank=16"]).job.spec(ranks=2)
    assert small.batch == parse_args([]).job.spec(ranks=64).batch
    assert small.batch.seq_length is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataloader-type cyclic", "follows from --seed"),
        ("--cuda-graph-impl local", "a CUDA graph fixes both"),
        ("--share-prefixes", "this trainer takes none"),
        ("--mock-data --data-path x", "stands in for"),
        ("--sequence-parallel", "needs --tensor-model-parallel-size"),
        ("--fsdp --pipeline-model-parallel-size 2", "does not combine"),
        ("--model org/name --tensor-model-parallel-size 2", "only with the built-in"),
        ("--model org/name --mtp-num-layers 1", "only with the built-in"),
        ("--export out", "for Hugging Face models"),
        ("--save-interval 5", "needs --save"),
        ("--eval-interval 5", "validation needs"),
        ("--adam-eps 0", "above 0"),
        ("--finetune --load a --save b/../a", "a folder other than"),
        ("--new-stage", "needs --load"),
        ("--new-stage --finetune --load a", "drop one"),
        ("--lr-decay-style WSD --lr-decay-iters 5 --lr-wsd-decay-iters 6", "do not fit"),
        ("--lr 0.1 --min-lr 0.2", "above --lr"),
    ],
)
def test_flags_that_cannot_work_are_refused_with_the_reason(flags, message):
    with pytest.raises(InputError, match=message):
        parse_args(flags.split())


@pytest.mark.parametrize("flags", ["--lr nan", "--global-batch-size 0", "--seed -1"])
def test_impossible_numbers_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        parse_args(flags.split())
    assert f"argument {flags.split()[0]}: expected" in capsys.readouterr().err


def test_blends():
    assert split_blend(["2024"]) == (("2024",), ())
    assert split_blend(["a", "b"]) == (("a", "b"), ())
    assert split_blend(["0.7", "a", "0.3", "b"]) == (("a", "b"), (0.7, 0.3))
    with pytest.raises(InputError, match="a weight before every dataset"):
        split_blend(["0.7", "a", "b"])


def test_cosine_decay():
    schedule = ScheduleConfig(1.0, 0.2, 2, "cosine", 6)
    assert [schedule.at(n) for n in (0, 1, 2, 4, 6, 9)] == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


def test_warmup_stable_decay():
    flags = "--lr 1 --min-lr 0.2 --lr-warmup-iters 2 --lr-decay-style wsd"
    schedule = parse_args(flags.split()).optimizer.schedule.over(100, 140)
    rates = [schedule.at(n) for n in (100, 101, 135, 136, 137, 139, 140, 150)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 0.8, 0.4, 0.2, 0.2])


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("trainer.__main__", "torch"),
        ("scheduler_service.cli.serve", "torch"),
        ("scheduler_service.planning", "grpc pyarrow"),
    ],
)
def test_import_boundaries(module, unwanted):
    program = f"import sys, {module}; print(*set({unwanted.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


FILE = "# it's the base\n--seed 7 \\\n  --run-name 'a #1 run'  # why\n\n--lr=0.5 --save x#y\n"


@pytest.mark.parametrize(
    "saved", [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.strip().encode()]
)
def test_flags_from_a_file_stand_where_it_is_named(tmp_path, saved):
    (path := tmp_path / "flags").write_bytes(saved)
    config = parse_args(["--seed=1", "--args-file", str(path), "--lr=0.25"])
    assert (config.job.batch.seed, config.optimizer.schedule.lr) == (7, 0.25)
    assert (config.loader.run_name, config.checkpoints.save.name) == ("a #1 run", "x#y")


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (FILE.encode("utf-16"), "give a UTF-8 file"),
        (b"--run-name 'open", "No closing quotation"),
        (b"--save $HOME/run", r"holds \$HOME, and no shell expands it"),
        (b"--args-file more", "names another"),
    ],
)
def test_a_file_of_flags_that_could_be_misread_is_refused(tmp_path, saved, message):
    (path := tmp_path / "flags").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        parse_args([f"--args-file={path}"])


def test_iterations_to_skip():
    skip = parse_args(["--skip-iterations", "300-310, 120,305-312,313"]).loader.skip_iterations
    assert (str(skip), len(skip), skip.first_outside(301)) == ("120,300-313", 15, 314)
    for text in ("5-3", "-1", "1;2"):
        with pytest.raises(InputError, match="write them as 120,300-310"):
            parse_args([f"--skip-iterations={text}"])


def test_a_folder_named_like_the_built_in_model_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()  # as the first launch of this command leaves it
    assert parse_args(["--model", "tiny", "--save", "tiny"]).model.name == "tiny"
    (tmp_path / "tiny" / "config.json").write_text("{}")
    with pytest.raises(InputError, match=r"could mean the built-in .* --model \./tiny"):
        parse_args(["--model", "tiny"])
    assert parse_args(["--model", "./tiny"]).model.name == "./tiny"
    assert parse_args([]).model.name == "tiny"
