"""Iterations that a job skips. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from scheduler_service.errors import InputError
from scheduler_service.job import PlanSummary


@dataclass(frozen=True)
class IterationSet:
    """Written as `120,300-310`, where a span includes both of its ends."""

    spans: tuple[range, ...] = ()  # ascending, and none touches another

    @classmethod
    def of(cls, items: Iterable[int | range]) -> Self:
        given: list[range] = []
        for item in items:
            if not isinstance(item, range):
                given.append(range(item, item + 1))
            else:
                given += [item] if item.step == 1 else [range(n, n + 1) for n in item]
        spans: list[range] = []
        for span in sorted(filter(None, given), key=lambda span: span.start):
            if spans and span.start <= spans[-1].stop:
                spans[-1] = range(spans[-1].start, max(spans[-1].stop, span.stop))
            else:
                spans.append(span)
        return cls(tuple(spans))

    @classmethod
    def parse(cls, text: str) -> Self:
        spans = []
        for part in filter(str.strip, text.split(",")):
            match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", part)
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise InputError(f"cannot read {part!r} as iterations; write them as 120,300-310")
            spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        return cls.of(spans)

    def __contains__(self, iteration: object) -> bool:
        return any(iteration in span for span in self.spans)

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def __str__(self) -> str:
        return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in self.spans)

    def first_outside(self, start: int) -> int:
        """The first iteration from `start` on that is not in the set."""
        return next((span.stop for span in self.spans if start in span), start)


@dataclass(frozen=True)
class Skipped:
    """What a job has skipped since its iteration 0."""

    iterations: IterationSet = IterationSet()
    samples: int = 0
    tokens: int = 0

    def including(self, iteration: int, summary: PlanSummary) -> Skipped:
        iterations = IterationSet.of([*self.iterations.spans, iteration])
        return Skipped(iterations, self.samples + summary.samples, self.tokens + summary.tokens)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"iterations": str(self.iterations)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> Skipped:
        if fields is None:
            return cls()
        return cls(IterationSet.parse(fields["iterations"]), fields["samples"], fields["tokens"])
