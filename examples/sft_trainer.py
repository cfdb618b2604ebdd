"""Fine-tuning with TRL, where only the import of `SFTTrainer` differs from an ordinary script.

torchrun --nproc-per-node 2 examples/sft_trainer.py --model NAME --data chats.jsonl \\
    --output_dir tuned --max_length 32768 --max_tokens_per_rank 16384

It takes every flag of `SFTConfig`. On CPUs, add `--use_cpu --bf16 false`.
"""

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import SFTConfig

from dyncp.huggingface import SFTTrainer


def main() -> None:
    parser = HfArgumentParser(SFTConfig, description=__doc__)
    parser.add_argument("--model", required=True, metavar="NAME_OR_PATH")
    parser.add_argument("--data", required=True, help="JSON lines of texts, completions or chats")
    parser.add_argument("--max_tokens_per_rank", type=int, default=8192)
    parser.add_argument("--lora_rank", type=int)
    config, own = parser.parse_args_into_dataclasses()

    lora = LoraConfig(r=own.lora_rank, target_modules="all-linear") if own.lora_rank else None
    trainer = SFTTrainer(
        own.model,
        config,
        train_dataset=Dataset.from_json(own.data),
        peft_config=lora,
        max_tokens_per_rank=own.max_tokens_per_rank,
    )
    trainer.train(config.resume_from_checkpoint)
    trainer.save_model()
    trainer.end()


if __name__ == "__main__":
    main()
