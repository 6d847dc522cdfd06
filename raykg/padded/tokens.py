"""Token ids for a graph's labels."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, List, Sequence, overload

import numpy as np

from raykg import checks
from raykg.padded.schedule import Ragged

_TEXTS_AT_ONCE = 10_000
_MARKERS = ("cls", "sep", "pad", "mask")


class TokenLists(Sequence[List[int]]):
    """Each label's token ids, and what is known of the tokenizer that made them.

    Attributes:
        special_ids: Those that the tokenizer has, of "cls", "sep", "pad" and "mask".
        vocabulary: Its tokens, in order of id.
    """

    def __init__(self, lists: Ragged, special_ids: Mapping[str, int], vocabulary: Sequence[str]) -> None:
        self.lists, self.special_ids, self.vocabulary = lists, special_ids, vocabulary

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
        texts: One text for each id, in order, such as a dataset's `entity_dict`, or what its `align` gives.
        tokenizer: A Hugging Face tokenizer, or the name or folder of one, which needs the `text` extra.

    Returns:
        A sequence with each text's list of token ids. It also remembers the tokenizer's special ids.
    """
    _check_in_order_of_id(texts, "texts must be a list with a text for each id")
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
    ids = {name: getattr(tokenizer, f"{name}_token_id", None) for name in _MARKERS}
    vocabulary: dict[str, int] = getattr(tokenizer, "get_vocab", dict)()
    return TokenLists(
        Ragged.of_lengths(np.concatenate(values), np.array(lengths, np.int64)),
        {name: number for name, number in ids.items() if number is not None},
        sorted(vocabulary, key=vocabulary.__getitem__),
    )


def common_special_ids(entities: TokenLists, relations: TokenLists) -> dict[str, int]:
    """The special ids of the one tokenizer that made both. It may have been given more tokens in between."""
    differences = itertools.chain(
        (
            f"id {number} is {first!r} in one and {second!r} in the other"
            for number, (first, second) in enumerate(zip(entities.vocabulary, relations.vocabulary))
            if first != second
        ),
        (
            f"{name}_id is {number} in one and {relations.special_ids[name]} in the other"
            for name, number in entities.special_ids.items()
            if relations.special_ids.get(name, number) != number
        ),
    )
    if difference := next(differences, None):
        raise ValueError(
            f"entity_tokens and relation_tokens are from different tokenizers: {difference}. Use the model's for both"
        )
    return {**entities.special_ids, **relations.special_ids}


def checked_tokens(name: str, tokens: Any) -> TokenLists:
    """`tokens` as `tokenize_labels` gives them. Of plain lists, or of an Arrow array, the tokenizer is unknown."""
    import pyarrow as pa  # not at the top: actors can do without it

    if isinstance(tokens, TokenLists):
        return tokens
    expected = f"{name} must be a list of token ids for each id, such as tokenize_labels gives"
    _check_in_order_of_id(tokens, expected)
    if not isinstance(tokens, (pa.Array, pa.ChunkedArray)):
        try:
            tokens = pa.array([row.tolist() if hasattr(row, "tolist") else row for row in tokens])
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise TypeError(f"{expected}: {error}") from error
    if not hasattr(tokens.type, "value_field"):
        raise TypeError(f"{expected}, but it holds {tokens.type}")
    values, offsets = Ragged.from_arrow(name, tokens)
    return TokenLists(Ragged(checks.ids(name, values, ("token",), checks.MAX_ID), offsets), {}, ())


def _check_in_order_of_id(values: Any, expected: str) -> None:
    """Refuses what has no order, or keys of its own. A Series passes only if its index is the ids."""
    found, is_pandas = f"{expected}, not a {type(values).__name__}", hasattr(values, "iloc")
    is_iterable = isinstance(values, Iterable) and not isinstance(values, (str, Set))
    if not is_iterable or (is_pandas and values.ndim > 1):
        raise TypeError(found)
    if isinstance(values, Mapping) or (is_pandas and values.index.tolist() != list(range(len(values)))):
        raise TypeError(
            f"{found} with keys of its own. If they are labels, pass graph.entity_dict.align(values), or the same "
            "with relation_dict; if they are ids, list the values in their order"
        )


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
