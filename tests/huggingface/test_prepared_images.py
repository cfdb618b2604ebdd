"""From image files to an exported model, beside plain transformers on one chat at a time."""

import argparse
import contextlib
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

from dyncp import Loader, Settings, add_loader_arguments
from dyncp.huggingface import PackedCausalLM, save_with_tokenizer
from scheduler_service.cli import main
from scheduler_service.client import SchedulerClient
from scheduler_service.costs.derivation import model_flops
from scheduler_service.costs.shape import tower_of
from scheduler_service.data import DataSource, open_dataset
from scheduler_service.prepare.chat_format import ChatFormat
from tests.huggingface.reference import assert_close
from tests.huggingface.vision import IMAGE, make_vlm
from tests.prepare.images import chat, prepare, save_processor, write_image, write_photos
from tests.prepare.test_images import assert_as_processor, rows_of
from tests.prepare.videos import with_transformers_own_pyav_reader, write_video
from tests.service.support import eventually, jobs_of
from tests.service_process import ServiceProcess
from tests.training.harness import read_metrics, run_first_step, run_training, words, write_dataset
from tests.training.sharding import HYBRID, nodes_of_two
from trainer.app.exporting import export_checkpoint
from trainer.huggingface.chat_format import install_chat_format
from trainer.runtime import shape_of

BATCH, STEPS = 4, 3
ADAM = "--lr 0.01 --adam-eps 0.01 --adam-beta2 0.9 --weight-decay 0 --clip-grad 0"


def write_job(folder, family):
    """The second step has no image. The first has a chat that needs two ranks."""
    photos, model = write_photos(folder), folder / "model"
    make_vlm(family, text={"vocab_size": 272}).save_pretrained(model)
    save_processor(model, family)
    chats = [chat(*photos[:4], "Which? " * 30), chat(photos[4]), chat("Hi"), chat("A", photos[5])]
    chats += [chat("No image" * count) for count in range(1, BATCH + 1)]
    chats += [chat(photos[6], "What?"), chat("Hello"), chat("Bye"), chat("Why?")]
    if family in ("qwen3_vl", "llava_onevision"):
        clip = write_video(folder / "clip.mp4", 24, (16, 8))
        chats[-1] = chat({"type": "video", "video": clip, "fps": 2.5}, "And then? " * 16)
    elif family.startswith("qwen"):
        frames = [write_image(folder / f"frame{n}.png", size=(16, 8)) for n in range(8)]
        chats[-1] = chat({"type": "video", "video": frames, "fps": 2}, "And then? " * 16)
    prepare(folder, [{"messages": each} for each in chats], model)
    return chats


def job_flags(folder, *flags, source=None):
    batches = f"--global-batch-size {BATCH} --no-shuffle --train-iters {STEPS} --fp64"
    source = source or ["--data-path", folder / "chats.arrow"]
    model = ["--model", folder / "model", "--max-seqlen-per-dp-cp-rank 280"]
    return words(source, model, batches, ADAM, *flags)


def load(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float64)
    return model, AutoProcessor.from_pretrained(folder)


def mean_loss(model, processor, chats):
    """Over each chat's answer, three letters and a closing token, which one more token follows."""
    losses = []
    for messages in json.loads(json.dumps(chats)):
        options = {}
        for part in messages[0]["content"]:
            if part["type"] == "image":
                part["image"] = load_image(part.pop("path"))
            elif part["type"] == "video" and isinstance(part["video"], str):
                options = {"fps": part["fps"]}
            elif part["type"] == "video":
                part["video"] = list(map(load_image, part["video"]))
                metadata = {"total_num_frames": 8, "fps": 2, "frames_indices": list(range(8))}
                options = {"video_metadata": [metadata]}
        given = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        with with_transformers_own_pyav_reader() if "fps" in options else contextlib.nullcontext():
            inputs = processor.apply_chat_template(messages, **given, processor_kwargs=options)
        logits = model(**inputs.to(torch.float64), use_cache=False).logits[0]
        losses.append(
            F.cross_entropy(logits[-6:-2], inputs["input_ids"][0, -5:-1], reduction="none")
        )
    return torch.cat(losses).mean()


