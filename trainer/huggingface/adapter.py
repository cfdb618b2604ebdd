"""Runs a transformers model on microbatches, for the trainer and for a user's own loop alike."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection
from typing import Any, Literal

from torch import Tensor

from scheduler_service import architectures
from scheduler_service.architectures import Obstacle, Unsupported, refuse
from scheduler_service.errors import InputError

from ..attention import all_gather
from ..groups import CpGroups
from ..loader.packing import PackedMicrobatch
from ..losses.head import Reader
from ..losses.terms import RouterLossConfig
from . import limits
from .head import Head, apply_gathered, hidden_states, output_layer, score_layer
from .interface import IMPLEMENTATION, call, implemented_by
from .mixers import Mixers
from .pack import PackContext
from .routers import Routers
from .trial import Trial

Result = Literal[
    "loss",
    "log_probs",
    "logits",
    "entropy",
    "correct",
    "divergence",
    "distribution",
    "hidden_states",
    "scores",
    "rewards",
]
_SCORES = {"scores", "rewards"}
_DEFAULT_READER = Reader()

_log = logging.getLogger(__name__)


class Adapter:
    """Not a module, so that it adds nothing to the names of parameters.

    Attributes:
        own_attention: The implementation that the model came with.
        is_random: Whether training draws random numbers, as dropout does.
        layers: Each kind of attention layer, for `select_backend`.
    """

    routers: Routers

    def __init__(
        self,
        model: Any,
        longest_sample: int | None,
        router_losses: RouterLossConfig,
        groups: CpGroups | None = None,
    ) -> None:
        """Switches the model to our attention, or refuses it and leaves it as it was.

        Collective over the world if the model is sharded, or if `groups` is given.
        """
        _check_loaded(model, groups)
        self._model, self._config = model, model.config.to_dict()
        self.own_attention: str = model.config._attn_implementation
        mixers = Mixers(model)
        try:
            mixers.attach()
            with implemented_by(model, IMPLEMENTATION):
                trial = self._try_alone(mixers, longest_sample, router_losses)
                self._packed_kernels = trial.packed_kernels_work()
                if groups is not None:
                    if mixers.layers or any(layer.is_local for layer in trial.layers):
                        groups.connect_all_pairs()
                    if shared := [group for group in groups if group.size > 1]:
                        trial.compare_across(shared[0], packed_kernels=self._packed_kernels)
        except BaseException:
            mixers.detach()
            raise
        model.set_attn_implementation(IMPLEMENTATION)
        self.is_random, self.layers = trial.is_random, trial.layers
        self._reaches = trial.survey.reaches
        # The pad token's embedding is zero, where some norms have no finite gradient (Gemma 3n).
        self._filler = int(self._pad_token == 0)
        self._context = architectures.trained_context(self._config)
        self._check_length(longest_sample or 0)

    def _try_alone(
        self, mixers: Mixers, longest_sample: int | None, router_losses: RouterLossConfig
    ) -> Trial:
        model, trial = self._model, Trial(self._model, mixers)
        found = list(architectures.structural_obstacles(self._config))
        lengths = [*limits.config_limits(model.config), *limits.position_limits(model)]
        if model.config._attn_implementation != IMPLEMENTATION:
            found.append(Obstacle("attention that bypasses transformers' AttentionInterface"))
        # Each of these would keep the model from running on the next trial's pack.
        found = found or list(mixers.obstacles()) or trial.look()
        listed = [*architectures.obstacles(self._config), *trial.survey.dropouts]
        self._limit = min([*lengths, *trial.survey.limits], default=None)
        if self._limit is not None:
            trial.longest = self._limit.tokens
        too_long = list(self._limit.obstacles(longest_sample)) if self._limit else []
        if found:
            raise Unsupported(*listed, *found, *too_long)

        def identify_head() -> None:
            self._head = Head.identify(model, trial.run) if output_layer(model) else None

        def identify_routers() -> None:
            self.routers = Routers(model, router_losses, trial.run)

        for step in (identify_head, trial.compare, identify_routers):
            try:
                step()
            except Unsupported as error:
                found += error.obstacles
        refuse([*listed, *found, *too_long])
        return trial

    def run(self, microbatch: PackedMicrobatch, result: Result) -> tuple[Tensor, dict[str, Tensor]]:
        """The result asked for, and this rank's sum of each router loss."""
        results, sums = self.read(microbatch, [result])
        return results[result], sums

    def read(
        self,
        microbatch: PackedMicrobatch,
        names: Collection[Result],
        reader: Reader = _DEFAULT_READER,
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Several results of one pass, and this rank's sum of each router loss."""
        self._check_request(set(names), reader)
        layout, model = microbatch.layout, self._model
        self._check_length(max(layout.lengths))
        # Padding may lie beyond the end of a position table.
        positions = microbatch.positions.masked_fill(microbatch.padding_mask, 0)
        pack = PackContext(
            layout,
            positions,
            microbatch.documents,
            self._reaches,
            packed_kernels=self._packed_kernels,
        )
        tokens = microbatch.tokens.masked_fill(microbatch.padding_mask, self._filler)
        forward = functools.partial(call, model, tokens, pack)
        layer = score_layer(model) if self._head is None else output_layer(model)
        with self.routers.recording() as recorded:
            whole = self._head is None or "logits" in names
            hidden, logits = hidden_states(layer, forward, keep_output=whole)
        results: dict[str, Any] = {"hidden_states": hidden}
        if self._head is None:
            values = apply_gathered(model, layer, hidden)
            results["scores"] = values.masked_fill(microbatch.padding_mask[:, None], 0)
            if "rewards" in names:
                is_pooled = logits.dim() == 1  # a critic has a row for each token
                rewarded = _last_rows(microbatch, self._pad_token if is_pooled else None)
                results["rewards"] = values.masked_fill(~rewarded[:, None], 0)
        else:
            results["logits"] = logits if reader.temperature == 1 else logits / reader.temperature
            results |= self._head.read(hidden, microbatch, names, reader)
        return {name: results[name] for name in names}, self.routers.sums(recorded, microbatch)

    @property
    def _pad_token(self) -> int | None:
        return getattr(self._model.config.get_text_config(), "pad_token_id", None)

    def _check_request(self, names: set[Result], reader: Reader) -> None:
        kind = type(self._model).__name__
        if self._head is None:
            if others := names - _SCORES - {"hidden_states"}:
                raise InputError(
                    f"{kind} has a score in place of logits, so it has no {min(others)}; ask for "
                    'returns="scores", "rewards" or "hidden_states"'
                )
        elif scores := names & _SCORES:
            raise InputError(
                f"{kind} has no head for {min(scores)}; load it with "
                'AutoModelForSequenceClassification, or put your own on returns="hidden_states"'
            )
        elif reader.teacher is not None and reader.teacher.vocabulary != self._head.vocabulary:
            raise InputError(
                f"the teacher has {reader.teacher.vocabulary} logits a token and this model has "
                f"{self._head.vocabulary}; give both one vocabulary with resize_token_embeddings"
            )

    def _check_length(self, longest_sample: int) -> None:
        if self._limit is not None:
            self._limit.check(longest_sample)
        if self._context is not None and longest_sample > self._context:
            _log.warning("%s", architectures.context_warning(self._config, longest_sample))
            self._context = None  # once is enough


def _last_rows(microbatch: PackedMicrobatch, pad_token: int | None) -> Tensor:
    """True at each document's last token that is not `pad_token`. Collective over the group.

    transformers pools there, so a model that pads with its end token never learnt to score that.
    """
    layout, documents, positions = microbatch.layout, microbatch.documents, microbatch.positions
    last = layout.cu_seqlens.diff() - 1
    if pad_token is not None:
        skipped = microbatch.padding_mask | (microbatch.tokens == pad_token)
        own = positions.new_zeros(len(last))
        own.scatter_reduce_(0, documents, positions.masked_fill(skipped, 0), "amax")
        last = all_gather(own, layout.group, layout.waits).amax(0)
    return (positions == last[documents]) & ~microbatch.padding_mask


def _check_loaded(model: Any, groups: CpGroups | None) -> None:
    if not hasattr(model, "set_attn_implementation"):
        raise InputError(
            f"expected a transformers model, got {type(model).__name__}; make the PackedCausalLM "
            "first, and put DDP around it"
        )
    if output_layer(model) is None and score_layer(model) is None:
        raise InputError(
            f"{type(model).__name__} has no output layer; load it with AutoModelForCausalLM"
        )
    if model.config._attn_implementation == IMPLEMENTATION:
        raise InputError("this model already has a PackedCausalLM; use that one")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(
                f"{name} is not loaded, so the model cannot be tried out; make the "
                "PackedCausalLM after loading the weights"
            )
    device = model.get_input_embeddings().weight.device
    if groups is not None and device.type != groups.device.type:
        raise InputError(
            f"the model is on {device} and the groups are on {groups.device}; move or shard the "
            "model before making the PackedCausalLM"
        )
