"""Tiny vision-language models, their real processors, and samples with random pixels."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.huggingface.families import DELTA, GEMMA, MROPE, QWEN_VISION, SHARED, VISION
from tests.huggingface.models import SMALL

SPECIAL = ["<pad>", "<s>", "</s>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>", "[IMG_BREAK]", "[IMG_END]"]
START, END, IMAGE, VIDEO = 3, 4, 5, 6
WORDS = [f"w{number}" for number in range(len(SPECIAL), 64)]

_QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN |= {"vision_start_token_id": START, "vision_end_token_id": END}
_TOWER = QWEN_VISION | {"depth": 2, "initializer_range": 0.2}
_DEEP = _TOWER | {"deepstack_visual_indexes": [0, 1]}
_WINDOWED = _TOWER | {"window_size": 8, "fullatt_block_indexes": [1], "tokens_per_second": 2}
_CLIP = VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 2}
_TEXT = {"rope_parameters": MROPE}
_HYBRID = DELTA | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}
_LLAVA = {"image_token_index": IMAGE}
_TILES = _LLAVA | {"image_grid_pinpoints": [[8, 16], [16, 8], [16, 16]]}
_POOLED = _TILES | {"video_token_index": VIDEO, "spatial_pool_mode": "conv"}
_SIGLIP = _CLIP | {"model_type": "siglip_vision_model", "vision_use_head": False}
BY_FRAME = ("llava_onevision", "llava_next_video")
FAMILIES = {
    "qwen3_vl": (_TEXT, _DEEP, _QWEN),
    "qwen3_vl_moe": (_TEXT | SHARED, _DEEP, _QWEN),
    "qwen3_5": (_HYBRID, _TOWER, _QWEN),
    "qwen2_5_vl": (_TEXT, _WINDOWED, _QWEN),
    "llava": ({"model_type": "llama"}, _CLIP, _LLAVA),
    "llava_next": ({"model_type": "llama"}, _CLIP, _TILES),
    "llava_onevision": ({"model_type": "qwen2"}, _SIGLIP, _TILES | {"video_token_index": VIDEO}),
    "llava_next_video": ({"model_type": "llama"}, _CLIP, _POOLED),
    "mistral3": ({"sliding_window": None}, VISION | {"head_dim": 8}, _LLAVA),
    "gemma3": (GEMMA, VISION, _LLAVA | {"mm_tokens_per_image": 4}),
}
TEMPLATE = (
    "{% for message in messages %}<s> {% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}IMAGE"
    "{% else %}<|vision_start|><|video_pad|><|vision_end|>{% endif %} {% endfor %}</s> {% endfor %}"
    "{% if add_generation_prompt %}<s> {% endif %}"
)


def make_vlm(family, dtype=torch.float64, text=None, vision=None):
    """A patch has 2 × 2 pixels, and Qwen's models make one feature of 2 × 2 patches."""
    torch.manual_seed(0)
    own_text, own_vision, others = FAMILIES[family]
    config = AutoConfig.for_model(
        family,
        text_config=SMALL | own_text | (text or {}),
        vision_config=own_vision | (vision or {}),
        **others,
    )
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):  # a slow decay, so that state crosses several ranks
                tensor.uniform_(-5, -2)
    return model.to(dtype)


def make_tokenizer(**named_tokens):
    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="</s>",
        extra_special_tokens={"image_token": SPECIAL[IMAGE], "video_token": SPECIAL[VIDEO]},
        model_input_names=["input_ids", "attention_mask"],
        **named_tokens,
    )


