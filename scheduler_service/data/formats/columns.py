"""Which column holds the tokens or the lengths, and which others belong to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import pyarrow as pa

from scheduler_service.data.source import DataSource
from scheduler_service.data.storage.index import Columns
from scheduler_service.errors import InputError

TOKEN_NAMES = ("input_ids", "tokens", "token_ids", "input_tokens", "ids")
LENGTH_NAMES = (
    *("length", "lengths", "len", "seq_len", "seq_length", "seqlen", "sequence_length"),
    *("num_tokens", "n_tokens", "token_count"),
)
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "label_mask")
DOCUMENT_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens")
DOCUMENT_STARTS = ("seq_start_id", "cu_seqlens")
DOCUMENT_NUMBERS = ("segment_ids", "document_ids", "sequence_ids")
COMPANIONS = (
    *("attention_mask", "labels", "shift_labels", "position_ids"),
    *(*LOSS_MASKS, *DOCUMENT_LENGTHS, *DOCUMENT_STARTS, *DOCUMENT_NUMBERS),
)
CHOSEN, REJECTED = "chosen_input_ids", "rejected_input_ids"

_HARMLESS = ("token_type_ids", "special_tokens_mask")  # tokenizers add these
_PREPARED = re.compile(r"(chosen_|rejected_)?(input_ids|loss_mask)")
# Lists with names like these change what is trained on, so they are never passed over unasked.
_LIKE_A_MASK = re.compile(
    r"mask|label|weight|target|loss|(^|_)train|supervis|ignore"
    r"|^is_|(assistant|response|completion|answer)_(spans|ranges)"
)
_LIKE_A_PROMPTS_END = re.compile(
    r"(prompt|prefix)_?len(gth)?s?|(answer|response|completion)_start_(idx|index|pos)"
)
_LIKE_A_PART = re.compile(
    r"(prompt|query|completion|response|answer|output|decoder)_((input|token)_ids|ids|tokens)"
)
_LIKE_TOKENS = re.compile(r"(tokens|token_ids|input_ids|tokenized)$|encoded|^inputs?$|(^|_)bpe")
_LIKE_OTHER_NUMBERS = re.compile(
    r"^(n|num)_|(^|_)(page|year|date|timestamp|score|rating|rank|vote|count|size|shape|offset|span"
    r"|start|end|tag|categor(y|ie)|class(e)?|topic|author|hash(e)?|minhash|embedding|b?box(e)?"
    r"|(line|section|chapter|paragraph)_(number|no|id))s?(_(number|num|no|id)s?)?$"
)
_LIKE_BOUNDARIES = re.compile(
    r"(doc|document|seq|sequence|segment|sample|example|pack|cu)s?_?"
    r"(ids?|idx|index|indices|lens?|lengths?|starts?|ends?|offsets)$"
    r"|seq_?len|boundar|position|segmentation|^pos(_ids)?$|^(lens?|lengths?|segments)$"
)

Kind = Literal["tokens", "list", "number", "text", "other"]


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def kind_of(type: pa.DataType) -> Kind:
    if isinstance(type, pa.BaseExtensionType):
        type = type.storage_type
    if is_list(type):
        return "tokens" if pa.types.is_integer(type.value_type) else "list"
    if pa.types.is_integer(type) or pa.types.is_floating(type):
        return "number"
    return "text" if "string" in str(type) else "other"


def types_of(path: Path, schema: pa.Schema) -> dict[str, pa.DataType]:
    types = {field.name: field.type for field in schema}
    if len(types) < len(schema):
        repeated = max(types, key=schema.names.count)
        raise InputError(f"{path} has two columns named {repeated!r}; rename one")
    return types


def choose_columns(
    path: Path, types: Mapping[str, pa.DataType], source: DataSource, *, prepared: bool = False
) -> Columns:
    """The columns to read. In a file from `dyncp prepare`, kept columns count only if named."""
    named = (source.column, *source.mask_columns)
    meant = {n: t for n, t in types.items() if not prepared or _PREPARED.fullmatch(n) or n in named}
    seen = {name: type for name, type in meant.items() if name not in source.ignore_columns}
    kinds = {name: kind_of(type) for name, type in seen.items()}
    paired = source.column is None and _holds_pairs(path, seen, kinds)
    name = CHOSEN if paired else source.column or _guess(path, seen, kinds, source.mask_columns)
    if name not in kinds:
        raise InputError(
            f"{path} has no column {name!r}; it has {_described(types)}. Pass one as --column"
        )
    if kinds[name] not in ("tokens", "number"):
        raise _not_tokens(path, name, types[name])
    lengths = name if kinds[name] == "number" else None
    tokens = next((n for n in TOKEN_NAMES if kinds.get(n) == "tokens"), None) if lengths else name
    if tokens is None:
        return Columns(lengths=lengths, passed_over=tuple(n for n in types if n != name))

    usual = _companions(tokens, meant)
    unclaimed = [other for other in _unclaimed(tokens, seen) if other not in usual]
    # A named mask goes with the tokens even beside input_ids, but never with a pair's other side.
    claimable = _unclaimed(tokens, {n: type for n, type in seen.items() if n != "input_ids"})
    masks = tuple(n for n in source.mask_columns if n in claimable and n not in usual)
    companions = (*(other for other in usual if other in seen), *masks)
    for other in companions:
        if kinds[other] not in ("tokens", "list"):
            raise InputError(
                f"{path}: column {other!r} is {types[other]}; "
                f"cast it to a list of integers, or pass --ignore-column {other}"
            )
    for other in unclaimed:
        if other not in masks:
            _refuse_if_meaningful(path, other, types[other], tokens)
    for other, type in seen.items():
        for member in _nested_masks(other, type):
            raise InputError(
                f"{path}: {member!r} looks like a mask of {tokens!r}, and nested fields are not "
                f"read; give it a column of its own, or pass --ignore-column {other}"
            )
    if not masks and not {*map(role_of, usual)} & {"labels", "shift_labels", *LOSS_MASKS}:
        for other in filter(_LIKE_A_PROMPTS_END.fullmatch, seen):
            raise InputError(
                f"{path}: column {other!r} says where prompts end, but no mask keeps them from "
                f"being trained on; add a loss_mask, or pass --ignore-column {other}"
            )
        for other in filter(_LIKE_A_PART.fullmatch, seen if tokens in TOKEN_NAMES else ()):
            if kinds[other] == "tokens":
                raise InputError(
                    f"{path}: column {other!r} holds a prompt or an answer, and no mask says what "
                    f"to train on; put both in {tokens!r} beside a loss_mask, or pass "
                    f"--ignore-column {other} to train on all of {tokens!r} and nothing else"
                )
    return Columns(
        tokens=tokens,
        lengths=lengths,
        companions=companions,
        named_masks=masks,
        ignored=tuple(other for other in usual if other not in seen),
        rejected=REJECTED if paired else None,
        passed_over=tuple(n for n in types if n not in (name, tokens, *companions)),
    )


def role_of(companion: str) -> str:
    """The name in COMPANIONS that a column stands for, whatever its prefix."""
    return max((role for role in COMPANIONS if companion.endswith(role)), key=len)


def _holds_pairs(path: Path, types: Mapping[str, pa.DataType], kinds: Mapping[str, Kind]) -> bool:
    if any(name in kinds for name in TOKEN_NAMES):
        return False
    if not kinds.get(CHOSEN) == kinds.get(REJECTED) == "tokens":
        return False
    prompts = [name for name in ("prompt_input_ids", "prompt_ids") if name in kinds]
    if prompts and not {"labels", *LOSS_MASKS} & set(map(role_of, _companions(CHOSEN, types))):
        raise InputError(
            f"{path} keeps its prompts in {prompts[0]!r}, apart from the answers; make the pairs "
            f"with `dyncp prepare`, or pass --ignore-column {prompts[0]} if both sides hold it"
        )
    return True


def _guess(
    path: Path, types: Mapping[str, pa.DataType], kinds: Mapping[str, Kind], masks: Iterable[str]
) -> str:
    lists = [name for name, kind in kinds.items() if kind == "tokens"]
    candidates = [name for name in lists if name in TOKEN_NAMES]
    if not candidates and kinds.get("input_ids", "number") != "number":
        return "input_ids"  # the caller then refuses it, with advice on its type
    extras = (*COMPANIONS, *LENGTH_NAMES, *_HARMLESS, *masks, "_mask", "_masks")
    unusual = [name for name in lists if not name.endswith(extras)]
    lengths = [name for name in kinds if name.lower() in LENGTH_NAMES]
    lengths = [n for n in lengths if kinds[n] == "number"] or [
        n for n in lengths if kinds[n] == "text"
    ]
    if not candidates and len(unusual) == 1 and _is_in_doubt(unusual[0], types, bool(lengths)):
        if not lengths:
            raise InputError(
                f"{path}: column {unusual[0]!r} may not hold token ids; the file has "
                f"{_described(types)}. If it does, pass --column {unusual[0]}; "
                "text is tokenized by `dyncp prepare`"
            )
        unusual += lengths
    only = [name for name in kinds if len(kinds) == 1 and name not in lists]
    candidates = candidates or unusual or lengths or only
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"{path} has several columns that could be meant: {', '.join(candidates)}; "
            "choose one with --column"
        )
    raise InputError(
        f"{path} has no column of token ids or lengths by a usual name; it has "
        f"{_described(types)}. Name one with --column, or tokenize text with `dyncp prepare`"
    )


def _is_in_doubt(name: str, types: Mapping[str, pa.DataType], beside_lengths: bool) -> bool:
    """A file's one list of integers is its tokens, unless its name or a rival says otherwise."""
    if _companions(name, types):
        return False
    if _LIKE_OTHER_NUMBERS.search(name.lower()):
        return True
    return beside_lengths and not _LIKE_TOKENS.search(name.lower())


def _is_listed(name: str, type: pa.DataType) -> bool:
    """Whether a column may hold a value for each token. A scalar `labels` is a class, say.

    A column named like a mask counts whatever its type, so that it is refused and not ignored.
    """
    if isinstance(type, pa.BaseExtensionType):
        type = type.storage_type
    is_sequence = pa.types.is_nested(type) and not pa.types.is_struct(type)
    is_flag = kind_of(type) == "number" or pa.types.is_boolean(type)
    as_mask = name.lower().endswith(("mask", "masks")) and not is_flag
    return is_sequence or as_mask or name.endswith(("_mask", "_masks"))


def _prefix(tokens: str) -> str:
    return tokens.removesuffix("input_ids") if tokens.endswith("input_ids") else f"{tokens}_"


def _companions(tokens: str, types: Mapping[str, pa.DataType]) -> tuple[str, ...]:
    """chosen_labels belongs to chosen_input_ids; plain labels to input_ids, if there is one."""
    others = [name for name, type in types.items() if name != tokens and _is_listed(name, type)]
    own = tuple(name for role in COMPANIONS if (name := _prefix(tokens) + role) in others)
    if own or "input_ids" in others:
        return own
    return tuple(role for role in COMPANIONS if role in others)


def _unclaimed(tokens: str, types: Mapping[str, pa.DataType]) -> list[str]:
    """The lists that belong to no other column of tokens."""
    prefixes = {_prefix(name) for name in types if name.endswith("input_ids")} | {_prefix(tokens)}

    def owner(name: str) -> str | None:
        return max(filter(name.startswith, prefixes), key=len, default=None)

    listed = (name for name, type in types.items() if name != tokens and _is_listed(name, type))
    return [name for name in listed if owner(name) in (None, _prefix(tokens))]


def _nested_masks(name: str, type: pa.DataType) -> Iterator[str]:
    """The lists of numbers inside a struct that could be masks or bounds, as `meta.loss_mask`."""
    if not pa.types.is_struct(type) or any(field.name in TOKEN_NAMES for field in type):
        return  # in a struct with its own tokens, any masks belong to those tokens
    for field in type:
        member = f"{name}.{field.name}"
        yield from _nested_masks(member, field.type)
        is_meant = field.name in COMPANIONS or _LIKE_A_MASK.search(field.name.lower())
        if is_meant and is_list(field.type) and not field.name.endswith(_HARMLESS):
            item = field.type.value_type
            if kind_of(item) == "number" or pa.types.is_boolean(item):
                yield member


def _refuse_if_meaningful(path: Path, name: str, type: pa.DataType, tokens: str) -> None:
    item = getattr(type, "value_type", type)
    if name.endswith(_HARMLESS) or (is_list(type) and kind_of(item) == "text"):
        return
    if _LIKE_A_MASK.search(name.lower()) or (is_list(type) and pa.types.is_boolean(item)):
        raise InputError(
            f"{path}: column {name!r} looks like a mask of {tokens!r}. Pass --mask-column {name} "
            f"if it is 1 on the tokens to train on, or --ignore-column {name}; "
            "a mask of padding must be named attention_mask"
        )
    if _LIKE_BOUNDARIES.search(name.lower()):
        raise InputError(
            f"{path}: column {name!r} looks like the bounds of packed documents. Name it "
            f"seq_lengths, cu_seqlens, position_ids or segment_ids, or pass --ignore-column {name}"
        )


def _not_tokens(path: Path, name: str, type: pa.DataType) -> InputError:
    if is_list(type) and pa.types.is_null(type.value_type):
        return InputError(
            f"{path} has no usable rows: column {name!r} is {type}, which holds no token ids; "
            "write integers to it, or pass another --column"
        )
    if "string" in str(type):
        fix = "tokenize text with `dyncp prepare`, and store numbers as numbers"
    elif is_list(type) and is_list(type.value_type):
        fix = "flatten it to one list of integers per row"
    else:
        fix = "cast it to a list of integers, or pass another --column"
    return InputError(f"{path}: column {name!r} is {type}, not token ids or lengths; {fix}")


def _described(types: Mapping[str, pa.DataType]) -> str:
    return ", ".join(f"{name} ({type})" for name, type in types.items()) or "no columns"
