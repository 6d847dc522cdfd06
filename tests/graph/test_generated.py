import itertools

import numpy as np
import pytest
from scipy import sparse

from raykg import generated_graph


@pytest.fixture(scope="module")
def graph():
    return generated_graph()


def everything(graph):
    return np.concatenate(list(graph.triples.values()))


def matrices(graph, triples):
    """For each relation, a 0/1 matrix [head, tail]."""
    each = (triples[triples[:, 1] == relation] for relation in range(graph.n_relation_type))
    return [sparse.csr_matrix((np.ones(len(t)), (t[:, 0], t[:, 2])), (graph.n_entity,) * 2).sign() for t in each]


def test_the_seed_decides_the_graph(graph):
    again, other = generated_graph(0), generated_graph(1)
    np.testing.assert_array_equal(everything(again), everything(graph))
    assert list(again.entity_dict) == list(graph.entity_dict) != list(other.entity_dict)
    assert not np.array_equal(everything(other), everything(graph))


def test_splits_share_no_triple_and_train_has_every_id(graph):
    assert list(graph.triples) == ["train", "valid", "test"]
    assert len(np.unique(everything(graph), axis=0)) == len(everything(graph))
    train = graph.triples["train"]
    assert len(np.unique(train[:, ::2])) == graph.n_entity > 2000
    assert len(np.unique(train[:, 1])) == graph.n_relation_type


def test_labels_are_distinct_and_have_several_words(graph):
    assert len(set(graph.entity_dict)) == graph.n_entity
    assert all(len(label.split()) >= 3 for label in graph.entity_dict)


def test_each_relation_joins_one_type_to_one_type(graph):
    triples = everything(graph)
    triples[:, ::2] = np.searchsorted(list(graph.type_offsets.values()), triples[:, ::2], side="right")
    assert len(np.unique(triples, axis=0)) == graph.n_relation_type


def test_rules_mined_from_train_predict_the_held_out_triples(graph):
    known = matrices(graph, graph.triples["train"])
    held_out = matrices(graph, np.concatenate([graph.triples["valid"], graph.triples["test"]]))
    steps = [*known, *(matrix.T.tocsr() for matrix in known)]
    paths = [*steps, *((first @ second).sign() for first, second in itertools.product(steps, steps))]
    paths = [path for path in paths if path.nnz]

    n_predicted = n_right = 0
    for seen, unseen in zip(known, held_out):
        rules = [path for path in paths if path.multiply(seen).sum() > 0.75 * path.nnz]
        predicted = sum(rules).sign() - seen
        n_predicted += predicted.nnz
        n_right += predicted.multiply(unseen).sum()
    assert n_right > 0.85 * sum(matrix.nnz for matrix in held_out)
    assert n_right > 0.8 * n_predicted
