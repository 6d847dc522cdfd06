"""Labels by id, and the way back from labels to ids."""

from __future__ import annotations

import contextlib
import datetime
import difflib
from collections.abc import Iterable, Iterator, Mapping, Set
from math import isnan
from typing import TYPE_CHECKING, Any, Sequence, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.ids import dates
from raykg.ids.arrays import in_one_piece
from raykg.ids.books import is_tensor
from raykg.ids.hashing import cached_runs, hash_labels
from raykg.readers.interface import shorten
from raykg.readers.tables import as_text

if TYPE_CHECKING:
    import torch

MISSING = -1  # in place of an id: a label that was not found, or a triple's lack of a value

_LABELS_AT_A_TIME = 65_536
_LABELS_PER_PROBE = 1 << 16  # A search by hash takes about as long as passing over this many labels.
_PASSES_PER_INDEX = 20  # Making the index takes about as long as this many passes over all the labels.
_LABELS_IN_REPR = 5
_LABELS_COMPARED = 500
_CHARACTERS_COMPARED = 200


class Labels(Sequence[str]):
    """Labels by id. It reads like a list of str, but keeps one Arrow array in place of an object for each label.

    `labels[7]` is one label, `labels[ids]` is a list of them for a list, an array or a tensor of ids, and
    `labels.ids(["Paris", "Rome"])` goes the other way.

    Args:
        labels: The labels in order of id, as any sequence of str or an Arrow array.
        name: What to call them in an error.

    Raises:
        TypeError: `labels` has no order, or holds something other than str.
        ValueError: A label is None.
    """

    _n_searches = 0

    def __init__(self, labels: Iterable[str], name: str = "labels") -> None:
        if isinstance(labels, (str, bytes, Mapping, Set)):
            raise TypeError(f"{name} must be a sequence of labels in order of id, not a {type(labels).__name__}")
        self._array = self._to_arrow(name, labels)
        if self._array.null_count:
            raise ValueError(f"{name} has no label for id {pc.index(self._array.is_null(), True)}")

    def to_arrow(self) -> pa.Array:
        """Returns the labels as an Arrow array, without a copy."""
        return self._array

    def ids(self, labels: Iterable[str]) -> NDArray[np.int32]:
        """Looks up many labels at once. Each call passes over all the labels, so one call beats many.

        Args:
            labels: A list, array or Series of labels.

        Returns:
            int32 [label]: their ids, in the same order.

        Raises:
            TypeError: `labels` is a single label, or holds something other than labels.
            ValueError: A label is unknown. The message suggests near ones.
        """
        if isinstance(labels, (str, bytes)):
            raise TypeError(f"ids takes a list of labels; for just one, call index({shorten(labels)})")
        wanted, found = self._find(labels)
        unknown = wanted.filter(found == MISSING).unique()
        if len(unknown):
            others = f" (and {len(unknown) - 1:,} more are unknown)" if len(unknown) > 1 else ""
            raise self._unknown(unknown[0].as_py(), others)
        return found

    def align(self, values: Any) -> list[Any]:
        """Puts values that are keyed by label, such as descriptions, in order of id.

        Args:
            values: A mapping or a pandas Series. Integer keys stand for their digits, and other labels are ignored.

        Returns:
            One value for each id.

        Raises:
            TypeError: `values` has no labels.
            ValueError: A label has no value, or more than one. None and NaN are no values.
        """
        if isinstance(values, Mapping):
            pairs = values.items()
        elif hasattr(values, "iloc") and values.ndim == 1:
            pairs = values.dropna().items()
        else:
            raise TypeError(f"align takes a mapping or a Series from label to value, not a {type(values).__name__}")
        present = [pair for pair in pairs if not (pair[1] is None or (isinstance(pair[1], float) and isnan(pair[1])))]
        name, given = "the keys of values", [key for key, _ in present]
        is_text = self._array.type == pa.large_string()
        keys = as_text(name, given, integers=True) if is_text else self._to_arrow(name, given)
        keys = in_one_piece(keys.cast(self._array.type))
        places = find(self._array, keys)
        repeated = places != len(keys) - 1 - find(self._array, keys[::-1])
        for problem, is_faulty in (("no value", places == MISSING), ("more than one value", repeated)):
            if len(ids := np.flatnonzero(is_faulty)):
                others = f" and {len(ids) - 1:,} other labels" if len(ids) > 1 else ""
                raise ValueError(f"there is {problem} for {shorten(self[ids[0]])}{others}; give each label one")
        return [present[place][1] for place in places.tolist()]

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """Returns the id of one label, as `list.index` does. To look up many at once, `ids` is faster.

        The first calls pass over the labels. If calls keep coming, an index of 8 bytes a label is made and kept.

        Args:
            value: The label.
            start: The first id to look at.
            stop: The id to stop before.

        Raises:
            ValueError: The label is unknown. The message suggests near ones.
        """
        window = range(len(self))[start:stop]
        found = self._first(value, window) if window else MISSING
        if found == MISSING:
            raise self._unknown(value)
        return window.start + found

    def __len__(self) -> int:
        return len(self._array)

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> str: ...

    @overload
    def __getitem__(self, key: NDArray[Any] | torch.Tensor | Sequence[int] | slice) -> list[str]: ...

    def __getitem__(self, key: Any) -> Any:
        """Returns the label of an id, or for a slice, list, array or tensor of ids, a list of labels of that shape."""
        if isinstance(key, slice):
            return self._array.take(np.arange(*key.indices(len(self)))).to_pylist()
        ids = np.asarray(key.cpu() if is_tensor(key) else key)
        if ids.size and ids.dtype.kind not in "iu":
            if isinstance(ids.item(0), str):
                call = f"index({shorten(key)})" if isinstance(key, str) else "ids(labels)"
                raise TypeError(f"labels are indexed by id; to get from a label to its id, call {call}")
            raise TypeError(f"labels are indexed by integer ids, not by {shorten(key)}")
        if ids.ndim:
            labels = self._take(ids.astype(np.int64).ravel()).to_pylist()
            return np.array(labels, object).reshape(ids.shape).tolist()
        if not -len(self) <= int(ids) < len(self):
            raise IndexError(f"there is no id {ids} among {len(self)} labels")
        return self._array[int(ids)].as_py()

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _LABELS_AT_A_TIME):
            yield from self._array.slice(start, _LABELS_AT_A_TIME).to_pylist()

    def __contains__(self, value: object) -> bool:
        return self._first(value, range(len(self))) != MISSING

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Labels):
            return bool(self._array.equals(other.to_arrow()))
        if isinstance(other, list):
            return len(self) == len(other) and all(mine == theirs for mine, theirs in zip(self, other))
        return NotImplemented

    def __repr__(self) -> str:
        rest = f", ... {len(self):,} in all" if len(self) > _LABELS_IN_REPR else ""
        return f"{type(self).__name__}([{', '.join(map(repr, self[:_LABELS_IN_REPR]))}{rest}])"

    def _to_arrow(self, name: str, labels: Any) -> pa.Array:
        return in_one_piece(as_text(name, labels.to_arrow() if isinstance(labels, Labels) else labels))

    def _find(self, labels: Any) -> tuple[pa.Array, NDArray[np.int32]]:
        """Returns `labels` as an array, and the id of each, or `MISSING`."""
        wanted = self._to_arrow("labels", labels)
        return wanted, find(wanted.cast(self._array.type), self._array)

    def _first(self, value: object, window: range) -> int:
        """The first place of `value`, which may be anything, among the ids in `window`; or `MISSING`."""
        array = self._array.slice(window.start, len(window))
        if not (isinstance(value, str) if array.type == pa.large_string() else hasattr(value, "resolution")):
            return MISSING  # Dates, times and durations all have a resolution.
        self._n_searches += 1
        try:
            if isinstance(value, str) and len(array) > _LABELS_PER_PROBE and self._n_searches > _PASSES_PER_INDEX:
                ids = (each for each in self._ids_with_hash_of(value) if each in window and self[each] == value)
                return next((each - window.start for each in ids), MISSING)
            return int(pc.index(array, pa.scalar(value, array.type)).as_py())
        except (TypeError, ValueError):
            return MISSING

    def _ids_with_hash_of(self, label: str) -> list[int]:
        keys, id_bits = self._by_hash
        (key,) = hash_labels(pa.array([label], pa.large_string()))
        found = keys[keys.searchsorted(key & ~id_bits) : keys.searchsorted(key | id_bits, "right")]
        return list(map(int, found & id_bits))

    @cached_property
    def _by_hash(self) -> tuple[NDArray[np.uint64], np.uint64]:
        """The labels' hashes in ascending order, with each one's id in its lowest bits; and a mask of those bits."""
        keys, id_bits = np.arange(len(self), dtype=np.uint64), np.uint64(2 ** len(self).bit_length() - 1)
        for run in cached_runs(len(self)):
            keys[run] |= hash_labels(self._array[run]) & ~id_bits
        keys.sort()
        return keys, id_bits

    def _take(self, ids: NDArray[np.int64]) -> pa.Array:
        """Negative ids do not count from the end here: in an array, they are more likely padding."""
        outside = ids[(ids < 0) | (ids >= len(self))]
        if len(outside):
            raise IndexError(f"there is no id {outside[0]} among {len(self)} labels")
        return self._array.take(ids)

    def _unknown(self, label: Any, others: str = "") -> ValueError:
        is_text = isinstance(label, str) and self._array.type == pa.large_string()
        near = _nearest(label, self._array) if is_text and label not in self else []
        advice = f". Did you mean {' or '.join(map(shorten, near))}?" if near else ""
        return ValueError(f"{shorten(label)} is not among the labels{others}{advice}")


