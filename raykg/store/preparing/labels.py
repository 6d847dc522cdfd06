"""Writing a graph's labels, and the candidates that all the triples of a split share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from raykg.folders import FileChecksum, Folder
from raykg.ids.arrays import to_batch
from raykg.store.manifest import label_file, stored_names
from raykg.store.preparing.chunks import ChunkedGraph
from raykg.store.preparing.workspace import Workspace


def write_labels(work: Workspace, graph: ChunkedGraph) -> dict[str, FileChecksum]:
    """Copies each part of the vocabulary, and each shared row of candidates, to a file of the store."""
    stems = stored_names(graph.extra)
    batches: dict[str, Callable[[], pa.RecordBatch]] = {
        label_file(stems.get(kind, kind), place): partial(_as_batch, load)
        for kind, space in graph.vocabulary.spaces.items()
        for place, load in enumerate(space.parts)
    }
    batches.update({name: parcel.part for name, parcel in graph.shared_candidates.items()})
    return dict(zip(batches, work.run("Writing labels", partial(_write, work.data), list(batches.items()))))


def _as_batch(load: Callable[[], pa.Array]) -> pa.RecordBatch:
    return to_batch({"label": load()})


def _write(data: Folder, file: tuple[str, Callable[[], pa.RecordBatch]]) -> FileChecksum:
    name, load = file
    return data.write_sealed(name, load())
