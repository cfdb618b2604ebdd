"""Text that came over the wire, made safe to show."""

from __future__ import annotations


def plain(text: str) -> str:
    """Spells out line breaks, terminal escapes and other characters that do not print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
