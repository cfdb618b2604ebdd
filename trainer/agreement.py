"""Lets ranks compare notes and fail together, on a gloo group that training never uses."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service.errors import DyncpError, InputError, ServiceError
from scheduler_service.job import first_difference

# A prefetch thread may rightly wait here through any pause in training, so the group itself
# hardly limits a wait. The thread that needs the answer holds the deadline.
_GROUP_TIMEOUT = timedelta(days=14)
_FAULT_TYPES = {kind.__name__: kind for kind in (InputError, ServiceError)}


class RankError(DyncpError, RuntimeError):
    """Another rank died, stalled, failed or disagrees."""


def collective_timeout(wait_seconds: float) -> timedelta:
    """For groups whose user waits that long. Our waits end first, since they can name the cause."""
    return timedelta(seconds=wait_seconds / 0.8)


def host_group(timeout: timedelta) -> dist.ProcessGroup:
    """A new gloo group of the whole world."""
    try:
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        # NCCL picks its own interface, and gloo whatever the host's name resolves to.
        raise RankError(
            f"the ranks cannot connect over gloo ({str(error).strip().splitlines()[0]}); set "
            "GLOO_SOCKET_IFNAME to the network interface on which the nodes reach each other"
        ) from error
    return group


class Agreement:
    """Every method is collective over the world. Use it from one thread at a time."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.group = host_group(_GROUP_TIMEOUT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._has_deadline = True

    @contextmanager
    def without_deadline(self) -> Iterator[None]:
        """In this block a wait ends only when the others come, or when one of them exits."""
        before, self._has_deadline = self._has_deadline, False
        try:
            yield
        finally:
            self._has_deadline = before

    def gather(self, note: Any, *, wait_forever: bool = False) -> list[Any]:
        """Every rank's note, which must be JSON. `wait_forever` lifts the deadline."""
        data = torch.frombuffer(
            bytearray(json.dumps(note, default=str).encode()), dtype=torch.uint8
        )
        longest = torch.tensor([len(data)])
        self._finish(dist.all_reduce(longest, dist.ReduceOp.MAX, self.group, True), wait_forever)
        padded = torch.nn.functional.pad(data, (0, int(longest) - len(data)), value=ord(" "))
        notes = [torch.empty_like(padded) for _ in range(self.size)]
        self._finish(dist.all_gather(notes, padded, self.group, True), wait_forever)
        return [json.loads(note.numpy().tobytes()) for note in notes]

    def all_reduce_counts(self, counts: Sequence[int], key: str) -> tuple[list[int], bool]:
        """The sums of `counts`, and whether all ranks gave one `key`."""
        digest = hashlib.blake2b(key.encode(), digest_size=15).digest()
        limbs = [int.from_bytes(digest[at : at + 5]) for at in (0, 5, 10)]
        sums = torch.tensor([*limbs, *counts])
        self._finish(dist.all_reduce(sums, group=self.group, async_op=True))
        return sums[3:].tolist(), sums[:3].tolist() == [limb * self.size for limb in limbs]

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum a CPU tensor over all ranks, in place."""
        self._finish(dist.all_reduce(tensor, group=self.group, async_op=True))

    def all_to_all(
        self, values: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        """Send each rank so many entries of a flat CPU tensor, and join those that arrive."""
        arrived = values.new_empty(sum(received))
        self._finish(dist.all_to_all_single(arrived, values, received, sent, self.group, True))
        return arrived

    def require_same(
        self, settings: Mapping[str, Any], fix: str = "launch every rank with the same flags"
    ) -> None:
        """Refuse, naming the rank and the field, unless all ranks give equal settings."""
        everyone = self.gather(settings)
        usual = most_common(everyone)
        for rank, theirs in enumerate(everyone):
            if difference := first_difference(theirs, everyone[usual]):
                field, odd, expected = difference
                raise InputError(
                    f"rank {rank} has {field} = {odd} where rank {usual} has {expected}; {fix}"
                )

    @contextmanager
    def together(self, *, wait_forever: bool = False) -> Iterator[None]:
        """If the block fails on any rank, fail on all of them, so that none is left waiting."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        raise_fault(self.gather(describe_fault(error), wait_forever=wait_forever), error)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self.group)

    def _finish(self, work: dist.Work | None, wait_forever: bool = False) -> None:
        if work is None:
            return
        try:
            has_deadline = self._has_deadline and not wait_forever
            work.wait(timedelta(seconds=self.timeout) if has_deadline else _GROUP_TIMEOUT)
        except RuntimeError as error:
            if work.is_completed():
                raise RankError("another rank has exited; its log has the cause") from error
            raise RankError(
                f"another rank has not answered for {self.timeout:g} s; see the other ranks' logs"
            ) from error


def most_common(values: Sequence[Any]) -> int:
    """The first rank that holds the most common of these JSON values."""
    texts = [json.dumps(value, sort_keys=True) for value in values]
    return texts.index(Counter(texts).most_common(1)[0][0])


def describe_fault(error: BaseException | None) -> list[str] | None:
    """What other ranks are told of an error."""
    if error is None:
        return None
    kind = next((name for name, known in _FAULT_TYPES.items() if isinstance(error, known)), "")
    expected = isinstance(error, DyncpError)
    return [kind, str(error) if expected else f"{type(error).__name__}: {error}"]


def raise_fault(faults: Sequence[list[str] | None], own: BaseException | None) -> None:
    """Raise this rank's own error if it has one, or else the first other rank's."""
    if own is not None:
        raise own
    for rank, fault in enumerate(faults):
        if fault is not None:
            raise _FAULT_TYPES.get(fault[0], RankError)(f"on rank {rank}: {fault[1]}")
