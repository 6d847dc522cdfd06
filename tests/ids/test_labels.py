import datetime
import itertools
import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from raykg import KGDataset
from raykg.ids.labels import ColumnLabels, Labels

WORDS = ["b", "007", "é", "b", "nan"]


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, pd.Series, pd.Categorical, pa.array, Labels])
def test_labels_from_any_sequence(kind):
    assert Labels(kind(WORDS)) == WORDS


def test_many_single_look_ups_among_many_labels():
    words = [f"é{number % 70_000}" * (number % 5) for number in range(90_000)]
    labels = Labels(words)
    for word, start in itertools.product(words[::4001], [0, 0, 11]):
        assert labels.index(word, start) == words.index(word, start)
    assert not any(word in labels for word in ("é", "é1\0", "\ud800", 5))
    with pytest.raises(ValueError, match="is not among the labels"):
        labels.index(words[1], 2, 70_000)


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


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, pd.Series])
def test_many_ids_give_a_list_of_labels(kind):
    assert Labels(WORDS)[kind([4, 1, 1])] == ["nan", "007", "007"]
    assert Labels(WORDS)[kind([2])] == ["é"]
    assert Labels(WORDS)[kind([])] == []


def test_ids_keep_their_shape_and_never_wrap():
    labels = Labels(WORDS)
    assert labels[torch.tensor([[0, 1], [2, 4]])] == [["b", "007"], ["é", "nan"]]
    assert labels[torch.tensor(1)] == "007"
    for ids in ([0, 5], [-1]):
        with pytest.raises(IndexError, match=f"no id {ids[-1]} among 5"):
            labels[ids]
    for key in (np.ones(5, bool), 1.0, None):
        with pytest.raises(TypeError, match="integer ids"):
            labels[key]


def test_a_label_as_an_index_is_told_the_fix():
    with pytest.raises(TypeError, match=r"call index\('é'\)"):
        Labels(WORDS)["é"]
    with pytest.raises(TypeError, match=r"call ids\(labels\)"):
        Labels(WORDS)[["é", "b"]]
    with pytest.raises(TypeError, match=r"call index\('é'\)"):
        Labels(WORDS).ids("é")


@pytest.mark.parametrize("kind", [list, iter, np.array, pd.Series, pa.array])
@pytest.mark.parametrize("wanted", [[], ["nan", "b"], WORDS * 2])
def test_labels_give_their_first_ids(kind, wanted):
    expected = np.array([WORDS.index(word) for word in wanted], np.int32)
    np.testing.assert_array_equal(Labels(WORDS).ids(kind(wanted)), expected, strict=True)


@pytest.mark.parametrize("typo", ["Asprin", "ASPIRIN", "aspirin ", "aspriin"])
def test_an_unknown_label_suggests_near_ones(typo):
    labels = Labels([*(f"drug {number}" for number in range(3000)), "aspirin"])
    with pytest.raises(ValueError, match=rf"'{typo}' is not among the labels \(and 1 more.*Did you mean 'aspirin'\?"):
        labels.ids(["drug 7", typo, "?"])
    with pytest.raises(ValueError, match="Did you mean 'aspirin'"):
        labels.index(typo)


def test_a_column_may_have_dates_and_missing_values():
    days = [datetime.date(2014, 1, day) for day in (1, 5)]
    labels = ColumnLabels(days)
    assert labels[np.array([1, -1, 0])] == [days[1], None, days[0]]
    assert labels.ids(days[::-1]).tolist() == labels.ids(["2014-01-05", "2014-01-01"]).tolist() == [1, 0]
    assert (labels.index(days[1]), 0 in labels) == (1, False)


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
    splits = {part: [rng.choices(words, k=3) for _ in range(n)] for part, n in [("train", 50), ("y", 0), ("z", 7)]}

    def table(rows):
        columns = [[row[position] for row in rows] for position in range(3)]
        cut = rng.randint(0, len(rows))
        chunked = [pa.chunked_array([column[:cut], column[cut:]], pa.large_string()) for column in columns]
        return pa.table(chunked, names=["head", "relation", "tail"])

    graph = KGDataset.read({part: table(rows) for part, rows in splits.items()})
    triples, entities, relations = graph.triples, graph.entity_dict, graph.relation_dict
    rows = splits["train"] + splits["z"]
    assert entities == sorted({label for row in rows for label in row[::2]}, key=str.encode)
    assert relations == sorted({row[1] for row in rows}, key=str.encode)
    for part, expected in splits.items():
        assert [[entities[h], relations[r], entities[t]] for h, r, t in triples[part]] == expected


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_align_puts_values_in_order_of_id(kind):
    assert Labels(["b", "a"]).align(kind({"a": "first", "other": "", "b": "second"})) == ["second", "first"]
    assert Labels(["10", "2"]).align(kind({2: [1], 10: [2, 3]})) == [[2, 3], [1]]
    for missing in ({}, {"a": None}, {"a": float("nan")}):
        with pytest.raises(ValueError, match="no value for 'a'"):
            Labels(["b", "a"]).align(kind({"b": "text", **missing}))


def test_align_refuses_values_without_labels_or_with_one_twice():
    with pytest.raises(TypeError, match="a mapping or a Series"):
        Labels(["a"]).align(["text"])
    with pytest.raises(ValueError, match="no value for 'a' and 1 other"):
        Labels(["a", "b"]).align({})
    with pytest.raises(ValueError, match="more than one value for 'a'"):
        Labels(["b", "a"]).align(pd.Series([1, 2, 3], ["a", "b", "a"]))
