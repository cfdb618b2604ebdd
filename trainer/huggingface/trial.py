"""Tries a model on a few tokens at start-up, since no list of architectures stays complete."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .interface import MissingPack, Pack, call, call_plainly, implemented_by
from .limits import Unsupported

_LENGTHS = (9, 6)
_DRAWS = 3  # rounding can tip a router's choice, but hardly on three sets of tokens


class Trial:
    """Runs on this rank alone, and leaves weights, modes and random state as they were."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._weight: Tensor = model.get_input_embeddings().weight
        self._generator = torch.Generator().manual_seed(0)

    def run(self) -> Tensor:
        """The logits of one short document."""
        with self._mode(training=False):
            return self._packed([self._draw(2)])[0]

    def training_pass(self) -> tuple[list[int], bool]:
        """The layers' sliding windows, and whether training draws random numbers."""
        with self._mode(training=True):
            before = self._random_state()
            _, pack = self._packed([self._draw(2)])
            is_random = not before.equal(self._random_state())
        return [window for window in pack.windows if window], is_random

    def compare(self, longest: int | None) -> None:
        """Refuse unless a shuffled pack gets the logits that its documents get one at a time.

        Only our attention knows the shuffle, as only the ring knows the zigzag. So whatever else
        looks at a token's neighbours, or at its place in the tensor, shows.
        """
        lengths = [min(length, longest or length) for length in _LENGTHS]
        errors = []
        for _ in range(_DRAWS):
            documents = [self._draw(length) for length in lengths]
            with self._mode(training=False):
                ours = self._packed(documents)[0].float()
                with implemented_by(self._model, "eager"):
                    theirs = torch.cat([call_plainly(self._model, d) for d in documents]).float()
            errors.append(float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median()))
            if errors[-1] <= self._tolerance():
                return
        raise Unsupported(
            "layers that ignore position_ids or mix tokens outside attention: on a trial pack, its "
            f"logits are off by {min(errors):.2%} from those of one document at a time"
        )

    def _packed(self, documents: Sequence[Tensor]) -> tuple[Tensor, Pack]:
        lengths = [len(document) for document in documents]
        device = self._weight.device
        order = torch.randperm(sum(lengths), generator=self._generator).to(device)
        positions = torch.cat([torch.arange(length, device=device) for length in lengths])[order]
        owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        owners = owners.to(device)[order]
        visible = (owners[:, None] == owners) & (positions[:, None] >= positions)
        pack = Pack(functools.partial(_masked_attention, visible=visible))
        try:
            logits = call(self._model, torch.cat(list(documents))[order], positions, pack)
        except MissingPack:
            raise Unsupported("layers that do not pass keywords on to attention") from None
        return logits[order.argsort()], pack

    def _draw(self, length: int) -> Tensor:
        tokens = torch.randint(self._model.config.vocab_size, (length,), generator=self._generator)
        return tokens.to(self._weight.device)

    def _tolerance(self) -> float:
        rounding = torch.finfo(self._weight.dtype).eps
        if self._weight.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounding = max(rounding, 2**-10)
        return max(1e-4, 8 * rounding)

    def _random_state(self) -> Tensor:
        states = [torch.get_rng_state()]
        if self._weight.is_cuda:
            states.append(torch.cuda.get_rng_state(self._weight.device))
        return torch.cat(states)

    @contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        modes = {module: module.training for module in self._model.modules()}
        device = self._weight.device
        self._model.train(training)
        try:
            with (
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
                torch.random.fork_rng([device] if self._weight.is_cuda else []),
            ):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _masked_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None, visible: Tensor
) -> Tensor:
    if not len(q) == len(k) == len(visible):
        raise Unsupported("attention over other rows than its tokens")
    q, k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (q, k, v))
    return scaled_dot_product_attention(q, k, v, visible, scale=scale).transpose(0, 1).contiguous()
