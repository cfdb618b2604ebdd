"""Workarounds for accelerate's FSDP2: on CPUs, with peft's tied weights, and missing state."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import parse_flag_from_env
from torch import nn
from torch.distributed.fsdp import StateDictType

from ...patching import replaced


def adapt_accelerator(trainer: Any) -> None:
    """Call it right after the trainer has made its accelerator."""
    accelerator, settings = trainer.accelerator, trainer.args.fsdp_plugin_args
    state = accelerator.state
    # `accelerate launch` passes the settings of its YAML file in the environment.
    is_asked = bool(settings) or parse_flag_from_env("ACCELERATE_USE_FSDP")
    # On CPUs, accelerate would fall back to DDP without a word. FSDP2 itself runs there.
    if is_asked and state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**settings or {})
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        trainer.is_fsdp_enabled = True
    if trainer.is_fsdp_enabled:
        accelerator.prepare = functools.partial(_prepare, accelerator.prepare)


def _prepare(prepare: Callable[..., Any], *objects: Any, **options: Any) -> Any:
    """Keeps a tied embedding and head in one FSDP group, also inside peft's wrappers.

    accelerate compares their `weight`, which a wrapper redirects, and then shards them apart. If it
    finds neither of them, both are sharded with the root.
    """
    with ExitStack() as stack:
        for model in objects:
            if isinstance(model, nn.Module) and _is_tied_inside_wrappers(model):
                for getter in ("get_input_embeddings", "get_output_embeddings"):
                    stack.enter_context(replaced(model, getter, lambda: None))
                stack.enter_context(replaced(model, "tie_weights", _tying_as_now(model)))
        return prepare(*objects, **options)


def _tying_as_now(model: nn.Module) -> Callable[[], None]:
    """Returns a `tie_weights` that restores the model's present ties.

    `cpu_ram_efficient_loading` unties weights, and the model's own `tie_weights` cannot see into
    peft's wrappers.
    """
    owners = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            owners[parameter].append((module, name))
    shared = [each for each in owners.values() if len(each) > 1]  # this keeps no weight alive

    def tie() -> None:
        for first, *others in shared:
            for module, name in others:
                setattr(module, name, getattr(*first))

    return tie


def _is_tied_inside_wrappers(model: Any) -> bool:
    if not hasattr(model, "peft_config"):
        return False
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return not set(embedding.parameters()).isdisjoint(head.parameters())


@contextmanager
def saving_shared_modules_once(trainer: Any) -> Iterator[None]:
    """While saving, drops from the state dict the second name of any shared module.

    torch cannot load sharded state under such a name.

    peft gives a tied head the very module that holds the embedding's trainable tokens.
    """
    model = trainer.model
    names = {name for name, _ in model.named_modules(remove_duplicate=False)}
    second_names = names - {name for name, _ in model.named_modules()}

    def drop(_module: nn.Module, state: dict[str, Any], *_: object) -> None:
        for key in [key for key in state if key.rpartition(".")[0] in second_names]:
            del state[key]

    with ExitStack() as stack:
        if trainer.is_fsdp_enabled and hasattr(model, "peft_config"):
            stack.enter_context(model.register_state_dict_post_hook(drop))
        yield


@contextmanager
def loading_tied_weights_once(trainer: Any) -> Iterator[None]:
    """While loading, gives every name of a tied weight the same sharded tensor.

    peft shards a loaded weight only under its first name, and leaves the others unsharded.
    """

    def repeat(model: nn.Module, state: dict[str, Any], *_: object) -> None:
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in state and first_names[parameter] in state:
                state[name] = state[first_names[parameter]]

    with ExitStack() as stack:
        if trainer.is_fsdp_enabled and hasattr(trainer.model, "peft_config"):
            stack.enter_context(trainer.model.register_load_state_dict_pre_hook(repeat))
        yield


@contextmanager
def loading_stateless_optimizer(trainer: Any) -> Iterator[None]:
    """Gives a sharded SGD without momentum a placeholder of state while it is loaded.

    For a full state dict, torch takes the device from that state, and fails if there is none.
    """
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    groups = optimizer.param_groups
    is_stateless = type(optimizer) is torch.optim.SGD and not any(g["momentum"] for g in groups)
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    if not (is_stateless and plugin and plugin.state_dict_type == StateDictType.FULL_STATE_DICT):
        yield
        return
    first = next(parameter for group in groups for parameter in group["params"])
    optimizer.state[first]["placeholder"] = torch.zeros(1, device=trainer.args.device)
    try:
        yield
    finally:
        optimizer.state.clear()


def never_updated(trainer: Any) -> list[int]:
    """The indices of a sharded optimizer's parameters that have had no gradient so far.

    A vision tower has none until the first image, and LLaVA's last vision layer never has one.
    """
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if not (trainer.is_fsdp_enabled and any(optimizer.state.values())):
        return []
    parameters = enumerate(p for group in optimizer.param_groups for p in group["params"])
    return [n for n, each in parameters if each.requires_grad and not optimizer.state.get(each)]


@contextmanager
def loading_without(trainer: Any, indices: Collection[int]) -> Iterator[None]:
    """Freezes those parameters while loading, as torch demands state for all that are trained."""
    parameters = enumerate(p for group in trainer.optimizer.param_groups for p in group["params"])
    with ExitStack() as stack:
        for index, parameter in parameters:
            if index in indices and parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield
