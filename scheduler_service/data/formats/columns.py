"""Which column holds the tokens or the lengths, and which others belong to it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import pyarrow as pa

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


def choose_columns(path: Path, types: Mapping[str, pa.DataType], wanted: str | None) -> Columns:
    """The columns to read, given each one's type and the user's --column."""
    kinds = {name: kind_of(type) for name, type in types.items()}
    name = _guess(path, types, kinds) if wanted is None else wanted
    if name not in kinds:
        raise InputError(
            f"{path} has no column {name!r}; it has {_described(types)}. Pass one as --column"
        )
    if kinds[name] == "tokens":
        companions = _companions(name, types)
        for companion in companions:
            if kinds[companion] not in ("tokens", "list"):
                raise InputError(
                    f"{path}: column {companion!r} is {types[companion]}; "
                    "cast it to a list of integers, or remove it"
                )
        return Columns(tokens=name, companions=companions)
    if kinds[name] == "number":
        beside = [other for other in TOKEN_NAMES if kinds.get(other) == "tokens"]
        return Columns(tokens=beside[0] if beside else None, lengths=name)
    raise _not_tokens(path, name, types[name])


def role_of(companion: str) -> str:
    """The name in COMPANIONS that a column stands for, whatever its prefix."""
    return max((role for role in COMPANIONS if companion.endswith(role)), key=len)


def _guess(path: Path, types: Mapping[str, pa.DataType], kinds: Mapping[str, Kind]) -> str:
    token_lists = [name for name, kind in kinds.items() if kind == "tokens"]
    candidates = [name for name in token_lists if name in TOKEN_NAMES]
    if not candidates and kinds.get("input_ids", "number") != "number":
        return "input_ids"  # surely meant, and refused for its type
    extras = (*COMPANIONS, *LENGTH_NAMES, "token_type_ids", "special_tokens_mask")
    candidates = (
        candidates
        or [name for name in token_lists if not name.endswith(extras)]
        or [name for name in kinds if kinds[name] == "number" and name.lower() in LENGTH_NAMES]
        or [name for name in kinds if kinds[name] == "text" and name.lower() in LENGTH_NAMES]
        or [name for name in kinds if len(kinds) == 1 and name not in token_lists]
    )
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


def _companions(tokens: str, types: Mapping[str, pa.DataType]) -> tuple[str, ...]:
    """chosen_labels belongs to chosen_input_ids; plain labels to input_ids, if there is one."""
    # A single value named `labels` is a class, say; but a mask in any form must not be passed over.
    others = [
        name
        for name, type in types.items()
        if name != tokens and ("list" in str(type) or name.endswith(("_mask", "_masks")))
    ]
    prefix = tokens.removesuffix("input_ids") if tokens.endswith("input_ids") else f"{tokens}_"
    own = tuple(prefix + role for role in COMPANIONS if prefix + role in others)
    if own or "input_ids" in others:
        return own
    return tuple(role for role in COMPANIONS if role in others)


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
