"""Samples that begin alike in every way, and plain counts of what they have in common."""

import numpy as np
from hypothesis import strategies as st

from scheduler_service.data import Row

VOCABULARY = 6


@st.composite
def forests(draw, longest=40, most=9):
    """Each sample begins like an earlier one, for none, some or all of that one's tokens."""
    rows = []
    for _ in range(draw(st.integers(2, most))):
        earlier = draw(st.sampled_from(rows)).tokens.tolist() if rows else []
        kept = len(earlier) - draw(st.sampled_from([0, 0, 1, 2, 5, 9, len(earlier)]))
        kept = max(kept, 0)
        added = min(draw(st.sampled_from([17, 9, 4, 1, 1, 0])), longest - kept) or int(not kept)
        random = np.random.default_rng(draw(st.integers(0, 99)))
        tokens = np.array(earlier[:kept] + random.integers(VOCABULARY, size=added).tolist())
        positions = np.arange(len(tokens))
        first = draw(st.sampled_from([len(tokens) - 1, kept, len(tokens) - 3, len(tokens), 0]))
        rows.append(Row(tokens, (positions >= first) & (random.random(len(tokens)) < 0.9)))
    return draw(st.permutations(rows))


def answers(prompt, lengths, random, vocabulary=VOCABULARY):
    """Samples that train on what follows the prompt."""
    texts = [np.append(prompt, random.integers(vocabulary, size=n)) for n in lengths]
    return [Row(tokens, np.arange(len(tokens)) >= len(prompt)) for tokens in texts]


def chat(turns, random, vocabulary=VOCABULARY):
    """One sample for each turn, which trains on that turn's second half."""
    tokens, ends = random.integers(vocabulary, size=sum(turns)), np.cumsum(turns)
    spans = zip(ends, turns, strict=True)
    return [Row(tokens[:end], np.arange(end) >= end - turn // 2) for end, turn in spans]


def fewest_rows(rows):
    """A row is one for all samples that reach it before any label, and go on alike."""
    reached, borrowable, last_rows = {}, {}, len(rows)
    for tokens, mask in rows:
        for length in range(1, len(tokens)):
            text = tuple(tokens[: length + 1].tolist())
            reached[text] = reached.get(text, 0) + 1
            borrowable[text] = borrowable.get(text, 0) + (not mask[1 : length + 1].any())
    return last_rows + sum(max(reached[text] - borrowable[text], 1) for text in reached)
