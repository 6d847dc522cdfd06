import itertools
import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from raykg.graph.distinct import many_distinct
from raykg.graph.vocabulary import Labels, encode

WORDS = ["b", "007", "é", "b", "nan"]


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, pd.Series, pd.Categorical, pa.array, Labels])
def test_labels_from_any_sequence(kind):
    assert Labels(kind(WORDS)) == WORDS


def test_labels_read_like_a_list():
    labels = Labels(WORDS)
    assert (len(labels), list(labels), list(reversed(labels))) == (5, WORDS, WORDS[::-1])
    assert (labels[np.int32(1)], labels[-1], labels.count("b")) == ("007", "nan", 2)
    assert (labels.index("b"), labels.index("b", 1), labels.index("b", -2)) == (0, 3, 3)
    assert ("é" in labels, "7" in labels, 7 in labels, None in labels) == (True, False, False, False)
    assert labels != WORDS[:-1]
    assert labels != WORDS[::-1]
    assert pickle.loads(pickle.dumps(labels)) == labels
    for bounds in itertools.product([None, -9, -2, 0, 3, 9], [None, -9, -2, 0, 3, 9], [None, 2, -1]):
        assert labels[slice(*bounds)] == WORDS[slice(*bounds)]
    with pytest.raises(IndexError):
        labels[5]
    with pytest.raises(ValueError, match="'é' is not among"):
        labels.index("é", 0, 2)


def test_many_labels_iterate_whole_and_print_short():
    words = [str(n) for n in range(70_000)]
    assert list(Labels(words)) == words
    assert repr(Labels(words)) == "Labels(['0', '1', '2', '3', '4', ... 70,000 in all])"


@pytest.mark.parametrize("labels", ["ab", {"a": 0}, {"a"}, [1], ["a", 1], [b"a"], 5])
def test_labels_must_be_a_sequence_of_str(labels):
    with pytest.raises(TypeError, match="entity_dict"):
        Labels(labels, "entity_dict")


def test_labels_have_no_gaps():
    with pytest.raises(ValueError, match="no label for id 1"):
        Labels(["a", None])


@pytest.mark.parametrize("seed", range(10))
def test_ids_follow_utf8_bytes_whatever_the_order_and_chunks(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("aZ9é\uffee😀", k=rng.randint(1, 3))) for _ in range(30)]
    splits = {part: [rng.choices(words, k=3) for _ in range(n)] for part, n in [("x", 50), ("y", 0), ("z", 7)]}

    def table(rows):
        columns = [[row[position] for row in rows] for position in range(3)]
        cut = rng.randint(0, len(rows))
        chunked = [pa.chunked_array([column[:cut], column[cut:]], pa.large_string()) for column in columns]
        return pa.table(chunked, names=["head", "relation", "tail"])

    triples, entities, relations, _ = encode({part: table(rows) for part, rows in splits.items()})
    rows = splits["x"] + splits["z"]
    assert entities == sorted({label for row in rows for label in row[::2]}, key=str.encode)
    assert relations == sorted({row[1] for row in rows}, key=str.encode)
    for part, expected in splits.items():
        assert [[entities[h], relations[r], entities[t]] for h, r, t in triples[part]] == expected


def test_many_distinct_undoes_to_the_column():
    numbers = pa.array(np.random.default_rng(0).zipf(1.2, 600_000)).cast(pa.large_string())
    column = pa.chunked_array([numbers[7:], numbers[:0], numbers[:7]])
    labels, positions = many_distinct(column)
    assert len(labels) == len(numbers.unique())
    assert labels.take(positions).equals(column.combine_chunks())