def check_training(folder, chats, exported="export", learns=lambda name: True):
    """The losses of all steps, and the weights at the end."""
    model, processor = load(folder / "model")
    trained = [weight for name, weight in model.named_parameters() if learns(name)]
    optimizer, losses = torch.optim.AdamW(trained, 0.01, (0.9, 0.9), 0.01, 0), []
    for first in range(0, STEPS * BATCH, BATCH):
        model.zero_grad()
        losses.append(mean_loss(model, processor, chats[first : first + BATCH]))
        losses[-1].backward()
        optimizer.step()
    logged = [line["loss"] for line in read_metrics(folder / "metrics.jsonl")]
    assert logged == pytest.approx([loss.item() for loss in losses[-len(logged) :]], rel=1e-6)
    ours, its_processor = load(folder / exported)
    found, expected = ours.state_dict(), model.state_dict()
    for name in [name for name in found if "vision" in name and name.endswith("k_proj.bias")]:
        # CLIP's starts at 0, and softmax ignores it, so it holds nothing but rounding.
        assert (found.pop(name) - expected.pop(name)).abs().max() < 1e-12
    assert_close(found, expected, 1e-5)
    assert its_processor.chat_template == processor.chat_template


def outputs(folder):
    return ["--metrics-file", folder / "metrics.jsonl", "--export", folder / "export"]


@pytest.fixture
def chats(tmp_path):
    return write_job(tmp_path, "llava")


def test_both_towers_train_as_on_one_chat_at_a_time(ranks, tmp_path, chats):
    flags = job_flags(tmp_path, "--vision-tower trained", outputs(tmp_path))
    assert ranks.run(2, run_training, flags) == [None] * 2
    check_training(tmp_path, chats)
    record, (model, _) = read_metrics(tmp_path / "metrics.jsonl")[0], load(tmp_path / "model")
    lengths = open_dataset(DataSource(str(tmp_path / "chats.arrow")), cache_dir=tmp_path).lengths
    shape, settings, first = shape_of(model.config), Settings(vision_tower="trained"), lengths[:4]
    flops = model_flops(shape, settings, first.sum(), (first * first).sum())
    flops += 6 * tower_of(shape).model_flops(settings, 16, 16 * 16)  # the step has six images
    rate = record["model_flops_per_second_per_rank"]
    assert 2 * rate * record["step_seconds"] == pytest.approx(flops)


def first_step_of_own_loop(folder):
    parser = argparse.ArgumentParser()
    add_loader_arguments(parser)
    flags = "--global-batch-size 4 --no-shuffle --train-iters 1 --max-seqlen-per-dp-cp-rank 280"
    args = parser.parse_args(words("--data-path", folder / "chats.arrow", flags))
    model, processor = load(folder / "model")
    settings = Settings(vision_tower="trained", precision="fp64")
    with Loader.from_args(args, model=model, settings=settings, processor=processor) as loader:
        packed = PackedCausalLM(model, runtime=loader.runtime)
        for step in loader:
            for mb in step:
                (packed(mb).loss / step.targets).backward()
    if torch.distributed.get_rank() == 0:
        save_with_tokenizer(model, folder / "with loader", loader)
        save_with_tokenizer(model, folder / "alone")
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    images = [
        len(mb.visuals.patches) if mb.visuals else 0 for mb in step.microbatches if mb.samples
    ]
    return gradients, list(zip(images, step.progress().microbatches, strict=True))