def make_processor(family, patch_size=2, most_pixels=24 * 24):
    """Those that take video, and Mistral's, need torchvision: see tests/vision_process.py."""
    tokenizer, square = make_tokenizer(), {"height": 8, "width": 8}
    if family.startswith("qwen"):
        size = {"shortest_edge": 4 * patch_size**2, "longest_edge": most_pixels}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=patch_size, size=size)
        kind = "Qwen2VL" if family == "qwen2_5_vl" else "Qwen3VL"
        videos = getattr(transformers, f"{kind}VideoProcessor")(
            patch_size=patch_size, size=size, do_sample_frames=False
        )
        marks = "<|vision_start|><|image_pad|><|vision_end|>"
        make = getattr(transformers, f"{kind.replace('2', '2_5_')}Processor")
        return make(images, tokenizer, videos, chat_template=TEMPLATE.replace("IMAGE", marks))
    common = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("IMAGE", SPECIAL[IMAGE])}
    if family == "mistral3":
        images = transformers.PixtralImageProcessorPil(patch_size=2, size={"longest_edge": 8})
        return transformers.PixtralProcessor(
            images, patch_size=2, spatial_merge_size=2, image_token=SPECIAL[IMAGE], **common
        )
    tiles = {"image_grid_pinpoints": _TILES["image_grid_pinpoints"]}
    if family == "llava_onevision":
        images = transformers.LlavaOnevisionImageProcessorPil(size=square, **tiles)
        videos = transformers.LlavaOnevisionVideoProcessor(size=square)
        return transformers.LlavaOnevisionProcessor(
            images, video_processor=videos, num_image_tokens=16, **common
        )
    cropped = {"size": {"shortest_edge": 8}, "crop_size": square}
    common |= {"patch_size": 2, "vision_feature_select_strategy": "default"}
    common |= {"num_additional_image_tokens": 1}
    if family == "llava_next":
        images = transformers.LlavaNextImageProcessorPil(**cropped, **tiles)
        return transformers.LlavaNextProcessor(images, **common)
    if family == "llava_next_video":
        images = transformers.LlavaNextImageProcessorPil(**cropped, **tiles)
        videos = transformers.LlavaNextVideoVideoProcessor(**cropped)
        return transformers.LlavaNextVideoProcessor(videos, images, **common)
    return transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(**cropped), **common)


def model_inputs(family, parts, seed=0):
    """One sample as its processor would give it. A part is a count of words, or a visual's size.

    That size is (height, width) in features for an image, and (steps, height, width) for a video.
    LLaVA's images all have 16 features, and it takes a video's steps as images. In `BY_FRAME`, an
    image has two tiles and an overview, and a frame has 4 features.
    """
    random, tokens, lists = np.random.default_rng(seed), [], {}
    images = sum(not isinstance(part, int) and len(part) == 2 for part in parts)

    def add(name, values):
        lists.setdefault(name, []).append(torch.as_tensor(values))

    for part in parts:
        if isinstance(part, int):
            tokens += random.integers(len(SPECIAL), 64, part).tolist()
            continue
        steps, height, width = (1, *part)[-3:]
        if family in BY_FRAME and len(part) == 3:
            tokens += [VIDEO] * (4 * steps + (family == "llava_onevision"))
            add("pixel_values_videos", random.standard_normal((1, steps, 3, 8, 8)))
            continue
        if family in BY_FRAME:
            is_tiled = images == 1 or family != "llava_onevision"
            tokens += [IMAGE] * (
                16 + 4 * 9 if is_tiled else 16 + 1
            )  # each row ends in a line break
            add("pixel_values", random.standard_normal((1, 3 if is_tiled else 1, 3, 8, 8)))
            add("image_sizes", [[8, 16]])
            continue
        if not family.startswith("qwen"):
            tokens += [IMAGE] * 16 * steps
            add("pixel_values", random.standard_normal((steps, 3, 8, 8)))
            continue
        pixels = random.standard_normal((steps * height * width * 4, 3 * 2 * 2 * 2))
        if len(part) == 2:
            tokens += [START, *[IMAGE] * height * width, END]
            add("pixel_values", pixels)
            add("image_grid_thw", [[1, 2 * height, 2 * width]])
            continue
        add("pixel_values_videos", pixels)
        add("video_grid_thw", [[steps, 2 * height, 2 * width]])
        if family == "qwen2_5_vl":
            tokens += [START, *[VIDEO] * steps * height * width, END]
            add("second_per_grid_ts", [1.5])
        else:  # each step follows its time stamp
            tokens += [len(SPECIAL), START, *[VIDEO] * height * width, END] * steps
    inputs = {name: torch.cat(values) for name, values in lists.items()}
    inputs["input_ids"] = torch.tensor([tokens])
    if family == "llava_onevision" and images:
        inputs["batch_num_images"] = torch.tensor([images])
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE) + 2 * (
            inputs["input_ids"] == VIDEO
        )
    return inputs
