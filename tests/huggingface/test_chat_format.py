"""A base model that is tuned on prepared chats is exported as a chat model."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from examples import dpo
from scheduler_service.cli import main
from scheduler_service.data import DatasetRef, DataSource
from scheduler_service.errors import InputError
from scheduler_service.prepare.chat_format import ChatFormat, ProcessorFlags, chat_format_of
from tests.data.files import load
from tests.huggingface.models import save_model
from tests.prepare.templates import PLAIN, assistant, user
from tests.service_process import ServiceProcess
from tests.training.harness import run_training, words
from trainer.huggingface import save_with_tokenizer
from trainer.huggingface.chat_format import install_chat_format

WORDS = ["?", "</s>", "<user>", "<assistant>", "<end>", "Sum", "Nine"]


@pytest.fixture
def base(tmp_path):
    folder = save_model(tmp_path / "base", "llama", eos_token_id=1)
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(WORDS[1:5])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


def prepared(base, output, template=PLAIN, row=None):
    source, file = base.with_name("chats.jsonl"), base.with_name("chat.jinja")
    source.write_text(json.dumps(row or {"messages": [user("Sum"), assistant("Nine")]}))
    file.write_text(template)
    assert not main(
        words("prepare", source, "--tokenizer", base, "--chat-template", file, "-o", output)
    )
    return output


@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_export_has_the_datas_template_and_stops_where_it_closes(ranks, base, tmp_path, served):
    data = prepared(base, tmp_path / "served/chats.arrow")
    job = words("--model", base, "--global-batch-size 1 --train-iters 15 --lr 0.02")
    job += words("--max-seqlen-per-dp-cp-rank 16 --export", tmp_path / "tuned")
    if served:
        with ServiceProcess(data) as service:
            (tmp_path / "mounted").mkdir()
            (tmp_path / "mounted/chats.arrow").write_bytes(data.read_bytes())
            data.with_suffix(".arrow.chat").rename(tmp_path / "mounted/chats.arrow.chat")
            job += [f"--data-path-map={data.parent}={tmp_path}/mounted"]
            assert ranks.run(1, run_training, [*job, "--scheduler-addr", service.address]) == [None]
    else:
        assert ranks.run(1, run_training, [*job, "--data-path", str(data)]) == [None]

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert tokenizer.chat_template == PLAIN
    prompt = tokenizer.apply_chat_template(
        [user("Sum")], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert model.config.eos_token_id == tokenizer.eos_token_id == WORDS.index("<end>")
    (tokens,) = model.generate(prompt["input_ids"], max_new_tokens=8, do_sample=False)
    assert [WORDS[i] for i in tokens] == ["<user>", "Sum", "<end>", "<assistant>", "Nine", "<end>"]


def run_dpo_example(flags):
    dpo.train(dpo.parse_args(flags), "cpu")


def test_an_own_loops_export_has_the_tokenizer_and_the_template_too(ranks, base, tmp_path):
    pair = {"prompt": [user("Sum")], "chosen": [assistant("Nine")], "rejected": [assistant("Sum")]}
    data, tuned = prepared(base, tmp_path / "pairs.arrow", row=pair), tmp_path / "tuned"
    job = words("--model", base, "--data-path", data, "--global-batch-size 1 --train-iters 1")
    ranks.run(1, run_dpo_example, [*job, "--export", str(tuned)])
    tokenizer, model = (
        AutoTokenizer.from_pretrained(tuned),
        AutoModelForCausalLM.from_pretrained(tuned),
    )
    assert tokenizer.chat_template == PLAIN
    assert model.config.eos_token_id == tokenizer.eos_token_id == WORDS.index("<end>")

    model.model.norm.weight.data[0] = float("nan")
    with pytest.raises(ArithmeticError, match=r"norm\.weight is not finite"):
        save_with_tokenizer(model, tmp_path / "ruined")
    assert not (tmp_path / "ruined").exists()


def test_the_record_is_no_part_of_the_data_and_two_must_agree(base, tmp_path):
    file = load(prepared(base, tmp_path / "chats.arrow")).ref
    folder = load(prepared(base, f"{tmp_path}/shards/")).ref
    assert chat_format_of([file, folder]) == ChatFormat(PLAIN, ("<end>",))
    other = load(prepared(base, tmp_path / "other.arrow", " " + PLAIN)).ref
    with pytest.raises(InputError, match="different chat templates"):
        chat_format_of([folder, other])
    (tmp_path / "chats.arrow.chat").unlink()
    assert chat_format_of([file]) is None
    assert load(tmp_path / "chats.arrow").ref.fingerprint == file.fingerprint == folder.fingerprint


def test_a_closing_of_several_tokens_becomes_a_stop_string(base):
    install_chat_format(ChatFormat(PLAIN, ("### End",)), base)
    generation = AutoModelForCausalLM.from_pretrained(base).generation_config
    assert (generation.stop_strings, generation.eos_token_id) == (["### End"], 1)


def test_an_export_takes_only_those_processor_flags_that_all_datasets_share(tmp_path, caplog):
    refs = []
    for name, flags in enumerate([None, ProcessorFlags(100, 2.0), ProcessorFlags(400, 2.0)]):
        (tmp_path / f"{name}.arrow").write_bytes(b"\xff\xff\xff\xff")
        (tmp_path / f"{name}.arrow.chat").write_bytes(ChatFormat(PLAIN, (), flags).to_json())
        refs.append(DatasetRef(DataSource(str(tmp_path / f"{name}.arrow")), "", ()))
    assert chat_format_of(refs[:2]).processor == ProcessorFlags(100, 2.0) and not caplog.messages
    assert chat_format_of(refs).processor == ProcessorFlags(None, 2.0)
    assert "different --max-pixels" in caplog.text
