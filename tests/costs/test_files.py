import json
from dataclasses import replace

import pytest

from scheduler_service.costs import MODELS, load_cost_file, load_model_shape, save_cost_file
from scheduler_service.costs.presets import PRESETS
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel

COST = CostModel(9e-5, 1.67e-9, 0.01, 0.003, 2e-6, 0.1 + 0.2)
# Users keep these files, so this must load for ever.
VERSION_1 = {
    "format_version": 1,
    "per_token": 9e-5,
    "per_token_squared": 1.67e-9,
    "per_microbatch": 0.01,
    "per_hop": 0.003,
    "hop_per_token_in_node": 2e-6,
    "hop_per_token_across_nodes": 0.30000000000000004,
}


def test_the_format_is_pinned_and_exact(tmp_path):
    path = tmp_path / "cost.json"
    save_cost_file(path, COST)
    assert json.loads(path.read_text()) == VERSION_1
    assert list(tmp_path.iterdir()) == [path]
    path.write_text(json.dumps(VERSION_1), encoding="utf-8-sig")
    assert load_cost_file(path) == COST


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(VERSION_1 | {"format_version": 4}), "upgrade dyncp"),
        (json.dumps(VERSION_1 | {"format_version": "1"}), "write the number 1"),
        (json.dumps(VERSION_1 | {"per_hop": float("nan")}), "cost.json: the cost per_hop is nan"),
        (json.dumps(VERSION_1).replace("per_hop", "hop"), "lacks per_hop and .* key 'hop'"),
        (json.dumps(VERSION_1)[:-1] + ', "per_hop": 1}', '"per_hop" is given twice'),
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "cost.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_cost_file(tmp_path / "cost.json")


def test_unusable_paths_are_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.json"):
        load_cost_file(tmp_path / "absent.json")
    with pytest.raises(InputError, match="cannot write"):
        save_cost_file(tmp_path / "absent" / "cost.json", COST)
    with pytest.raises(InputError, match="neither a preset"):
        load_model_shape("llama-9")


def test_a_model_is_read_from_its_config_or_its_folder(tmp_path):
    config = {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257, "model_type": "gpt2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = load_model_shape(tmp_path)
    assert shape == load_model_shape(str(tmp_path / "config.json"))
    assert shape.active_parameters == 12 * 12 * 768**2 + 768 * 50257


def test_new_terms_make_a_file_of_version_2(tmp_path):
    cost = replace(COST, window=128, window_per_token_squared=1e-9)
    save_cost_file(tmp_path / "cost.json", cost)
    new = {"format_version": 2, "window": 128, "window_per_token_squared": 1e-9}
    assert json.loads((tmp_path / "cost.json").read_text()) == VERSION_1 | new
    assert load_cost_file(tmp_path / "cost.json") == cost


def test_a_config_with_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"n_layer": 2, "n_layer": 4}}')
    with pytest.raises(InputError, match='"n_layer" is given twice'):
        load_model_shape(tmp_path)


def test_a_presets_name_on_the_hub_needs_no_download():
    assert load_model_shape("Qwen/Qwen3-32B") == MODELS["qwen3-32b"]


@pytest.mark.slow
def test_a_model_is_read_from_the_hub():
    pytest.importorskip("huggingface_hub")
    try:
        shape = load_model_shape("HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError as error:
        pytest.skip(str(error))
    assert shape.decoder.parameters == pytest.approx(134.5e6, rel=1e-3)


def test_a_folder_named_like_a_preset_must_hold_that_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, preset = next(iter(PRESETS.items()))
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.json").write_text(json.dumps(preset.config))
    assert load_model_shape(name) == load_model_shape(preset.hub_name)
    (tmp_path / name / "config.json").write_text(json.dumps({**preset.config, "vocab_size": 99}))
    with pytest.raises(InputError, match=f"could mean the preset .* give ./{name} for the folder"):
        load_model_shape(name)
