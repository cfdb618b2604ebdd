"""Wall-clock tokens per second of our `SFTTrainer` beside TRL's, on long-tailed numbers of images.

torchrun --nproc-per-node 2 benchmarks/images.py

A small Qwen3-VL trains both towers for one epoch of chats with JPEG files, through its real
processor, which needs torchvision. Every setting takes the same rows, in global batches of the same
size. The clock covers all of `train()`, so our start-up counts. Each setting has one short run
first, to warm up.
"""

import argparse
import io
import os
import sys
from functools import partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from beside_trl import (
    OURS,
    in_turns,
    one_epoch,
    parser_of,
    passes_of,
    print_rates,
    timed_training,
)
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from dyncp.huggingface import SFTTrainer

SPECIAL = ["<pad>", "</s>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %} {% endfor %}</s> {% endfor %}"
)


def settings_of(args: argparse.Namespace) -> dict[str, dict]:
    """TRL refuses packing and padding_free with images."""
    share = args.global_batch_size // int(os.environ["WORLD_SIZE"])
    rows = partial(passes_of, share=share)

    # These need a column of lengths, which a user would first have to compute. That is not timed.
    by_length = {"length_column_name": "length", "remove_unused_columns": False}
    return {
        "TRL, 4 rows a pass": rows(4),
        "TRL, one row a pass": rows(1),
        "TRL, one row, a worker": rows(1) | {"dataloader_num_workers": 1},
        "TRL, group_by_length": rows(1)
        | by_length
        | {"train_sampling_strategy": "group_by_length"},
        "TRL, batch_rebalance": rows(1)
        | by_length
        | {"train_sampling_strategy": "batch_rebalance"},
        OURS: rows(4),
    }


def make_processor(args: argparse.Namespace) -> transformers.ProcessorMixin:
    names = [*SPECIAL, *(f"w{number}" for number in range(len(SPECIAL), args.vocab_size))]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    videos = transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)


def make_model(args: argparse.Namespace) -> torch.nn.Module:
    torch.manual_seed(0)
    width, heads = args.hidden_size, args.hidden_size // 64
    text = {"vocab_size": args.vocab_size, "num_hidden_layers": args.layers, "head_dim": 64}
    text |= {"hidden_size": width, "intermediate_size": 3 * width}
    text |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    text["rope_parameters"] = {"rope_theta": 1e6, "mrope_section": [12, 10, 10]}
    tower = {"depth": args.layers, "hidden_size": width // 2, "intermediate_size": 2 * width}
    tower |= {"num_heads": heads, "out_hidden_size": width, "deepstack_visual_indexes": [1]}
    kinds = "vision_start", "vision_end", "image", "video"
    tokens = {f"{kind}_token_id": number for number, kind in enumerate(kinds, 2)}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, **tokens)
    return transformers.AutoModelForImageTextToText.from_config(config)


def make_data(args: argparse.Namespace, processor: transformers.ProcessorMixin) -> datasets.Dataset:
    """The number of images in a row follows Zipf's law, and some rows have none."""
    draw = np.random.default_rng(args.seed)

    def text(median: int) -> str:
        count = int(draw.lognormal(np.log(median), 0.8)) + 1
        return " ".join(f"w{n}" for n in draw.integers(len(SPECIAL), args.vocab_size, count))

    def photo() -> dict:
        size = draw.integers(args.image_side // 2, args.image_side * 3 // 2, 2).tolist()
        coarse, file = (
            Image.fromarray(draw.integers(256, size=(24, 24, 3), dtype="u1")),
            io.BytesIO(),
        )
        coarse.resize(size).save(file, "JPEG")
        return {"bytes": file.getvalue(), "path": None}

    def row() -> dict:
        count = min(draw.zipf(args.zipf), args.most_images) * (draw.random() >= args.without_images)
        turns = {"user": text(20), "assistant": text(60)}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return {"messages": messages, "images": [photo() for _ in range(count)]}

    data = datasets.Dataset.from_list([row() for _ in range(args.steps * args.global_batch_size)])
    data = data.cast_column("images", datasets.List(datasets.Image()))
    collate = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(processor)
    return data.add_column("length", [collate([each])["input_ids"].numel() for each in data])


def run(args: argparse.Namespace, name: str, data: datasets.Dataset, settings: dict) -> tuple:
    """The seconds of one epoch, and its mean loss."""
    with one_epoch(trl.SFTConfig, max_length=None, **settings) as training:
        own = {"max_tokens_per_rank": args.max_tokens_per_rank} if name == OURS else {}
        kind = SFTTrainer if name == OURS else trl.SFTTrainer
        model, processor = make_model(args), make_processor(args)
        trainer = kind(model, training, train_dataset=data, processing_class=processor, **own)
        seconds, loss = timed_training(trainer)
        if dist.get_rank() == 0:
            print(f"{name}: {len(data)} rows in {seconds:.1f} s", file=sys.stderr, flush=True)
        return seconds, loss


def main() -> None:
    defaults = {
        "steps": 16,
        "global-batch-size": 16,
        "zipf": 2.0,
        "most-images": 48,
        "without-images": 0.2,
        "image-side": 256,
        "max-tokens-per-rank": 8192,
        "hidden-size": 128,
        "layers": 4,
        "vocab-size": 4096,
        "repeats": 1,
        "seed": 0,
    }
    args = parser_of(__doc__, defaults).parse_args()
    datasets.disable_progress_bars()

    data = make_data(args, make_processor(args))
    lengths = list(data["length"])
    settings = {n: s for n, s in settings_of(args).items() if any(w in n for w in args.only)}
    short = data.select(np.argsort(lengths)[len(lengths) // 4 :][: args.global_batch_size])
    runs = in_turns(partial(run, args), settings, short, data, args.repeats)
    if dist.get_rank() == 0:
        images = [len(each) for each in data.data["images"]]
        print(f"{len(lengths)} rows, {sum(lengths)} tokens, the longest {max(lengths)}")
        print(f"{sum(images)} images, at most {max(images)} in a row")
        print_rates(sum(lengths), runs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
