"""Tries a model on a few tokens at start-up, since no list of architectures stays complete."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from scheduler_service.architectures import Obstacle, Unsupported
from scheduler_service.planning.geometry import padded_length, sample_unit

from ..attention import AttentionLayer, PackLayout, all_gather, shard_indices
from ..groups import CpGroup
from .head import hidden_states, output_layer, score_layer
from .interface import SURVEY, MissingPack, Survey, call, call_plainly, implemented_by
from .mixers import Mixers, unhooked
from .pack import PLAIN, PackContext
from .positions import early_temperature
from .trial_packs import KernelCheck, Replayed, Shuffled, row_error

_LENGTHS = (11, 6)
_KERNEL_LENGTHS = (70, 1, 25)  # a kernel's chunk is 64 tokens
_TOLERANCE = 1e-4  # or 8 roundings, if that is more
_DRAWS = 3  # rounding can tip a router's choice, but hardly on three sets of tokens

_log = logging.getLogger(__name__)


class Trial:
    """Leaves weights, modes and random state as they were.

    Every rank draws the same tokens. On a sharded model all make the same number of calls, since
    each call gathers weights or visits other ranks' experts.

    Attributes:
        survey: What the attention layers ask for.
        layers: Each kind of attention layer.
        is_random: Whether training draws random numbers, as dropout does.
        longest: The most tokens that a trial document may have.
    """

    def __init__(self, model: Any, mixers: Mixers) -> None:
        self._model, self._mixers = model, mixers
        self._device: torch.device = model.get_input_embeddings().weight.device
        self._shards = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._in_step = any(isinstance(each, DTensor) for each in model.parameters())
        self._in_step |= bool(self._shards)
        self._generator = torch.Generator().manual_seed(0)
        self._rounding = 0.0
        self.survey = Survey()
        self.layers: list[AttentionLayer] = []
        self.is_random = False
        self.longest = 2**31

    def run(self) -> Tensor:
        """The logits of one short document."""
        with self._mode():
            pack = self._shuffled([2])
            return self._call(self._draw(2), pack)

    def look(self) -> list[Obstacle]:
        """One pass in training mode, which finds out what the layers are."""
        pack = self._shuffled([2])
        with implemented_by(self._model, SURVEY), self._mode(training=True), ExitStack() as hooks:
            entered: list[int] = []

            def note(layer: nn.Module, _inputs: Any, _output: Any) -> None:
                # A convolution is due, and a scan too if the layer has a decay.
                if len(pack.meetings) - entered.pop() < 1 + _decays(layer):
                    self.survey.obstacles.append(unhooked(layer))

            for layer in self._mixers.layers:
                start = layer.register_forward_pre_hook(
                    lambda *_: entered.append(len(pack.meetings))
                )
                hooks.enter_context(start)
                hooks.enter_context(layer.register_forward_hook(note))
            before = self._random_state()
            try:
                logits = self._call(self._draw(2), pack, dyncp_survey=self.survey)
            except Unsupported as error:
                return [*self.survey.obstacles, *error.obstacles]
            self.is_random = not before.equal(self._random_state())
        if not pack.meetings:
            return [Obstacle("no layer that attends through transformers' AttentionInterface")]
        self.layers = list(dict.fromkeys(AttentionLayer(**each) for each in pack.descriptions))
        # Under FSDP, the stored weights are more precise than the arithmetic.
        computed = [logits, *(meeting[-1] for meeting in pack.meetings)]
        self._rounding = max(torch.finfo(each.dtype).eps for each in computed)
        if self._device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self._rounding = max(self._rounding, 2**-10)
        return self.survey.obstacles

    def compare(self) -> None:
        """Refuse unless a shuffled pack, and a part of it, get their documents' own logits."""
        error = self._least(self._compare_alone, self._rounding)
        if error is not None:
            raise Unsupported(
                "layers that ignore position_ids or mix tokens outside attention: on a trial "
                f"pack, its logits are off by {error:.2%} from those of one document at a time"
            )

    def compare_across(self, group: CpGroup, *, packed_kernels: bool) -> None:
        """The same over a real group, with the kernels and the precision of training."""
        is_narrow = self._device.type == "cuda"
        rounding = torch.finfo(torch.bfloat16).eps if is_narrow else self._rounding
        error = self._least(lambda: self._compare_across(group, packed_kernels, rounding), rounding)
        if error is not None:
            raise Unsupported(
                f"layers that are right on one rank only: across {group.size} ranks, its logits "
                f"are off by {error:.2%} from those of one document at a time"
            )

    def packed_kernels_work(self) -> bool:
        """Whether each scan's packed kernel is there, and agrees with the plain form."""
        if not any(map(_decays, self._mixers.layers)):
            return False
        lengths = self._fit(_KERNEL_LENGTHS)
        order = torch.arange(sum(lengths), device=self._device)
        pack = KernelCheck(lengths, order, self.survey.reaches)
        with self._mode(as_trained=True):
            call(self._model, self._draw(len(order)), pack)
        faults = [fault for fault in pack.faults.values() if fault]
        if faults and self._device.type != "cpu":
            _log.warning(
                "recurrent layers will take one document at a time, which is slow, as their "
                "packed kernel failed its trial (%s); install flash-linear-attention or mamba_ssm",
                faults[0],
            )
        return not faults

    def _least(self, measure: Callable[[], float], rounding: float) -> float | None:
        """The least error of several draws, or None if that is within rounding."""
        tolerance, least = max(_TOLERANCE, 8 * rounding), torch.inf
        for _ in range(_DRAWS):
            least = min(least, measure())
            if least <= tolerance and not self._in_step:
                break
        return None if least <= tolerance else least

    def _compare_alone(self) -> float:
        lengths = self._fit(_LENGTHS)
        tokens, pack = self._draw(sum(lengths)), self._shuffled(lengths)
        theirs = self._one_at_a_time(tokens.split(lengths))[pack.order]
        tokens = tokens[pack.order]
        half = pack.positions.nonzero()[::2, 0]  # and no document's first token
        with self._mode():
            whole = self._observe(lambda: self._call(tokens, pack))
            replayed = Replayed(pack, half)
            part = self._observe(lambda: self._call(tokens[half], replayed))
        pairs = (whole, theirs), (part, whole[half])
        return max(replayed.error, *(self._error(*pair, self._rounding) for pair in pairs))

    def _compare_across(self, group: CpGroup, packed_kernels: bool, rounding: float) -> float:
        unit = sample_unit(group.size)
        lengths = self._fit([_LENGTHS[1], max(2 * unit, 2 * _LENGTHS[0]) - 1])
        padded = [padded_length(length, group.size) for length in lengths]
        drawn = self._draw(sum(lengths))
        theirs = self._one_at_a_time(drawn.split(lengths))

        documents = torch.arange(len(padded)).repeat_interleave(torch.tensor(padded))
        positions = torch.cat([torch.arange(length) for length in padded])
        is_real = positions < torch.tensor(lengths)[documents]
        columns = torch.stack([documents, positions * is_real, is_real.cumsum(0) - 1, is_real])
        held = torch.from_numpy(shard_indices(padded, group.size, group.index))
        documents, positions, sources, is_real = columns[:, held].to(self._device)
        layout = PackLayout(lengths, padded, group, self._device)
        pack = PackContext(
            layout, positions, documents, self.survey.reaches, packed_kernels=packed_kernels
        )
        with self._mode(as_trained=True):
            ours = self._observe(lambda: call(self._model, drawn[sources], pack))
        real = is_real.bool()
        error = self._error(ours[real], theirs[sources][real], rounding) if real.any() else 0.0
        return float(all_gather(torch.tensor([error], device=self._device), group).max())

    def _error(self, ours: Tensor, theirs: Tensor, rounding: float) -> float:
        """Where no router can tip and rounding is fine, a single wrong row counts too."""
        modules = self._model.modules()
        is_routed = any(hasattr(each, "experts") or hasattr(each, "router") for each in modules)
        return row_error(ours, theirs, each=not is_routed and rounding < _TOLERANCE)

    def _one_at_a_time(self, documents: Sequence[Tensor]) -> Tensor:
        def run(tokens: Tensor) -> Tensor:
            return self._observe(lambda: call_plainly(self._model, tokens, **self._plain))

        with self._mode(), implemented_by(self._model, "eager"):
            return torch.cat([run(document) for document in documents])

    def _observe(self, run: Callable[[], Tensor]) -> Tensor:
        """A language model's logits. A score is too narrow to judge by, so there its input."""
        if output_layer(self._model) is not None:
            return run()
        return hidden_states(score_layer(self._model), run, keep_output=True)[0]

    @property
    def _plain(self) -> dict[str, bool]:
        return {PLAIN: True} if self._mixers.layers else {}

    def _call(self, tokens: Tensor, pack: PackContext, **keywords: Any) -> Tensor:
        try:
            return call(self._model, tokens, pack, **self._plain, **keywords)
        except MissingPack:
            raise Unsupported("layers that do not pass keywords on to attention") from None

    def _shuffled(self, lengths: Sequence[int]) -> Shuffled:
        order = torch.randperm(sum(lengths), generator=self._generator).to(self._device)
        return Shuffled(lengths, order, self.survey.reaches)

    def _fit(self, lengths: Sequence[int]) -> list[int]:
        return [min(length, self.longest) for length in lengths]

    def _draw(self, length: int) -> Tensor:
        vocabulary = self._model.config.get_text_config().vocab_size
        return torch.randint(vocabulary, (length,), generator=self._generator).to(self._device)

    def _random_state(self) -> Tensor:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        return torch.cat(states)

    @contextmanager
    def _mode(self, *, training: bool = False, as_trained: bool = False) -> Iterator[None]:
        modes = {module: module.training for module in self._model.modules()}
        is_cuda = self._device.type == "cuda"
        self._model.train(training)
        try:
            with (
                torch.no_grad(),
                early_temperature(self._model),
                torch.autocast(self._device.type, torch.bfloat16, as_trained and is_cuda),
                torch.random.fork_rng([self._device] if is_cuda else []),
            ):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for module in self._shards:
                module.reshard()


def _decays(layer: nn.Module) -> bool:
    return any(name.endswith("A_log") for name, _ in layer.named_parameters())
