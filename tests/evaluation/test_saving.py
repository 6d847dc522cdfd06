"""`save_embeddings`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import raykg
from raykg.folders import Folder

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


def stamps(folder):
    return {file.name: pq.read_schema(file).metadata[b"raykg.save_id"] for file in folder.glob("*.parquet")}


def test_both_files_have_the_id_of_their_call(tmp_path):
    seen = set()
    for n_calls in (1, 2):
        raykg.save_embeddings(tmp_path, GRAPH, ENTITIES, RELATIONS)
        seen.update(stamps(tmp_path).values())
        assert len(seen) == n_calls


@pytest.mark.parametrize("name", ["entities.parquet", "relations.parquet"])
@pytest.mark.parametrize("kind", ["same columns", "added column", "text", "folder"])
def test_a_users_file_is_never_replaced(tmp_path, name, kind):
    raykg.save_embeddings(tmp_path, GRAPH, ENTITIES, RELATIONS)
    file, table = tmp_path / name, pq.read_table(tmp_path / name)
    file.unlink()
    {
        "same columns": lambda: pq.write_table(table.replace_schema_metadata(), file),
        "added column": lambda: pq.write_table(table.append_column("note", table["label"]), file),
        "text": lambda: file.write_text("mine"),
        "folder": file.mkdir,
    }[kind]()
    before = {each: each.is_dir() or each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match=f"{name}' exists.*choose another folder"):
        raykg.save_embeddings(tmp_path, GRAPH, 2 * ENTITIES, RELATIONS)
    assert {each: each.is_dir() or each.read_bytes() for each in tmp_path.iterdir()} == before


def test_new_entities_never_stay_beside_old_relations(tmp_path, monkeypatch):
    def failing_on_relations(method):
        def fail(folder, *arguments):
            if arguments[-1] == "relations.parquet":
                raise OSError("the disk is full")
            return method(folder, *arguments)

        return fail

    raykg.save_embeddings(tmp_path, GRAPH, ENTITIES, RELATIONS)
    before = stamps(tmp_path)
    for step, is_right in [("writing", before.__eq__), ("move_in", lambda left: list(left) == ["entities.parquet"])]:
        with monkeypatch.context() as patch:
            patch.setattr(Folder, step, failing_on_relations(getattr(Folder, step)))
            with pytest.raises(OSError, match="disk is full"):
                raykg.save_embeddings(tmp_path, GRAPH, 2 * ENTITIES, RELATIONS)
        assert is_right(stamps(tmp_path))


def test_ranks_that_save_at_once_take_turns(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda n: raykg.save_embeddings(tmp_path, GRAPH, n * ENTITIES, n * RELATIONS), [1, 2, 3]))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["entities.parquet", "relations.parquet"]
    assert len(set(stamps(tmp_path).values())) == 1
