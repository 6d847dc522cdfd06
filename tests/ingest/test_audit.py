"""Duplicates, unseen entities and leakage."""

import numpy as np
import pytest

from raykg import KGDataset
from raykg.ingest import audit


def test_they_are_kept_and_reported(tmp_path):
    (tmp_path / "train.tsv").write_text("b\tr\tc\na\tr\tb\nb\tr\tc\n")
    (tmp_path / "test.tsv").write_text("a\tr\tb\nc\tr\tb\nd\tr\td\n")
    dataset = KGDataset.read(tmp_path)
    assert (len(dataset.triples["train"]), len(dataset.triples["test"])) == (3, 3)
    assert dataset.audit() == {
        "train": {"duplicates": 1},
        "test": {
            "duplicates": 0,
            "unseen_entities": 1,
            "unseen_relations": 0,
            "in_train": 1,
            "mirror_in_train": 1,
            "linked_in_train": 2,
        },
    }
    dropped = KGDataset.read(tmp_path, drop_duplicates=True)
    assert (dropped.triples["train"].tolist(), len(dropped.triples["test"])) == ([[1, 0, 2], [0, 0, 1]], 3)


@pytest.mark.parametrize("seed", range(10))
def test_audit_agrees_with_sets(seed):
    rng = np.random.default_rng(seed)
    train, test = ([tuple(row) for row in rng.integers([6, 3, 6], size=(n, 3))] for n in (seed**2, 40))
    dataset = KGDataset(6, 3, {"test": test, "train": np.reshape(train, (-1, 3))})
    assert dataset.audit() == {
        "train": {"duplicates": len(train) - len(set(train))},
        "test": {
            "duplicates": len(test) - len(set(test)),
            "unseen_entities": len({e for row in test for e in row[::2]} - {e for row in train for e in row[::2]}),
            "unseen_relations": len({row[1] for row in test} - {row[1] for row in train}),
            "in_train": sum(row in train for row in test),
            "mirror_in_train": sum(row[::-1] in train for row in test),
            "linked_in_train": sum({*row[::2]} in [{*other[::2]} for other in train] for row in test),
        },
    }


def test_triples_stay_distinct_when_their_ids_need_more_than_64_bits():
    triples = np.array([[0, 0, 1], [16, 0, 1], [0, 0, 1]], np.int32)
    found = audit.audit({"train": triples, "test": triples[:, ::-1] * np.int32([2, 1, 1])}, 2**20, 2**24)
    assert (found["train"]["duplicates"], found["test"]["duplicates"], found["test"]["linked_in_train"]) == (1, 1, 0)
    found = audit.audit({"train": triples, "test": triples[:, ::-1]}, 2**20, 2**24)["test"]
    assert (found["in_train"], found["mirror_in_train"], found["linked_in_train"]) == (0, 3, 3)


def test_the_first_of_many_equal_rows_is_kept():
    rows = np.random.default_rng(0).integers([30, 3, 30, 9], size=(40_000, 4))
    dataset = KGDataset.read(rows, extra={"time": 3}, columns=(0, 1, 2), drop_duplicates=True)
    kept = np.column_stack([dataset.triples["train"], dataset.extra["train"]["time"]])
    assert list(map(tuple, kept.tolist())) == list(dict.fromkeys(map(tuple, rows.tolist())))
