"""Token ids for a graph's labels."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, List, Sequence, overload

import numpy as np

from raykg import checks
from raykg.batches.padded.ragged import Ragged

_TEXTS_AT_ONCE = 10_000
_BERT_IDS = {"cls": 101, "sep": 102, "pad": 0, "mask": 103}


class TokenLists(Sequence[List[int]]):
    """Each label's token ids, and the special ids of the tokenizer that made them."""

    def __init__(self, lists: Ragged, special_ids: Mapping[str, int | None]) -> None:
        self.lists, self.special_ids = lists, special_ids

    def __len__(self) -> int:
        return len(self.lists.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...

    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...

    def __getitem__(self, index: int | slice) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[i] for i in place]
        return self.lists.part(range(place, place + 1)).values.tolist()


def tokenize_labels(texts: Iterable[str], tokenizer: Any) -> TokenLists:
    """Tokenises the labels, or descriptions, of entities or relations, for `TripleText`.

    Nothing is cut, and text such as "[SEP]" or "</s>" in a label stays text: the only special id that a label can get
    is that of the unknown token.

    Args:
        texts: One text for each id, in order, such as a dataset's `entity_dict`.
        tokenizer: A Hugging Face tokenizer, or the name or folder of one, which needs the `text` extra.

    Returns:
        A sequence with each text's list of token ids. It also remembers the tokenizer's special ids.
    """
    if isinstance(texts, (str, Mapping)) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list with a text for each id, not {type(texts).__name__}")
    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = _load_tokenizer(os.fspath(tokenizer))
    values, remaining = [np.zeros(0, np.int32)], iter(texts)
    lengths: list[int] = []
    spellings = _spellings_of_special_tokens(tokenizer)
    while chunk := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
        for number, text in enumerate(chunk, len(lengths)):
            checks.instance(f"texts[{number}]", text, str)
        lists = tokenizer(chunk, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        lists = [ids if spellings.keys().isdisjoint(ids) else _spelt_out(ids, spellings) for ids in lists]
        values.append(np.fromiter(itertools.chain.from_iterable(lists), np.int32))
        lengths += map(len, lists)
    special_ids = {name: getattr(tokenizer, f"{name}_token_id", None) for name in _BERT_IDS}
    return TokenLists(Ragged.of_lengths(np.concatenate(values), np.array(lengths, np.int64)), special_ids)


def checked_tokens(name: str, tokens: Any) -> tuple[Ragged, Mapping[str, int | None]]:
    """The lists, and their special ids. Those of plain lists, or of an Arrow array, are taken to be BERT's."""
    import pyarrow as pa  # not at the top: actors can do without it

    if isinstance(tokens, TokenLists):
        return tokens.lists, tokens.special_ids
    expected = f"{name} must be a list of token ids for each id, such as tokenize_labels gives"
    if isinstance(tokens, Mapping):
        raise TypeError(f"{expected}, not a {type(tokens).__name__}")
    if not isinstance(tokens, (pa.Array, pa.ChunkedArray)):
        try:
            tokens = pa.array([row.tolist() if hasattr(row, "tolist") else row for row in tokens])
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise TypeError(f"{expected}: {error}") from error
    if not hasattr(tokens.type, "value_field"):
        raise TypeError(f"{expected}, but it holds {tokens.type}")
    values, offsets = Ragged.from_arrow(name, tokens)
    return Ragged(checks.ids(name, values, ("token",), checks.MAX_ID), offsets), _BERT_IDS


def _spellings_of_special_tokens(tokenizer: Any) -> dict[int, list[int]]:
    """For each special id but that of the unknown token, the ids of its token's characters.

    `split_special_tokens` only stops the search for them that comes first. In a vocabulary such as XLM-R's or T5's,
    "</s>" is also an ordinary piece, which the tokenizer's model then finds.
    """
    added = {number for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items() if token.special}
    special = added.union(getattr(tokenizer, "all_special_ids", ())) - {getattr(tokenizer, "unk_token_id", None)}
    spellings = {}
    for number in special:
        characters = tokenizer.convert_tokens_to_ids(list(tokenizer.convert_ids_to_tokens(number)))
        spellings[number] = [character for character in characters if character is not None]
    return spellings


def _spelt_out(ids: list[int], spellings: Mapping[int, list[int]]) -> list[int]:
    return [part for number in ids for part in spellings.get(number, [number])]


def _load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ImportError("loading a tokenizer by name needs transformers; install raykg's `text` extra") from error
    return AutoTokenizer.from_pretrained(name)
