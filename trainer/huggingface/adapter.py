"""Runs a transformers model on microbatches, for the trainer and for a user's own loop alike."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from scheduler_service import architectures
from scheduler_service.costs import Settings
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute

from ..agreement import Agreement
from ..attention import all_gather
from ..groups import CpGroups
from ..layer_runner import LayerRunner
from ..loader.packing import PackedMicrobatch
from ..losses.head import Reader
from ..losses.terms import RouterLossConfig
from ..transforms import Target, apply_transforms
from . import parts
from .experts import follow_autocast
from .head import apply_gathered, hidden_states, output_layer, score_layer
from .image_check import ImageCheck
from .interface import IMPLEMENTATION, call, set_implementation
from .liger import apply_liger
from .mixers import Mixers
from .pack import REACH, PackContext
from .startup_check import ModelCheck
from .vision import Vision

Result = Literal[
    "loss",
    "log_probs",
    "logits",
    "log_sum_exp",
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
    """Checks a transformers model, and runs it on packed microbatches.

    It is not an `nn.Module`, so that it adds no prefix to the names of parameters.

    Attributes:
        own_attention: The attention implementation that the model came with.
        is_random: Whether training draws random numbers, as dropout does.
        layers: Each kind of attention layer, for `select_backend`.
        sharing_obstacle: What keeps the model's samples from sharing prefixes, if anything does.
        settings: The given settings, without any speed-up that failed its check.
    """

    def __init__(
        self,
        model: Any,
        longest_sample: int | None,
        router_losses: RouterLossConfig,
        groups: CpGroups | None = None,
        settings: Settings | None = None,
        agreement: Agreement | None = None,
        liger_options: Mapping[str, bool] | None = None,
        *,
        images: bool = False,
    ) -> None:
        """Checks the model, switches it to our attention, and applies the settings' transforms.

        A model that is refused is left as it was. Every rank of the world must call this if the
        model is sharded, or with `groups` or `agreement`. With an `agreement`, a refusal or a
        failed transform on one rank holds for all of them. Without `images` or a `vision_tower` in
        the settings, a vision tower is neither checked nor run.
        """
        self._model, self._transformed = model, ExitStack()
        images = images or bool(settings and settings.vision_tower)
        with ExitStack() as undo:
            undo.callback(self.undo_transforms)
            with agreement.together() if agreement else nullcontext():
                _check_loaded(model, groups)
                self.own_attention: str = model.config._attn_implementation
                mixers = Mixers(model)
                undo.callback(mixers.detach)
                mixers.attach()
                undo.callback(set_implementation, model, self.own_attention)
                set_implementation(model, IMPLEMENTATION)
                follow_autocast(model, self._transformed)
                with torch.compiler.set_stance("force_eager"):  # the user may have compiled layers
                    check = ModelCheck(model, mixers, longest_sample, router_losses, groups)
                    self._vision = Vision(model) if images else None
                    self._images = ImageCheck(model, self._vision, check) if self._vision else None
            if self._vision and groups:
                groups.connect_all_pairs()
            self.is_random, self.layers, self.routers = check.is_random, check.layers, check.routers
            self._head, self._limit, self._reaches = check.head, check.limit, check.survey.reaches
            self._packed_kernels = check.packed_kernels
            self.sharing_obstacle = check.sharing_obstacle
            # Padding is filled with a token other than the pad token. The pad token's embedding is
            # zero, and some norms have no finite gradient at zero (Gemma 3n).
            self._filler = int(self._pad_token == 0)
            self._context: int | None = None
            self.settings = self._transform(check, settings or Settings(), agreement, liger_options)
            undo.pop_all()
        self._config = model.config.to_dict()
        self._context = architectures.trained_context(self._config)
        self.check_length(longest_sample or 0)

    def undo_transforms(self) -> None:
        self._transformed.close()

    def _transform(
        self,
        check: ModelCheck,
        settings: Settings,
        agreement: Agreement | None,
        liger_options: Mapping[str, bool] | None,
    ) -> Settings:
        model, layers = self._model, parts.language_layers(self._model)
        described = getattr(model.config.get_text_config(), "num_hidden_layers", len(layers))
        self.runner = LayerRunner(layers, max(described, 1))
        for module, reach in self._reaches.items():
            setattr(module, REACH, reach)

        def loss(microbatch: PackedMicrobatch) -> Tensor:
            result, sums = self.run(microbatch, "loss" if self._head else "scores")
            routers = sum(weight * sums[name] for name, weight in self.routers.weights.items())
            return (result if self._head else result.square().sum()) + routers

        linears, mixers = parts.linear_layers(model).items(), parts.recurrent_mixers(model)
        communicating = {*mixers, *(parts.routed_parts(model) if settings.expert > 1 else ())}
        target = Target(
            model,
            runner=self.runner,
            linears=[m for name, m in linears if type(m) is nn.Linear and ".lora_" not in name],
            in_parts=[layer for layer in layers if not communicating.isdisjoint(layer.modules())],
            eager=[*parts.routed_parts(model), *mixers],
            loss=loss,
            device=check.device,
            epsilon=check.epsilon,
            vocab_size=model.config.get_text_config().vocab_size,
            longest_document=self._limit.tokens if self._limit else None,
            apply_liger=functools.partial(apply_liger, model, liger_options or {}),
            samples=[self._images.example] if self._images else [],
        )
        # `Trainer`, verl or a user's loop may have turned on transformers' own checkpointing. It
        # stays as it is, with options such as offloading, unless another policy was asked for.
        is_on = any(getattr(layer, "gradient_checkpointing", False) for layer in layers)
        is_left = is_on or (parts.recomputes(model) and not settings.compile)
        wanted = replace(settings, recompute=settings.recompute and not is_left)
        applied = apply_transforms(target, wanted, agreement, undo=self._transformed)
        if self._vision and self.runner.default is not None:
            tower = self._vision.runner
            tower.recompute(Recompute(tower.model_layers, attention=True), self._transformed)
        return replace(applied, recompute=settings.recompute)

    def run(self, microbatch: PackedMicrobatch, result: Result) -> tuple[Tensor, dict[str, Tensor]]:
        """The result asked for, and this rank's sum of each router loss."""
        results, sums = self.read(microbatch, [result])
        return results[result], sums

    def read(
        self,
        microbatch: PackedMicrobatch,
        names: Collection[str],
        reader: Reader = _DEFAULT_READER,
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Several results of one pass, and this rank's sum of each router loss.

        Each of `names` is a `Result`, or one of the output layer's `READINGS`.
        """
        self._check_request(set(names), reader)
        self._check_recompute(microbatch.recompute)
        self._check_sharing(microbatch)
        self._check_visuals(microbatch)
        layout, model = microbatch.layout, self._model
        self.check_length(max(layout.lengths))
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
        with (
            self.routers.recording() as recorded,
            self.runner.running(microbatch.recompute),
            self._vision.feeding(microbatch) if self._vision else nullcontext(),
        ):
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

    def _check_request(self, names: set[str], reader: Reader) -> None:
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

    def _check_recompute(self, planned: Recompute | None) -> None:
        """Refuses a pack that needs recompute to fit in memory, if the model has none."""
        is_unmet = planned and planned.layers and self.runner.default is None
        if is_unmet and torch.is_grad_enabled() and not parts.recomputes(self._model):
            raise InputError(
                "this microbatch was planned with recompute, which the model was not set up for; "
                "make it with PackedCausalLM(model, runtime=loader.runtime)"
            )

    def _check_sharing(self, microbatch: PackedMicrobatch) -> None:
        shares = microbatch._may_share_prefixes or microbatch.layout.prefixes
        if shares and self.sharing_obstacle:
            raise InputError(
                f"{type(self._model).__name__} cannot share prefixes, since it has "
                f"{self.sharing_obstacle}; plan without share_prefixes"
            )

    def _check_visuals(self, microbatch: PackedMicrobatch) -> None:
        kinds = {*microbatch._step_visuals.kinds, *getattr(microbatch.visuals, "kinds", ())}
        if kinds and self._images is None:
            raise InputError(
                "this step has images or video, and the model was set up for text alone; make it "
                "with PackedCausalLM(model, images=True)"
            )
        if "video" in kinds and self._images is not None:
            architectures.refuse(self._images.video_obstacles)
        if kinds and self._vision is not None:
            self._vision.counts.check(microbatch._step_visuals.placeholders)
            # A microbatch that was packed outside a step has only its own.
            self._vision.counts.check(microbatch.visuals.placeholders if microbatch.visuals else {})

    def check_length(self, longest_sample: int) -> None:
        if self._limit is not None:
            self._limit.check(longest_sample)
        if self._context is not None and longest_sample > self._context:
            _log.warning("%s", architectures.context_warning(self._config, longest_sample))
            self._context = None  # once is enough


def _last_rows(microbatch: PackedMicrobatch, pad_token: int | None) -> Tensor:
    """True at each document's last token that is not `pad_token`. Collective over the group.

    transformers takes a sequence's score at that token. A model whose pad token is its end token
    was therefore never trained to score the end token.
    """
    if pad_token in microbatch._conflicts.endings:  # it would count for each sample of the row
        raise InputError(
            "a sample ends in the model's pad token, and the token before that, where its "
            "reward is read, lies in a shared prefix; plan rewards without share_prefixes"
        )
    layout, documents, positions = microbatch.layout, microbatch.documents, microbatch.positions
    last = layout.lengths_on_device - 1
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
    if hasattr(model, "_orig_mod") or model._compiled_call_impl is not None:
        raise InputError(
            "this model is compiled as a whole, which hides its output layer from the chunked "
            "loss; remove torch.compile, and have each layer compiled with Settings(compile=True), "
            "or in a Trainer with torch_compile=True"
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
                f"{name} is not loaded, so the model cannot be checked; make the "
                "PackedCausalLM after loading the weights"
            )
    device = model.get_input_embeddings().weight.device
    if groups is not None and device.type != groups.device.type:
        raise InputError(
            f"the model is on {device} and the groups are on {groups.device}; move or shard the "
            "model before making the PackedCausalLM"
        )
