"""Tells train, validation and test files apart by their names, so that they are never mixed.

A name declares a split if it says nothing else (`test`, `val_set_2.jsonl`, `split=dev`), if it is
a hub shard's (`train_sft-00000-of-00008`), or if it has a twin (`c4_train` beside `c4_test`). A
name that merely has such a word in it (`dev-docs`) declares none.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scheduler_service.errors import InputError

ALL_SPLITS = "all"

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "holdout"),
}
_FILLERS = {"data", "dataset", "set", "split", "shard", "shards", "part", "chunk", "of", "files"}
_COMPOUND = re.compile(rf"(?<![^\W\d_])({'|'.join(_SPLITS)})(?=(set|data|dataset)(?![^\W\d_]))")
_HUB_SHARD = re.compile(r"([A-Za-z]\w*)-\d{5}-of-\d{5}")
_CHOOSE = f"pass --split {ALL_SPLITS} to take every file, or choose the files with a glob"


class _Name(NamedTuple):
    split: str | None  # the split that the name mentions
    declared: bool  # the name says nothing else, so it surely means that split
    rest: frozenset[str]  # its other words


def _parse(name: str, is_file: bool, wanted: str | None) -> _Name:
    stem = re.sub(r"(\.[a-z_]+)?(\.(gz|zstd?|bz2|lz4))?$", "", name.lower()) if is_file else name
    words = re.findall(r"[^\W\d_]+", _COMPOUND.sub(r"\1 ", stem.lower()))  # as in "testset"
    rest = frozenset(words).difference(_SPLITS, _FILLERS)
    shard = _HUB_SHARD.match(name)
    if shard and (_SPLITS.keys() & words or shard[1] == wanted):
        return _Name(shard[1], True, rest)  # train_sft and train_gen are two splits
    if wanted in (name, name.split(".")[0], name.removeprefix("split=")):
        return _Name(wanted, True, rest)
    split = next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)
    return _Name(split, split is not None and not rest, rest)


def _labelled(
    folder: Path, paths: list[Path], wanted: str | None
) -> Iterator[tuple[Path, str | None]]:
    """Each path below `folder` with its split. Folders come before file names, as on the hub."""
    children: dict[str, list[Path]] = {}
    for path in paths:
        children.setdefault(path.parts[len(folder.parts)], []).append(path)
    names = {
        child: _parse(child, inside == [folder / child], wanted)
        for child, inside in children.items()
    }
    trained = {name.rest for name in names.values() if name.split == "train"}
    held_out = {name.rest for name in names.values() if name.split not in (None, "train")}
    unmarked = {name.rest for name in names.values() if name.split is None}
    twins, any_declared = trained & held_out, any(name.declared for name in names.values())
    for child, (split, declared, rest) in names.items():
        here, inside = folder / child, children[child]
        below = {here: None} if inside == [here] else dict(_labelled(here, inside, wanted))
        labelled_below = any(below.values())
        if split is None:
            decides = False
        elif declared or rest in twins:
            decides = True
            if wanted is None and split != "train" and not trained and "train" in below.values():
                raise _in_doubt(here, split, "holds files named for training")
        elif split == "train":
            decides = bool(held_out) and not labelled_below and (any_declared or not unmarked)
        elif labelled_below and (unmarked or not trained):
            decides = False
        else:
            decides = bool(trained) or rest in unmarked or _SPLITS.get(wanted or "") == split
            if decides and wanted is None:
                raise _in_doubt(here, split, "may be training data too")
        yield from dict.fromkeys(inside, split).items() if decides else below.items()


def _in_doubt(path: Path, split: str, cause: str) -> InputError:
    return InputError(
        f"{path} is named like a {split} split, but {cause}; "
        f"pass --split train to leave it out, or --split {ALL_SPLITS} to take every file"
    )


def choose_split(
    root: Path, paths: list[Path], split: str | None, *, accept_only_split: bool = False
) -> tuple[list[Path], dict[Path, str]]:
    """The paths in `split`, or else in train, and the split of each of the others.

    With `accept_only_split`, paths that all belong to one split are taken whatever its name.
    """
    labels = dict(_labelled(root, paths, split))
    if split == ALL_SPLITS and split not in labels.values():
        return paths, {}
    if not any(labels.values()):
        if split not in (None, "train", root.name):
            raise InputError(f"{root} has no splits, so none named {split!r}; leave the split out")
        return paths, {}
    for path in paths:  # beside train-00000-of-00001, holdout-00000-of-00001 is a split as well
        if labels[path] is None and (shard := _HUB_SHARD.match(path.name)):
            labels[path] = shard[1]
    if split == "train" and not any("train" in (label or "") for label in labels.values()):
        labels = {path: label or split for path, label in labels.items()}
    splits = sorted({label for label in labels.values() if label})
    unlabelled = [path for path in paths if labels[path] is None]
    if unlabelled and split in (None, "train"):
        raise InputError(
            f"{root}: {unlabelled[0].relative_to(root)} belongs to no split, while other files "
            f"belong to {', '.join(splits)}; {_CHOOSE}"
        )
    if split is None and len(splits) == 1 and accept_only_split:
        return paths, {}
    chosen = pick_split(root, splits, split)
    others = {path: label or "none" for path, label in labels.items() if label != chosen}
    return [path for path in paths if path not in others], others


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


def named_like_held_out(root: Path, paths: list[Path]) -> list[str]:
    """The files and folders among `paths` that have a word such as "test" in their names."""
    names = dict.fromkeys(name for path in paths for name in path.relative_to(root).parts)
    parsed = {name: _parse(name, False, None) for name in names}
    return [name for name, it in parsed.items() if it.split not in (None, "train")]


def check_one_dataset(root: Path, paths: list[Path]) -> None:
    """A hub repository may hold several configurations, each a folder of numbered splits."""
    shards = [path for path in paths if _HUB_SHARD.match(path.name)]
    folders = sorted({path.parent for path in shards if _parse(path.name, True, None).split})
    if len(folders) > 1:
        names = ", ".join(os.path.relpath(folder, root) for folder in folders[:8])
        raise InputError(
            f"{root} holds several datasets ({names}); name one folder, or take all with '{root}/*'"
        )
