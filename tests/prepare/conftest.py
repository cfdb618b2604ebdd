import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from scheduler_service.cli import main
from scheduler_service.errors import InputError
from tests.data.files import load, targets_of
from tests.prepare.templates import CHATML


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|start|>", "<|end|>", "<|eos|>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["Say: Paris user assistant\nParis Oui, café"], trainer)
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", chat_template=CHATML, model_max_length=8
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest.fixture
def run(tmp_path, tokenizer_folder, capsys):
    """Runs the command and returns its output's path. Raises its message if it fails."""

    def run(source, *flags, template=None, tokenizer=tokenizer_folder, output="out.arrow"):
        if isinstance(source, list):
            lines = "".join(json.dumps(record) + "\n" for record in source)
            (source := tmp_path / "input.jsonl").write_text(lines)
        if template is not None:
            (tmp_path / "template.jinja").write_text(template)
            flags = (*flags, "--chat-template", tmp_path / "template.jinja")
        arguments = [source, *flags, "--tokenizer", tokenizer, "-o", f"{tmp_path}/{output}"]
        if main(["prepare", *map(str, arguments)]) != 0:
            raise InputError(capsys.readouterr().err)
        return tmp_path / output

    return run


@pytest.fixture
def prepare(run):
    return lambda *arguments, **options: load(run(*arguments, **options))


@pytest.fixture
def marked(prepare, tokenizer):
    """Each prepared row as text, with its targets between « and »."""

    def marked(source, *flags, **options):
        dataset = prepare(source, *flags, "--overwrite", **options)
        assert targets_of(dataset)
        return [mark(tokenizer, *dataset.read(row)) for row in range(len(dataset))]

    return marked


def mark(tokenizer, tokens, mask):
    mask = [True] * len(tokens) if mask is None else mask
    edges = [i for i in range(1, len(mask)) if mask[i] != mask[i - 1]]
    runs = zip([0, *edges], [*edges, len(mask)], strict=True)
    return "".join(
        ("«{}»" if mask[start] else "{}").format(tokenizer.decode(tokens[start:end]))
        for start, end in runs
    )