class ColumnLabels(Labels):
    """The values that the ids of an extra column stand for: text, or else dates or times.

    In a list, array or tensor of ids, -1 marks a triple without a value, and gives None. A date can be looked up as
    an object, or in any spelling that cannot mean two things.
    """

    def _to_arrow(self, name: str, labels: Any) -> pa.Array:
        values = labels.to_arrow() if isinstance(labels, Labels) else labels
        if not isinstance(values, (pa.Array, pa.ChunkedArray)):
            try:
                values = pa.array(values, from_pandas=True)
            except (TypeError, OverflowError, pa.ArrowException) as error:
                raise TypeError(f"{name} must hold only str, only dates or only times: {error}") from None
        return in_one_piece(values if pa.types.is_temporal(values.type) else as_text(name, values))

    def _find(self, labels: Any) -> tuple[pa.Array, NDArray[np.int32]]:
        is_text = self._array.type == pa.large_string()
        if not (is_text or dates.is_dated(self._array.type)):
            return super()._find(labels)
        if not isinstance(labels, (Labels, pa.Array, pa.ChunkedArray)):
            labels = list(map(_date_as_text, labels))  # Arrow would cut a datetime to a date if it met a date first.
        wanted = dates.as_written(self._to_arrow("labels", labels))
        found = find(wanted, self._array) if is_text else np.full(len(wanted), MISSING, np.int32)
        is_lacking = found == MISSING
        if is_lacking.any() and self._instants is not None:
            found[is_lacking] = find(dates.parse([wanted.filter(is_lacking)]).keys().fill_null(""), self._instants)
        return wanted, found

    def _first(self, value: object, window: range) -> int:
        found = MISSING if dates.is_dated(self._array.type) else super()._first(value, window)
        if found == MISSING and isinstance(text := _date_as_text(value), str) and self._instants is not None:
            with contextlib.suppress(ValueError):  # A date that could mean two things is neither.
                key = dates.parse([pa.array([text])]).keys()
                found = int(find(key.fill_null(""), self._instants.slice(window.start, len(window)))[0])
        return found

    @cached_property
    def _instants(self) -> pa.Array | None:
        """A key for each label's instant. None unless the labels are dates whose meaning is clear."""
        parsed = dates.parse([self._array])
        with contextlib.suppress(ValueError):
            return parsed.keys() if parsed.are_dates else None
        return None

    def _take(self, ids: NDArray[np.int64]) -> pa.Array:
        present = ids != MISSING
        return super()._take(ids[present]).take(pa.array(present.cumsum() - 1, mask=~present))