def test_an_own_loop_gets_the_gradients_and_reports_the_towers_work(ranks, tmp_path, chats):
    (one, timings), (other, _) = ranks.run(2, first_step_of_own_loop, tmp_path)
    model, processor = load(tmp_path / "model")
    mean_loss(model, processor, chats[:BATCH]).backward()
    expected = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    expected = {name: each for name, each in expected.items() if not name.endswith("k_proj.bias")}
    assert_close({name: one[name] + other[name] for name in expected}, expected)
    assert any(images > 1 and timing.cp_size == 2 for images, timing in timings)
    for images, timing in timings:
        most = -(-images // timing.cp_size)
        assert (timing.patches, timing.patch_squares) == (16 * most, 256 * most)
    for saved in ("with loader", "alone"):
        assert mean_loss(*load(tmp_path / saved), chats) == mean_loss(model, processor, chats)


def test_tuning_on_text_leaves_the_processor_its_template_for_images(tmp_path):
    saved = save_processor(tmp_path, "llava")
    with_images, for_text = (saved / "chat_template.jinja").read_text(), "{{ messages }}"
    (saved / "chat_template.json").write_text(json.dumps({"chat_template": with_images}))
    (saved / "chat_template.jinja").write_text(for_text)
    install_chat_format(ChatFormat(for_text, ("</s>",)), saved)
    assert AutoProcessor.from_pretrained(saved).chat_template == with_images


def warnings_of(flags):
    with mock.patch("scheduler_service.data.visuals._log") as log:
        assert run_training(flags) is None
    return [text % tuple(values) for (text, *values), _ in log.warning.call_args_list]


def test_tokenized_data_whose_pixels_were_dropped_is_reported(ranks, tmp_path, chats):
    rows = [([9, 10, *[IMAGE] * count, 11], [True] * (count + 3)) for count in (0, 16, 16, 0)]
    source = ["--data-path", write_dataset(tmp_path / "bare.arrow", rows)]
    ((said,),) = ranks.run(1, warnings_of, job_flags(tmp_path, "--train-iters 1", source=source))
    assert re.search(r"bare.arrow, row [12] has 16 of the model's placeholder tokens", said)


def test_a_missing_image_and_a_text_model_are_errors_on_all_ranks(ranks, tmp_path, chats):
    for error in ranks.run(2, run_training, job_flags(tmp_path)):
        assert "chats.arrow was prepared with images" in error
    Path(tmp_path, "mirrored.webp").unlink()
    for error in ranks.run(2, run_training, job_flags(tmp_path, "--vision-tower frozen")):
        assert "image 1 in chats.arrow, row 8 cannot be read: cannot open" in error


@pytest.mark.slow
def test_a_served_job_resumes_on_other_ranks_and_its_checkpoint_exports(
    ranks, tmp_path, chats, capsys
):
    saving = "--vision-tower trained --save-interval 1 --save", tmp_path / "saved"
    with ServiceProcess(tmp_path / "chats.arrow") as service:
        source = ["--scheduler-addr", service.address]
        flags = job_flags(
            tmp_path, *saving, "--use-torch-fsdp2 --recompute-activations", source=source
        )
        assert ranks.run(4, run_training, flags) == [None] * 4
        with SchedulerClient(service.address) as client:
            eventually(
                lambda: [j["totals"]["images"] for j in jobs_of(client).values()], [7].__eq__
            )
        assert main(["stats", "--scheduler-addr", service.address, "--ranks"]) == 0
        assert "7 images, 112 patches" in " ".join(capsys.readouterr().out.split())
        maps = Path(f"/proc/{service.process.pid}/maps").read_text()
        assert "libtorch" not in maps and "/PIL/" not in maps
    resuming = "--use-distributed-optimizer --load", tmp_path / "saved/iter_0000001"
    flags = job_flags(tmp_path, "--vision-tower trained", *resuming, outputs(tmp_path))
    assert ranks.run(2, run_training, flags) == [None] * 2
    check_training(tmp_path, chats)
    export_checkpoint(tmp_path / "saved", tmp_path / "later")
    check_training(tmp_path, chats, exported="later")
    flags[flags.index("trained")] = "frozen"
    assert "vision_tower = trained" in ranks.run(2, run_training, flags)[0]


@pytest.mark.slow
def test_hybrid_sharding_sums_a_tower_that_only_some_rounds_run(ranks, tmp_path, chats):
    chats = [chat("x" * 150)] * 8 + [chat(str(tmp_path / "plain.png"), "What? " * 25)]
    prepare(tmp_path, [{"messages": each} for each in chats], tmp_path / "model")
    flags = job_flags(tmp_path, "--vision-tower trained --global-batch-size 9", HYBRID)
    outcomes = ranks.run(4, first_step_on_nodes, flags)
    assert len(outcomes[0].microbatches) > 1  # and only one round has the image
    model, processor = load(tmp_path / "model")
    mean_loss(model, processor, chats).backward()
    expected = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    expected = {name: each for name, each in expected.items() if not name.endswith("k_proj.bias")}
    for outcome in outcomes:
        assert_close({name: outcome.gradients[f"model.{name}"] for name in expected}, expected)


def first_step_on_nodes(flags):
    with nodes_of_two():
        return run_first_step(flags)


@pytest.mark.slow
def test_a_frozen_tower_stays_as_it_was(ranks, tmp_path, chats):
    flags = "--vision-tower frozen --use-torch-fsdp2 --valid-data-path", tmp_path / "chats.arrow"
    assert ranks.run(2, run_training, job_flags(tmp_path, *flags, outputs(tmp_path))) == [None] * 2
    check_training(tmp_path, chats, learns=lambda name: "language" in name or "lm_head" in name)
    valid_loss = read_metrics(tmp_path / "metrics.jsonl")[-1]["valid_loss"]
    assert valid_loss == pytest.approx(
        mean_loss(*load(tmp_path / "export"), chats).item(), rel=1e-6
    )


@pytest.mark.slow
def test_adapters_of_both_towers_are_exported_for_peft_and_merged(ranks, tmp_path, chats):
    template = (tmp_path / "model/chat_template.jinja").read_text()
    older = {"chat_template": template + "{# The data was prepared with another. #}"}
    (tmp_path / "model/chat_template.json").write_text(json.dumps(older))
    flags = "--vision-tower lora --lora-rank 2 --valid-data-path", tmp_path / "chats.arrow"
    flags = job_flags(tmp_path, *flags, "--save", tmp_path / "saved", outputs(tmp_path))
    assert ranks.run(2, run_training, flags) == [None] * 2
    base, processor = load(tmp_path / "model")
    adapted = PeftModel.from_pretrained(base, tmp_path / "export")
    assert any(w.any() for n, w in adapted.named_parameters() if "vision" in n and "lora_B" in n)
    for source in ("export", "saved"):
        export_checkpoint(tmp_path / source, tmp_path / f"merged {source}", merged=True)
        assert load(tmp_path / f"merged {source}")[1].chat_template == template
    valid_loss = read_metrics(tmp_path / "metrics.jsonl")[-1]["valid_loss"]
    for model in adapted, *(load(each)[0] for each in tmp_path.glob("merged *")):
        assert mean_loss(model, processor, chats).item() == pytest.approx(valid_loss, rel=1e-6)


@pytest.mark.slow
def test_adapters_of_the_tower_alone_pass_a_step_without_images(ranks, tmp_path, chats):
    flags = "--vision-tower lora --lora-rank 2 --lora-target-modules fc1 --use-torch-fsdp2"
    flags = job_flags(tmp_path, flags, "--metrics-file", tmp_path / "metrics.jsonl")
    assert ranks.run(2, run_training, flags) == [None] * 2
    norms = [line["grad_norm"] for line in read_metrics(tmp_path / "metrics.jsonl")]
    assert [norm > 0 for norm in norms] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_vl", "--use-torch-fsdp2 --recompute-policy planned"),
        ("qwen2_5_vl", "--calibrate"),
        ("llava_onevision", "--use-torch-fsdp2"),
    ],
)
def test_models_train_on_images_and_video(vision_ranks, tmp_path, family, flags):
    (chats,) = vision_ranks.run(1, write_job, tmp_path, family)
    flags = job_flags(tmp_path, "--vision-tower trained", flags, outputs(tmp_path))
    assert vision_ranks.run(2, run_training, flags) == [None] * 2
    vision_ranks.run(1, check_training, tmp_path, chats)


