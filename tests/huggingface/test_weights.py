"""Loading files that name and split weights differently from the model."""

import pytest
import torch

from tests.huggingface.models import make_model
from tests.huggingface.vision import make_vlm
from trainer.huggingface.source import find_weight_files
from trainer.huggingface.weights import load_converted


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "llava"])
def test_a_model_gets_back_what_it_saved_under_older_names(tmp_path, family, shard_size):
    model = make_vlm(family) if family == "llava" else make_model(family)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "first", max_shard_size=shard_size)
    files = find_weight_files(str(tmp_path / "first"))
    assert not files.layout.keys() <= saved.keys()
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)

    missing, unexpected = load_converted(model, files)
    torch.testing.assert_close(dict(model.state_dict()), saved, rtol=0, atol=0)
    assert missing == list(model.all_tied_weights_keys) and not unexpected
    model.save_pretrained(tmp_path / "second")
    assert find_weight_files(str(tmp_path / "second")).layout.keys() == files.layout.keys()
