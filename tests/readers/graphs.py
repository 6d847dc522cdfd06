"""One small graph, and ways to save a graph in each format."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROLES = ("head", "relation", "tail")
AB = [("a", "r", "b"), ("b", "s", "c")]


def labelled(dataset, part="train"):
    entities, relations = list(dataset.entity_dict), list(dataset.relation_dict)
    return [(entities[h], relations[r], entities[t]) for h, r, t in dataset.triples[part].tolist()]


def table(rows, names=ROLES):
    return pa.table([list(column) for column in zip(*rows)], names=list(names))


def delimited(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


def json_lines(rows, names=ROLES):
    return "".join(json.dumps(dict(zip(names, row))) + "\n" for row in rows)


def ntriples(rows):
    return "".join("<{}> <{}> <{}> .\n".format(*row) for row in rows)


def parquet(table, **options):
    return _saved(lambda sink: pq.write_table(table, sink, **options))


def arrow(table, new_writer=pa.ipc.new_file):
    def save(sink):
        with new_writer(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=7)

    return _saved(save)


def npy(array):
    return _saved(lambda sink: np.save(sink, array))


def torch_file(value, **options):
    import torch

    return _saved(lambda sink: torch.save(value, sink, **options))


def gzipped(text):
    return gzip.compress(text.encode())


def _saved(save):
    sink = io.BytesIO()
    save(sink)
    return sink.getvalue()
