"""`save_embeddings`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raykg

LABELS = ["007", "7", "nan", "=1+1", "é"]
GRAPH = raykg.KGDataset(5, 2, {"train": [[0, 0, 1]]}, entity_dict=LABELS, relation_dict=["01", "1"])
ENTITIES, RELATIONS = torch.arange(15.0).view(5, 3), -torch.arange(8.0).view(4, 2)
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("convert", "saved_type"),
    [
        (torch.nn.Parameter, pa.float32()),
        (torch.nn.Embedding.from_pretrained, pa.float32()),
        (torch.Tensor.bfloat16, pa.float32()),
        (torch.Tensor.double, pa.float64()),
        (lambda table: np.asfortranarray(table.half()), pa.float32()),
        pytest.param(torch.Tensor.cuda, pa.float32(), marks=CUDA),
    ],
)
def test_rows_go_with_their_labels(tmp_path, monkeypatch, convert, saved_type):
    monkeypatch.setattr("raykg.evaluation.saving._VALUES_AT_A_TIME", 6)
    folder = tmp_path / "new" / "folder"
    raykg.save_embeddings(folder, GRAPH, convert(ENTITIES), convert(RELATIONS))
    assert sorted(file.name for file in folder.iterdir()) == ["entities.parquet", "relations.parquet"]
    entities = pq.read_table(folder / "entities.parquet")
    assert entities.to_pydict() == {"label": LABELS, "embedding": ENTITIES.tolist()}
    assert entities.schema.types == [pa.string(), pa.list_(saved_type, 3)]
    assert pq.read_table(folder / "relations.parquet").to_pydict() == {
        "label": ["01", "1"],
        "embedding": RELATIONS[:2].tolist(),
        "inverse_embedding": RELATIONS[2:].tolist(),
    }


def test_a_graph_without_labels_or_inverses_replaces_earlier_files(tmp_path):
    raykg.save_embeddings(tmp_path, GRAPH, ENTITIES, RELATIONS)
    raykg.save_embeddings(tmp_path.as_uri(), raykg.KGDataset(5, 4, GRAPH.triples), ENTITIES, RELATIONS)
    assert pq.read_table(tmp_path / "entities.parquet").to_pydict() == {"embedding": ENTITIES.tolist()}
    assert pq.read_table(tmp_path / "relations.parquet").to_pydict() == {"embedding": RELATIONS.tolist()}


def test_an_interrupted_write_leaves_the_old_files(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    raykg.save_embeddings(tmp_path, GRAPH, ENTITIES, RELATIONS)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(pq.ParquetWriter, "write_table", interrupt)
    with pytest.raises(KeyboardInterrupt):
        raykg.save_embeddings(tmp_path, GRAPH, 2 * ENTITIES, RELATIONS)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("entities", "relations", "error", "message"),
    [
        (ENTITIES[:4], RELATIONS, ValueError, r"entities must have shape \[5, dim\].* not \[4, 3\]"),
        (ENTITIES, RELATIONS[:3], ValueError, r"relations must have shape \[2, dim\] or \[4, dim\]"),
        (ENTITIES[:, 0], RELATIONS, ValueError, r"not \[5\]"),
        (ENTITIES.cfloat(), RELATIONS, TypeError, "view_as_real"),
        (raykg.train.ShardedEmbedding(raykg.Sharding.create(5, 1, 0), 3), RELATIONS, TypeError, "gather_table"),
    ],
)
def test_a_bad_table_is_refused_before_anything_is_written(tmp_path, entities, relations, error, message):
    with pytest.raises(error, match=message):
        raykg.save_embeddings(tmp_path / "out", GRAPH, entities, relations)
    assert not list(tmp_path.iterdir())
