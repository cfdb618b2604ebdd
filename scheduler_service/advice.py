"""Words the advice in a model's refusal for the entry point that the user has called."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Advice:
    """How a user of one entry point does each thing.

    Attributes:
        set_config: Gives a key of the model's config a value. It has `{key}` and `{value}`.
        shorten: Keeps samples within `{tokens}`.
        drop_router_losses: Turns off the routers' balance loss and z-loss.
    """

    set_config: str
    shorten: str
    drop_router_losses: str


_IN_PYTHON = "pass {key}={value} to from_pretrained"

COMMANDS = Advice(
    "--model-config {key}={value}",
    "use --seq-length {tokens} with --overlong truncate, split or drop",
    "train it with --moe-router-load-balancing-type none and no z-loss",
)
VALIDATION = replace(COMMANDS, shorten="use --eval-seq-length {tokens}")
# An error about a validation set's rows may come from a service, which knows only --seq-length.
VALIDATION_LIMIT = "For validation, give --eval-seq-length in place of --seq-length"
OWN_LOOP = Advice(
    _IN_PYTHON,
    "keep samples within {tokens} tokens, as with the seq_length and overlong of a BatchSpec",
    'give PackedCausalLM balance="none" and no z_weight',
)
TRAINER = Advice(
    _IN_PYTHON,
    "cut the rows of the dataset to {tokens} tokens",
    "set output_router_logits to False in its config",
)
SFT_TRAINER = Advice(
    f"{_IN_PYTHON}, or in SFTConfig's model_init_kwargs",
    "set max_length={tokens} in SFTConfig",
    "set router_aux_loss_coef=0 in SFTConfig",
)
DPO_TRAINER = Advice(
    f"{_IN_PYTHON}, or in DPOConfig's model_init_kwargs",
    "set max_length={tokens} in DPOConfig",
    "set router_aux_loss_coef=0 in DPOConfig",
)
GENERATING_TRAINER = Advice(
    f"{_IN_PYTHON}, or in the trainer config's model_init_kwargs",
    "keep each prompt plus max_completion_length within {tokens} tokens",
    "set router_aux_loss_coef=0 in GRPOConfig",
)
VERL = Advice(
    "+actor_rollout_ref.model.override_config.{key}={value}, and likewise for a critic",
    "keep data.max_prompt_length plus data.max_response_length within {tokens}",
    "choose another model",  # it asks for no such loss
)

_chosen: ContextVar[Advice | None] = ContextVar("advice", default=None)


def current() -> Advice:
    return _chosen.get() or COMMANDS


@contextmanager
def worded_for(advice: Advice) -> Iterator[None]:
    """The outermost block wins, as that is the one that the user has called. Also a decorator."""
    token = _chosen.set(_chosen.get() or advice)
    try:
        yield
    finally:
        _chosen.reset(token)
