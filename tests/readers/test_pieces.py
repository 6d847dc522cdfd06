"""What holds for every format: however the input is cut up, the triples and the errors stay the same."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from raykg import KGDataset
from raykg.readers.inputs import open_input
from raykg.readers.interface import Skipped
from readers import graphs
from readers.graphs import ROLES, delimited, labelled, table

pytestmark = pytest.mark.usefixtures("tiny_pieces")

IDS = np.random.default_rng(0).integers([20, 3, 20], size=(150, 3))
ROWS = [(f"urn:é{h}", f"urn:r{r}", f"urn:é{t}") for h, r, t in IDS]
# For each format: its file's name, how to save rows, and whether one file gives many pieces.
SAVERS = {
    "tsv": ("g.tsv", delimited, True),
    "tsv, crlf": ("g.tsv", lambda rows: delimited(rows, end="\r\n"), True),
    "tsv, cr": ("g.tsv", lambda rows: delimited(rows, end="\r"), True),
    "tsv, gzip": ("g.tsv.gz", lambda rows: graphs.gzipped(delimited(rows)), False),
    "csv": ("g.csv", lambda rows: delimited([[f'"{label}"' for label in row] for row in rows], ",", "\r\n"), False),
    "jsonl": ("g.jsonl", graphs.json_lines, True),
    "jsonl, gzip": ("g.json.gz", lambda rows: graphs.gzipped(graphs.json_lines(rows)), False),
    "ntriples": ("g.nt", graphs.ntriples, True),
    "parquet": ("g.parquet", lambda rows: graphs.parquet(table(rows), row_group_size=7), True),
    "arrow file": ("g.feather", lambda rows: graphs.arrow(table(rows)), False),
    "arrow stream": ("g.arrow", lambda rows: graphs.arrow(table(rows), pa.ipc.new_stream), False),
}


@pytest.fixture(params=SAVERS)
def saver(request):
    if request.param == "ntriples":
        pytest.importorskip("pyoxigraph")
    return SAVERS[request.param]


def streamed(pieces, skipped=None):
    batches = [batch for piece in pieces for batch in pickle.loads(pickle.dumps(piece)).batches(skipped)]
    assert all(len(batch) and batch.schema.names == list(ROLES) for batch in batches)
    return [tuple(row.values()) for batch in batches for row in batch.to_pylist()]


def test_pieces_pickle_and_hold_every_row_in_order(write, saver):
    name, save, is_cut = saver
    path = write({name: save(ROWS)}) / name
    pieces = open_input(path).splits["train"]
    assert streamed(pieces) == ROWS
    assert (len(pieces) > 10) == is_cut
    assert {piece.name for piece in pieces} == {str(path)}
    assert sum(piece.n_bytes for piece in pieces) == pytest.approx(path.stat().st_size, abs=len(pieces))


def test_ids_depend_on_neither_format_nor_files(write, saver):
    name, save, _ = saver
    parts = {f"train/{start:03}{name}": save(ROWS[start : start + 40]) for start in range(0, 120, 40)}
    dataset = KGDataset.read(write({**parts, f"test/{name}": save(ROWS[120:])}))
    assert dataset.entity_dict == sorted({label for row in ROWS for label in row[::2]})
    assert (labelled(dataset), labelled(dataset, "test")) == (ROWS[:120], ROWS[120:])


@pytest.mark.parametrize("bad", [0, 7, 110, 149])
def test_a_bad_row_is_named_or_counted(write, saver, bad):
    name, save, _ = saver
    path = write({name: save([*ROWS[:bad], ("urn:a", "", "urn:b"), *ROWS[bad + 1 :]])}) / name
    with pytest.raises(ValueError, match=f"{name}', (line|row) {bad + 1}: .*skip_bad_rows"):
        streamed(open_input(path).splits["train"])
    skipped = Skipped()
    assert streamed(open_input(path, skip_bad_rows=True).splits["train"], skipped) == ROWS[:bad] + ROWS[bad + 1 :]
    assert skipped.rows == {str(path): 1}


@pytest.mark.parametrize("seed", range(10))
def test_line_numbers_survive_blank_lines_and_any_line_end(load, seed):
    rng = random.Random(seed)
    end = rng.choice(["\n", "\r\n", "\r"])
    lines = ["\ufeffHead\tRelation\tTail", *(rng.choice(["", "\t\t", "\t".join(row)]) for row in ROWS * 2)]
    assert labelled(load("g.tsv", end.join(lines))) == [tuple(line.split()) for line in lines[1:] if line.strip()]
    with pytest.raises(ValueError, match=f"line {len(lines) + 1}: this is not utf-8"):
        load("g.tsv", end.join([*lines, ""]).encode() + b"caf\xe9\tr\tb")


def test_a_title_longer_than_a_block_is_skipped(load):
    assert labelled(load("g.tsv", "A title\n" * 40 + delimited([ROLES, *ROWS]), header=41)) == ROWS


def test_quoted_line_ends_may_cross_blocks(load):
    rows = [(f"{head}\r\n{tail}\n.", relation, tail) for head, relation, tail in ROWS]
    assert labelled(load("g.csv", delimited([(f'"{head}"', *rest) for head, *rest in rows], ","))) == rows


def test_utf_16_is_one_piece(write):
    path = write({"g.tsv": delimited(ROWS).encode("utf-16")}) / "g.tsv"
    (piece,) = open_input(path, encoding="utf-16").splits["train"]
    assert streamed([piece]) == ROWS


@pytest.mark.parametrize(
    "files",
    [
        {"train.del": delimited(IDS)},
        {"train.npy": graphs.npy(IDS)},
        {"train.npy": graphs.npy(np.asfortranarray(IDS, ">u2"))},
        {
            "train.txt": delimited(ROWS),
            "entities.dict": delimited((n, f"urn:é{n}") for n in range(20)),
            "relations.dict": delimited((n, f"urn:r{n}") for n in range(3)),
        },
    ],
    ids=["libkge", "npy", "npy by column", "dglke"],
)
def test_pieces_of_ids(write, files):
    opened = pickle.loads(pickle.dumps(open_input(write(files))))
    pieces = opened.splits["train"]
    assert opened.ids is not None
    assert len(pieces) > 5
    assert streamed(pieces) == list(map(tuple, IDS.tolist()))
    assert next(pieces[0].batches()).schema.types == [pa.int32()] * 3


@pytest.mark.parametrize("data", [table(ROWS), IDS], ids=["labels", "ids"])
def test_a_piece_of_data_in_memory_carries_only_its_own_rows(data):
    pieces = open_input(data).splits["train"]
    assert streamed(pieces) == (ROWS if data is not IDS else list(map(tuple, IDS.tolist())))
    assert len(pickle.dumps(pieces[0])) < len(pickle.dumps(data)) / 3
