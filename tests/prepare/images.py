"""Image files of many kinds, chats about them, and the folder of a processor that takes them."""

import json

import numpy as np
import transformers
from PIL import ExifTags, Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from trl import chat_template_utils

from scheduler_service.cli import main
from tests.huggingface.vision import BY_FRAME, SPECIAL, make_processor

TEMPLATES = {"qwen3_vl": "qwen3_vl", "qwen2_5_vl": "qwen2_5_vl"}  # others take LLaVA-NeXT's
_WITH_VIDEO = (
    "{% for message in messages %}<|im_start|>{{ message.role }} "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else "
    "'<|' + part.type + '_pad|>' }}{% endfor %}{% endif %}{% if message.role == 'assistant' %}</s>"
    "{% else %}<|im_end|>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
# By name: the mode, the width and height as stored, and the EXIF orientation.
PHOTOS = {
    "plain.png": ("RGB", (20, 12), None),
    "grey.jpg": ("L", (9, 30), None),
    "clear.png": ("RGBA", (16, 16), None),
    "turned.jpg": ("RGB", (40, 8), 6),
    "turned.png": ("RGB", (8, 21), 8),
    "turned.tiff": ("RGB", (24, 8), 5),
    "mirrored.webp": ("RGB", (70, 45), 2),
}


def write_image(path, mode="RGB", size=(8, 8), orientation=None):
    random, exif = np.random.default_rng(list(path.name.encode())), Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    image = Image.frombytes(mode, size, random.bytes(size[0] * size[1] * len(mode)))
    image.save(path, **{"exif": exif} if orientation else {})
    return str(path)


def write_photos(folder):
    return [write_image(folder / name, *kind) for name, kind in PHOTOS.items()]


def save_processor(folder, family):
    """With the family's published template, and a token for each byte. LLaVA's adds a BOS."""
    processor, is_qwen = make_processor(family), family.startswith("qwen")
    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "<|im_start|>", "<|im_end|>"]
    backend = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, *names[-2:]])
    if not is_qwen:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    processor.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=None if is_qwen else "<s>",
        eos_token="<|im_end|>" if is_qwen else "</s>",
        pad_token="<pad>",
        extra_special_tokens={"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
        model_input_names=["input_ids", "attention_mask"],
    )
    template = getattr(chat_template_utils, f"{TEMPLATES.get(family, 'llava_next')}_chat_template")
    template = template.replace("<image>", "<|image_pad|>")
    processor.chat_template = _WITH_VIDEO if family in BY_FRAME else template
    processor.save_pretrained(folder)
    return folder


def chat(*parts, answer="So."):
    """A part is words, an image's path, or a part as it is."""

    def part(given):
        if isinstance(given, dict):
            return given
        return {"type": "image", "path": given} if "/" in given else {"type": "text", "text": given}

    return [
        {"role": "user", "content": list(map(part, parts))},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def prepare(folder, rows, processor, *flags):
    """`rows` are records, or an input file. Returns the output's path, or None if it failed."""
    if isinstance(rows, list):
        (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        rows = folder / "chats.jsonl"
    words = [rows, "--processor", processor, "-o", folder / "chats.arrow", "--overwrite", *flags]
    return None if main(["prepare", *map(str, words)]) else folder / "chats.arrow"
