"""Checks at start-up that packing leaves a model's results alone, by running it on a few tokens.

No list of supported architectures would stay complete. Each pass gathers all of a sharded model's
layers, one after another, so every pass does as much as it can:

1. In training mode, find out what the attention layers ask for and what follows the output layer.
2. Compute the reference: a batch of documents, through transformers' own eager attention.
3. Run the same documents as one pack with its rows shuffled, and find out how routers score.
4. Run that pack again with half of its tokens changed. The others' results must be identical.
5. If there are CP groups, run the documents as one pack across the smallest, on the real kernels.

A model with recurrent scans takes one more pass, which checks their kernels. Passes 3 and 4
run on the packs of `check_packs.py`, and `image_check.py` adds the passes with images.

Pass 4 also shows that a row depends on nothing but its token, its position and what the pack
returns for it. Samples may then share a prefix, unless the pack itself cannot serve such a row.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_service import architectures
from scheduler_service.architectures import Obstacle, Unsupported, refuse
from scheduler_service.data import Row
from scheduler_service.planning import Topology
from scheduler_service.planning.geometry import sample_unit

from ..attention import AttentionLayer, all_gather
from ..compare import (
    EVERY_LOGIT_ROW,
    LOGITS,
    Difference,
    compare,
    worst,
)
from ..groups import CpGroup, CpGroups
from ..loader.packing import Packer
from ..losses.terms import RouterLossConfig
from ..progress import progress
from ..transform_check import leaving_no_trace
from ..transforms import ALONE
from . import limits, parts
from .check_packs import RecordingPack, ReplayingPack, ScanCheckingPack
from .head import Head, hidden_states, output_layer, score_layer
from .interface import (
    IMPLEMENTATION,
    SURVEY,
    MissingPack,
    Survey,
    call,
    call_plainly,
    implemented_by,
)
from .mixers import Mixers, unhooked
from .pack import PLAIN, PackContext
from .positions import early_temperature, longrope_threshold
from .routers import Routers

# A pack holds three pairs of a long and a short document, and passes if its best pair matches the
# reference. In a mixture of experts, rounding can route a token to another expert, which changes
# its pair's output a lot. That hardly happens in all three pairs, whereas a real fault affects them
# all.
_PAIRS, _LONG, _SHORT = 3, 11, 6
_SCAN_LENGTHS = (70, 1, 25)  # a scan kernel's chunk is 64 tokens
# Logits compared per token; each depends on the whole hidden state, so a few suffice.
_LOGIT_COLUMNS = 128
_NO_ATTENTION = "no layer that attends through transformers' AttentionInterface"

_log = logging.getLogger(__name__)


class ModelCheck:
    """Raises `Unsupported` with every obstacle that it finds, or else describes the model.

    All ranks draw the same tokens and make the same passes, since each pass may gather weights or
    visit other ranks' experts. Weights, modes and random state are left as they were.

    Attributes:
        survey: What the attention layers ask for.
        layers: Each kind of attention layer.
        limit: The tightest limit on a document's length, if there is one.
        head: None for a model that gives scores in place of logits.
        is_random: Whether training draws random numbers, as dropout does.
        epsilon: The machine epsilon of the narrowest type that the model computes in.
        packed_kernels: Whether recurrent layers may give their kernels many documents at once.
        sharing_obstacle: What keeps the model's samples from sharing prefixes, if anything does.
    """

    def __init__(
        self,
        model: Any,
        mixers: Mixers,
        longest_sample: int | None,
        router_losses: RouterLossConfig,
        groups: CpGroups | None,
    ) -> None:
        self._model, self._mixers = model, mixers
        self._plain = {PLAIN: True} if mixers.layers else {}
        self._generator = torch.Generator().manual_seed(0)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.survey = Survey()
        self.head: Head | None = None
        group = next((group for group in groups or () if group.size > 1), ALONE)
        with progress("checking the model") as self._report:
            self._check_on_one_rank(longest_sample, router_losses, group)
            self.packed_kernels = any(map(_has_scan, mixers.layers)) and self._check_scan_kernels()
            if groups and (mixers.layers or any(layer.is_local for layer in self.layers)):
                groups.connect_all_pairs()
            if group.size > 1:
                self._check_across(group)

    @property
    def sharing_obstacle(self) -> str | None:
        if self._mixers.layers:
            return "recurrent layers, whose state cannot branch"
        if longrope_threshold(self._model) is not None:
            return "longrope, under which a token's rotation depends on its sample's length"
        return None

    def _check_on_one_rank(
        self, longest_sample: int | None, router_losses: RouterLossConfig, group: CpGroup
    ) -> None:
        model, config = self._model, self._model.config.to_dict()
        found: list[Obstacle] = []

        @contextmanager
        def collecting() -> Iterator[None]:
            try:
                yield
            except Unsupported as error:
                found.extend(error.obstacles)

        # With any of these, the model cannot run on a pack at all. The survey adds to them.
        blocking = self.survey.obstacles
        blocking += architectures.structural_obstacles(config)
        if model.config._attn_implementation != IMPLEMENTATION:
            blocking.append(Obstacle("attention that bypasses transformers' AttentionInterface"))
        blocking += [] if blocking else self._mixers.obstacles()
        if not blocking:
            with collecting():
                run_survey = functools.cache(self._run_survey)
                self.head = Head.identify(model, run_survey) if output_layer(model) else None
                run_survey()
        lengths = [*limits.config_limits(model.config), *limits.position_limits(model)]
        self.limit = min([*lengths, *self.survey.limits], default=None)
        if not blocking:
            self._compute_reference(max(2 * sample_unit(group.size), 2 * _LONG) - 1)
            pack = self._shuffled_pack(self._pair_lengths(_LONG))
            # `Routers` watches this pass if the model has routers, and else does not run it.
            run_pack = functools.cache(lambda: self._run_shuffled(pack, self._tokens_of(pack)))
            with collecting():
                self.routers = Routers(model, router_losses, run_pack)
            with collecting():
                self._check_shuffled(pack, run_pack())
        too_long = self.limit.obstacles(longest_sample) if self.limit else ()
        listed = [*architectures.obstacles(config), *self.survey.dropouts]
        refuse([*listed, *(blocking or found), *too_long])

    def _run_survey(self) -> Tensor:
        pack, obstacles = self._shuffled_pack([2]), self.survey.obstacles
        entered: list[int] = []

        def enter_mixer(*_: Any) -> None:
            entered.append(len(pack.record))

        def leave_mixer(layer: nn.Module, *_: Any) -> None:
            # The pack must have seen the layer's convolution, and its scan if it has one.
            if len(pack.record) - entered.pop() < 1 + _has_scan(layer):
                obstacles.append(unhooked(layer))

        with self._pass("finding its layers", training=True), ExitStack() as stack:
            stack.enter_context(implemented_by(self._model, SURVEY))
            for layer in self._mixers.layers:
                stack.enter_context(layer.register_forward_pre_hook(enter_mixer))
                stack.enter_context(layer.register_forward_hook(leave_mixer))
            before = self._random_state()
            try:
                logits = self._call(self._draw(2), pack, dyncp_survey=self.survey)
                if not pack.record:
                    raise Unsupported(_NO_ATTENTION)
            except Unsupported as error:
                obstacles += error.obstacles
            refuse(obstacles)
            self.is_random = not before.equal(self._random_state())
        self.layers: list[AttentionLayer] = list(dict.fromkeys(pack.layers))
        # Under FSDP, the stored weights may be more precise than the arithmetic.
        computed = [logits, *(output for *_, output in pack.record)]
        self.epsilon = max(torch.finfo(each.dtype).eps for each in computed)
        if self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.epsilon = max(self.epsilon, 2**-10)
        return logits

    def _compute_reference(self, length: int) -> None:
        """One batch of equally long documents. Those of the packs are prefixes of them."""
        config = self._model.config.get_text_config()
        # Beyond this length longrope changes its factors, so a document's results would differ from
        # its prefixes' even without a fault.
        rope = getattr(config, "rope_parameters", None) or {}
        length = min(length, rope.get("original_max_position_embeddings", length))
        self._tokens = self._draw(_PAIRS, min(length, self.limit.tokens) if self.limit else length)
        with self._pass("computing the reference"), ExitStack() as stack:
            stack.enter_context(implemented_by(self._model, "eager"))
            if output_layer(self._model) is None and config.pad_token_id is None:
                config.pad_token_id = 0  # or transformers refuses to score a batch
                stack.callback(setattr, config, "pad_token_id", None)
            found = self._observe(lambda: call_plainly(self._model, self._tokens, **self._plain))
        self._reference = found.view(*self._tokens.shape, -1)

    def _check_shuffled(self, pack: RecordingPack, logits: Tensor) -> None:
        replay = ReplayingPack(pack)
        tokens = self._tokens_of(pack).where(replay.kept, self._draw(len(replay.kept)))
        replay.require_identical(self._run_shuffled(replay, tokens), logits)
        fault = "layers that ignore position_ids or mix tokens outside attention"
        difference = self._compare(logits, pack.documents, pack.positions, ALONE, self.epsilon)
        if not difference.passed:
            raise Unsupported(f"{fault}: on a pack of several documents, {difference}")
        if not (difference := worst(replay.differences)).passed:
            raise Unsupported(f"{fault}: when only other tokens change, {difference}")

    def _run_shuffled(self, pack: RecordingPack | ReplayingPack, tokens: Tensor) -> Tensor:
        with self._pass("packing documents"), ExitStack() as hooks:
            for module in pack.inexact:
                hooks.enter_context(module.register_forward_hook(pack.after_inexact_module))
            return self._observe(lambda: self._call(tokens, pack))

    def _check_scan_kernels(self) -> bool:
        """Whether each scan's kernel for many documents is there, and agrees with plain PyTorch."""
        lengths = [min(n, self.limit.tokens) if self.limit else n for n in _SCAN_LENGTHS]
        order = torch.arange(sum(lengths), device=self.device)
        pack = ScanCheckingPack(lengths, order, self.survey.reaches)
        with self._pass("its recurrent kernels", as_trained=True):
            call(self._model, self._draw(len(order)), pack)
        faults = [fault for fault in pack.faults.values() if fault]
        if faults and self.device.type != "cpu":
            _log.warning(
                "recurrent layers will take one document at a time, which is slow, as their "
                "packed kernel failed its check (%s); install flash-linear-attention or mamba_ssm",
                faults[0],
            )
        return not faults

    def _check_across(self, group: CpGroup) -> None:
        lengths, tokens = self._pair_lengths(self._tokens.size(1)), self._tokens.cpu().numpy()
        rows = [Row(tokens[_source(n), :length], None) for n, length in enumerate(lengths)]
        shard = Packer(Topology(group.size), self.device).pack(rows, group)
        positions, real = shard.positions.masked_fill(shard.padding_mask, 0), ~shard.padding_mask
        pack = PackContext(
            *(shard.layout, positions, shard.documents, self.survey.reaches),
            packed_kernels=self.packed_kernels,
        )
        with self._pass(f"sharing a pack among {group.size} ranks", as_trained=True):
            logits = self._observe(lambda: call(self._model, self._tokens_of(pack), pack))
        epsilon = torch.finfo(torch.bfloat16).eps if self.device.type == "cuda" else self.epsilon
        found = self._compare(logits[real], pack.documents[real], positions[real], group, epsilon)
        if not found.passed:
            raise Unsupported(
                f"layers that are right on one rank only: across {group.size} ranks, {found}"
            )

    def _compare(
        self, logits: Tensor, documents: Tensor, positions: Tensor, group: CpGroup, epsilon: float
    ) -> Difference:
        """The difference from the reference, on the group's worst rank. All its ranks call this."""
        expected = self._reference[_source(documents), positions]
        pairs = [documents // 2 == pair for pair in range(_PAIRS)]
        own = [compare("output", logits[rows], expected[rows], LOGITS, epsilon) for rows in pairs]
        own.append(compare("output", logits, expected, EVERY_LOGIT_ROW))
        errors = all_gather(torch.tensor([each.error for each in own], device=self.device), group)
        *by_pair, every_row = errors.amax(0).tolist()
        # In float32 or wider, and with no router to amplify rounding, even a single wrong token is
        # a fault.
        is_strict = epsilon < LOGITS.least and not parts.routed_parts(self._model)
        if is_strict and every_row > own[-1].limit:
            return Difference("output", every_row, own[-1].limit)
        return Difference("output", min(by_pair), own[0].limit)

    def _observe(self, run: Callable[[], Tensor]) -> Tensor:
        """What the check compares: a subset of the logits, or the input of a score head.

        A score head's own output has too few values to reveal a fault.
        """
        if output_layer(self._model) is not None:
            logits = run()
            return logits[..., :: max(logits.size(-1) // _LOGIT_COLUMNS, 1)].contiguous()
        return hidden_states(score_layer(self._model), run, keep_output=True)[0]

    def _call(self, tokens: Tensor, pack: PackContext, **keywords: Any) -> Tensor:
        try:
            return call(self._model, tokens, pack, **self._plain, **keywords)
        except MissingPack:
            raise Unsupported("layers that do not pass keywords on to attention") from None

    def _pair_lengths(self, long: int) -> list[int]:
        return [min(length, self._tokens.size(1)) for length in (long, _SHORT)] * _PAIRS

    def _tokens_of(self, pack: PackContext) -> Tensor:
        return self._tokens[_source(pack.documents), pack.positions]

    def _shuffled_pack(self, lengths: Sequence[int]) -> RecordingPack:
        order = torch.randperm(sum(lengths), generator=self._generator).to(self.device)
        inexact = parts.batch_dependent_modules(self._model)
        return RecordingPack(lengths, order, self.survey.reaches, inexact)

    def _draw(self, *shape: int) -> Tensor:
        vocabulary = self._model.config.get_text_config().vocab_size
        return torch.randint(vocabulary, shape, generator=self._generator).to(self.device)

    def _random_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    def _pass(self, purpose: str, **options: bool) -> AbstractContextManager[None]:
        self._report(purpose)
        return quiet_pass(self._model, self.device, **options)


@contextmanager
def quiet_pass(
    model: Any, device: torch.device, *, training: bool = False, as_trained: bool = False
) -> Iterator[None]:
    """Goes around one forward pass of a check. `as_trained` is in bfloat16 on a GPU."""
    with (
        leaving_no_trace(model, device, training=training),
        torch.no_grad(),
        early_temperature(model),
        torch.autocast(device.type, torch.bfloat16, as_trained and device.type == "cuda"),
    ):
        yield


def _source(document: Any) -> Any:
    """The reference document of which this packed document is a prefix.

    The two documents of a pair come from different references.
    """
    return (document + 1) // 2 % _PAIRS


def _has_scan(mixer: nn.Module) -> bool:
    return any(name.endswith("A_log") for name, _ in mixer.named_parameters())
