"""Tells train, validation and test files apart by their names, so that they are never mixed."""

from __future__ import annotations

import os
import re
from pathlib import Path

from scheduler_service.errors import InputError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_HUB_SHARD = re.compile(r"([A-Za-z]\w*)-\d{5}-of-\d{5}")


def _split_of(relative: Path, wanted: str | None) -> str | None:
    """The split that a file's folders or name declare. Folders come first, as on the hub."""
    for part in relative.parts:
        words = re.findall(r"[a-z]+", part.lower())
        shard = _HUB_SHARD.match(part)
        if shard and (_SPLITS.keys() & words or shard[1] == wanted):
            return shard[1]  # train_sft and train_gen are two splits
        if wanted in (part, part.split(".")[0], part.removeprefix("split=")):
            return wanted
        for word in reversed(words):
            if word in _SPLITS:
                return _SPLITS[word]
    return None


def choose_split(
    root: Path, paths: list[Path], split: str | None, *, lone_split_will_do: bool = False
) -> list[Path]:
    """The paths in `split`, or else in train. A glob that matches one split has chosen it."""
    splits: dict[str | None, list[Path]] = {}
    for path in paths:
        splits.setdefault(_split_of(path.relative_to(root), split), []).append(path)
    unlabelled = splits.pop(None, [])
    if splits:  # beside train-00000-of-00001, holdout-00000-of-00001 is a split as well
        for path in list(unlabelled):
            if shard := _HUB_SHARD.match(path.name):
                splits.setdefault(shard[1], []).append(path)
                unlabelled.remove(path)
    if not splits:
        if split not in (None, "train", root.name):
            raise InputError(f"{root} has no splits, so none named {split!r}; leave the split out")
        return unlabelled
    if split is None and len(splits) == 1 and not unlabelled and lone_split_will_do:
        return paths
    if unlabelled and split in (None, "train"):
        raise InputError(
            f"{root}: {unlabelled[0].name} belongs to no split, while other files belong to "
            f"{', '.join(sorted(map(str, splits)))}; choose the files with a glob"
        )
    return splits[pick_split(root, [str(name) for name in splits], split)]


def pick_split(root: Path, splits: list[str], split: str | None) -> str:
    """The name in `splits` that is asked for; "val" finds "validation"."""
    wanted = split or "train"
    same_meaning = [name for name in splits if _SPLITS.get(name) == _SPLITS.get(wanted, "")]
    if wanted in splits or len(same_meaning) == 1:
        return wanted if wanted in splits else same_meaning[0]
    raise InputError(
        f"{root} has no split named {wanted!r}; "
        f"choose one of {', '.join(sorted(splits))} with --split"
    )


def check_one_dataset(root: Path, paths: list[Path]) -> None:
    """A hub repository may hold several configurations, each in a folder with its own splits."""
    folders = sorted({path.parent for path in paths if _split_of(Path(path.name), None)})
    if len(folders) > 1:
        names = ", ".join(os.path.relpath(folder, root) for folder in folders[:8])
        raise InputError(
            f"{root} holds several datasets ({names}); name one folder, or take all with '{root}/*'"
        )