def write_job_with_flags(folder):
    """The processor is saved as Qwen2.5-VL's was published: one file for images and video."""
    model, photo = folder / "model", write_image(folder / "a.png", size=(40, 28))
    make_vlm("qwen2_5_vl", text={"vocab_size": 272}).save_pretrained(model)
    save_processor(model, "qwen2_5_vl")
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2}
    settings |= {"processor_class": "Qwen2_5_VLProcessor", "min_pixels": 16, "max_pixels": 576}
    (model / "preprocessor_config.json").write_text(json.dumps(settings))
    template = {"chat_template": (model / "chat_template.jinja").read_text()}
    (model / "chat_template.json").write_text(json.dumps(template))
    for name in ("processor_config.json", "chat_template.jinja"):
        (model / name).unlink()
    messages = chat(photo, {"type": "video", "video": write_video(folder / "a.mp4")}, "What?")
    prepare(folder, [{"messages": messages}], model, "--max-pixels", 100, "--video-fps", 1)
    return messages


def check_exported_processors(folder, messages):
    messages[0]["content"][0] = {"type": "image", "image": load_image(str(folder / "a.png"))}
    export_checkpoint(folder / "saved", folder / "later")
    (folder / "later/processor_config.json").unlink()  # which older programs do not read
    for name in ("export", "later"):
        processor = AutoProcessor.from_pretrained(folder / name)
        (row,) = rows_of(folder / "chats.arrow", processor)  # so training can go on from there
        with with_transformers_own_pyav_reader():
            assert_as_processor(row, processor, messages)
    return [visual.grid for visual in row.visuals]


@pytest.mark.slow
def test_an_export_sizes_images_and_samples_video_as_in_training(vision_ranks, tmp_path):
    (messages,) = vision_ranks.run(1, write_job_with_flags, tmp_path)
    flags = "--vision-tower frozen --train-iters 1 --max-seqlen-per-dp-cp-rank 1024"
    flags = job_flags(tmp_path, flags, "--save", tmp_path / "saved", outputs(tmp_path))
    assert vision_ranks.run(1, run_training, flags) == [None]
    (grids,) = vision_ranks.run(1, check_exported_processors, tmp_path, messages)
    assert grids == [(1, 4, 4), (2, 8, 16)]