def find(wanted: pa.Array, among: pa.Array) -> NDArray[np.int32]:
    """Returns int32 [wanted]: the first place of each in `among`, or `MISSING`. Only the shorter one is hashed."""
    if len(wanted) >= len(among):
        return np.array(pc.index_in(wanted, among).fill_null(MISSING), np.int32)
    places = np.flatnonzero(np.asarray(pc.is_in(among, wanted)))
    found = np.asarray(pc.index_in(wanted, among.take(places)).fill_null(MISSING), np.int32)
    return np.append(places, MISSING).astype(np.int32)[found]


def _date_as_text(value: object) -> object:
    return str(value) if isinstance(value, (datetime.date, np.datetime64)) else value


def _nearest(label: str, labels: pa.Array) -> list[str]:
    """Up to three similar labels. difflib is slow, so it sees only those that share the most pieces with `label`."""
    text, lowered = label.lower()[:_CHARACTERS_COMPARED], pc.utf8_lower(labels)
    step = -(-len(text) // 6) or 1
    distances = np.abs(np.asarray(pc.utf8_length(labels)) - len(label)) / (len(label) + 1)
    for start in range(0, len(text), step):
        distances -= np.asarray(pc.match_substring(lowered, text[start : start + step]))
    rows = np.sort(np.argsort(distances, kind="stable")[:_LABELS_COMPARED])
    by_text = {each.lower()[:_CHARACTERS_COMPARED]: each for each in labels.take(rows).to_pylist()}
    return [by_text[match] for match in difflib.get_close_matches(text, by_text)]
