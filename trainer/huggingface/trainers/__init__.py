"""transformers' `Trainer` and TRL's `SFTTrainer`, under dynamic context parallelism."""
