"""What `dyncp prepare` prints: rows with their targets marked, and the summary."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from scheduler_service.prepare.columns import mask_of
from scheduler_service.text import plain

if TYPE_CHECKING:
    from scheduler_service.prepare.pipeline import Prepared

LOSSES = {
    "system": "a system prompt",
    "tools": "tool definitions, calls or results",
    "reasoning": "the last turn's reasoning",
    "text": "a message's text or a document",
    "media": "images or other parts that are not text",
}
_NOTES = {
    "skipped": "bad rows, which were skipped",
    "empty": "empty or null rows, which training skips",
    **{f"lost {kind}": f"rows that lost {what}" for kind, what in LOSSES.items()},
    "reasoning dropped": "chats in which the template drops the reasoning of earlier turns",
    "closing added": "chats given a closing token that the template omits",
    "not closed": "chats with a turn after which the template has no token to stop at",
    "markers corrected": "chats in which the template's generation markers had to be corrected",
    "unknown characters": "rows with characters that the tokenizer does not know",
}


def show_row(row: Prepared, tokenizer: Any) -> None:
    """Targets stand between ⟦ and ⟧, and are coloured on a terminal."""
    console = Console(soft_wrap=True, highlight=False)
    names = [", chosen", ", rejected"] if len(row.sides) == 2 else [""]
    for name, side in zip(names, row.sides, strict=True):
        mask = mask_of(side)
        heading = f"{plain(row.where)}{name}: {len(mask):,} tokens, {mask.sum():,} targets"
        shown, at = Text(), 0
        for is_target, run in itertools.groupby(mask.tolist()):
            start, at = at, at + len(list(run))
            text = tokenizer.decode(side.tokens[start:at], clean_up_tokenization_spaces=False)
            text = "\n".join(map(plain, text.split("\n")))
            shown.append(f"⟦{text}⟧" if is_target else text, "bold green" if is_target else None)
        console.print(Text(heading, "underline"), shown, "", sep="\n")


def summary(output: Path, totals: Counter[str], unread: Iterable[str], empty: Iterable[str]) -> str:
    lines = [
        f"wrote {output}: {totals['rows']:,} rows, {totals['tokens']:,} tokens, "
        f"{totals['targets']:,} of them targets",
        f"rows with no target: {totals['without targets']:,}",
        *(f"{words}: {totals[note]:,}" for note, words in _NOTES.items() if totals[note]),
    ]
    if names := ", ".join(sorted(note[6:] for note in totals if note.startswith("field "))):
        lines.append(f"fields of messages not read: {names}")
    if names := ", ".join(unread):
        lines.append(f"columns not read: {names}")
    lines += [f"no rows in {file}" for file in empty]
    return "\n".join(map(plain, lines))
