"""Reads what verl asks of an engine, and refuses by name what ours cannot honour."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
from verl.utils import tensordict_utils as tu
from verl.utils.model import extract_multi_modal_inputs

from scheduler_service.errors import InputError

SHARE_PREFIXES = "DYNCP_SHARE_PREFIXES"


class Request(NamedTuple):
    """One pass. Ranks compute each other's samples, so all must make the same."""

    max_tokens_per_rank: int
    temperature: float
    entropy: bool
    tied: int
    share_prefixes: bool


def check_configs(model: Any, engine: Any) -> None:
    _refuse(
        (engine.strategy != "fsdp2", f"strategy={engine.strategy}", "set it to fsdp2"),
        (
            engine.ulysses_sequence_parallel_size > 1,
            f"ulysses_sequence_parallel_size={engine.ulysses_sequence_parallel_size}",
            "set it to 1, since each plan chooses its own groups",
        ),
        (model.use_fused_kernels, "use_fused_kernels", "turn it off; logits are chunked anyway"),
        (engine.pad_to_length, "pad_to_length", "turn it off"),
        # It counts layers up in forward and down in backward, and our model check has no backward.
        (model.enable_activation_offload, "enable_activation_offload", "lower the budget instead"),
    )


def read_request(data: Any) -> Request:
    """`data` is this rank's TensorDict."""

    def option(name: str, default: Any = False) -> Any:
        return tu.get_non_tensor_data(data, name, default)

    temperatures = torch.as_tensor(data["temperature"], dtype=torch.float64).unique()
    budget, tied = option("max_token_len_per_gpu", None), option("force_group_size", 1)
    shares = os.environ.get(SHARE_PREFIXES) or "0"
    media = extract_multi_modal_inputs(data.get("multi_modal_inputs", []))
    _refuse(
        (
            not option("use_dynamic_bsz", True) or not budget,
            "micro-batches of a fixed size",
            "set use_dynamic_bsz=True, and the pass's max_token_len_per_gpu",
        ),
        (option("pad_mode", "no_padding") != "no_padding", "pad_mode", "set it to no_padding"),
        (len(temperatures) != 1, "a temperature for each sample", "use one for the batch"),
        (option("calculate_sum_pi_squared"), "calculate_sum_pi_squared", "turn it off"),
        (option("distillation_use_topk"), "distillation_use_topk", "use a sampled-token loss"),
        (shares not in ("0", "1"), f"{SHARE_PREFIXES}={shares}", "set it to 0 or 1"),
        (media, "multi_modal_inputs", "train on text alone"),
        (len(data) % tied, f"force_group_size={tied} on {len(data)} samples", "give a multiple"),
    )
    for index, positions in enumerate(data["position_ids"].unbind()):
        if (positions != torch.arange(positions.shape[-1], device=positions.device)).any():
            _refuse((True, f"the position_ids of sample {index}", "number each sample from 0"))
    entropy = bool(option("calculate_entropy"))
    return Request(budget, float(temperatures), entropy, tied, shares == "1")


def answer_masks(data: Any) -> list[torch.Tensor]:
    """For each sample, True from the first token on whose outputs verl's losses may read."""
    if "prompts" not in data:  # as in SFT, whose loss mask covers the whole sample
        return [mask.cumsum(0) > 0 for mask in data["loss_mask"].unbind()]
    prompts = data["prompts"]
    if prompts.is_nested:
        starts = prompts.offsets().diff()
    else:
        starts = data["attention_mask"][:, : prompts.size(1)].sum(1)
    samples = zip(data["input_ids"].unbind(), starts.tolist(), strict=True)
    return [torch.arange(len(tokens)) >= start for tokens, start in samples]


def _refuse(*checks: tuple[Any, str, str]) -> None:
    if found := [f"{what} ({fix})" for applies, what, fix in checks if applies]:
        raise InputError(f"dyncp's engine for verl cannot honour {' or '.join(found)}")


class NoGroup:
    """A loss's `dp_group`. Ranks call the loss unequally often, so a collective would hang."""

    def __getattr__(self, name: str) -> Any:
        raise InputError(
            "under dyncp's engine for verl, a loss function cannot communicate over dp_group; "
            "compute what it needs beforehand, and put that in the batch"
        )
